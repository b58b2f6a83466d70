"""Race each backend against the fastest plain script for its runtime, in the same rounds."""

import argparse
from pathlib import Path

import harness
from harness.stats import intervals
from harness.store import runs
from suites import _catalog

RUNTIMES = ("eager", "inductor", "onnxruntime", "openvino", "torchscript", "tvm")


def _line(run: runs.Run, model: str, ours: str, other: str) -> str:
    """Ours is this many times as fast as the other."""
    rows = {row.backend: row for row in run.rows if row.title == model}
    if faulty := [rows[name] for name in (ours, other) if rows[name].status != "ok"]:
        return f"{model} | {ours} | {other} | {faulty[0].backend} is {faulty[0].status}: {faulty[0].reason}"
    found = intervals.speedup(run.samples[rows[other].case], run.samples[rows[ours].case])
    assert found is not None
    times = f"{rows[ours].latency_ms:.4g} / {rows[other].latency_ms:.4g} ms"
    return f"{model} | {ours} | {other} | {found.ratio:.3f} ({found.low:.3f} to {found.high:.3f}) | {times}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plain_scripts", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(_catalog.SUITES["all"]))
    parser.add_argument("--runtime", action="append", choices=RUNTIMES, help="repeat it for more (default: all)")
    parser.add_argument("--budget", type=float, default=900, help="seconds of timing for each model")
    parser.add_argument("--folder", type=Path, default=Path(".nox/plain-scripts"), help="for the runs")
    arguments = parser.parse_args()
    runtimes = arguments.runtime or RUNTIMES
    pairs = [(name, f"plain_{name}") for name in runtimes]
    if {"tvm", "onnxruntime"} <= set(runtimes):
        pairs += [("tvm", "onnxruntime"), ("tvm", "plain_onnxruntime")]
    backends = [*runtimes, *(str(Path(__file__).with_name(f"plain_{name}.py")) for name in runtimes)]
    results, reports = arguments.folder / "results", arguments.folder / "reports"
    for model in arguments.models:
        rows = harness.run(
            model, backends=backends, resolve="2%", budget=arguments.budget, results=results, reports=reports
        )
        run = runs.read(results / rows.attrs["run"])
        print(*(_line(run, model, *pair) for pair in pairs), *run.info["warnings"], sep="\n", flush=True)


if __name__ == "__main__":
    main()
