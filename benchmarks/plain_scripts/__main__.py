"""Race each backend against the fastest plain script for its runtime, in the same rounds.

Each pair has a race of its own, so that its turns lie close together and meet the same noise.
The trials of all runs in the folder are pooled, and a start races only the pairs that are not yet known to ±3%.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path

import harness
from harness.core.rows import BASELINE, CHANNELS_LAST, Sample
from harness.results import runs
from harness.results.run_index import RunIndex
from harness.results.stats import intervals
from suites import catalog

RUNTIMES = ("eager", "executorch", "inductor", "onnxruntime", "openvino", "torchscript", "tvm")
_HALF_WIDTH = 0.03


def _ours(runtime: str) -> str:
    """The plain script for eager follows PyTorch's guide, which has channels last."""
    return CHANNELS_LAST if runtime == BASELINE else runtime


def _ratio(stored: Sequence[runs.Run], model: str, runtime: str) -> intervals.Speedup | None:
    """Ours is this many times as fast as the script."""
    pooled: dict[str, list[Sample]] = {f"plain_{runtime}": [], _ours(runtime): []}
    for number, run in enumerate(stored):
        for row in (row for row in run.rows if row.title == model and row.backend in pooled and row.rank):
            pooled[row.backend] += [one._replace(process=1000 * number + one.process) for one in run.samples[row.case]]
    return intervals.speedup(*pooled.values())


def _cell(found: intervals.Speedup | None) -> str:
    return f"{found.ratio:.2f} ({found.low:.2f} to {found.high:.2f})" if found and found.low else ""


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plain_scripts", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(catalog.SUITES["all"]))
    parser.add_argument("--runtime", action="append", choices=RUNTIMES, help="repeat it for more (default: all)")
    parser.add_argument("--budget", type=float, default=300, help="seconds of timing for each pair; 0 only prints")
    parser.add_argument("--folder", type=Path, default=Path(".nox/plain-scripts"), help="for the runs")
    arguments = parser.parse_args()
    results, reports = arguments.folder / "results", arguments.folder / "reports"
    stored, runtimes = list(map(runs.read, RunIndex(results, print).folders())), arguments.runtime or RUNTIMES
    for model, runtime in itertools.product(arguments.models, runtimes) if arguments.budget else ():
        if (found := _ratio(stored, model, runtime)) and found.half_width <= _HALF_WIDTH:
            continue
        backends = [_ours(runtime), Path(__file__).with_name(f"plain_{runtime}.py")]
        rows = harness.run(
            model, backends=backends, resolve="1%", budget=arguments.budget, results=results, reports=reports
        )
        stored.append(runs.read(results / rows.attrs["run"]))
        faults = (f"{row.backend} is {row.status}: {row.reason}" for row in stored[-1].rows if row.status != "ok")
        so_far = f"{model}, {runtime}: {_cell(_ratio(stored, model, runtime))}"
        print(*faults, *rows.attrs["warnings"], so_far, sep="\n", flush=True)
    print("| Backend |", " | ".join(arguments.models), "|")
    for runtime in runtimes:
        print(
            f"| `{_ours(runtime)}` |",
            " | ".join(_cell(_ratio(stored, model, runtime)) for model in arguments.models),
            "|",
        )


if __name__ == "__main__":
    main()
