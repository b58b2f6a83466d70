"""Race each backend against the fastest plain script for its runtime, in the same rounds.

Each pair has a race of its own, so that its turns lie close together and meet the same noise.
The trials of all runs in the folder are pooled, and a start races only the pairs that are not yet known to ±3%.
"""

import argparse
import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import harness
from benchmarks.plain_scripts import plugins
from harness.core.rows import BASELINE, CHANNELS_LAST, Sample
from harness.results import runs
from harness.results.run_index import RunIndex
from harness.results.stats import intervals
from suites import catalog

_INT8 = "_int8"
RUNTIMES = sorted(file.stem.removeprefix("plain_") for file in Path(__file__).parent.glob("plain_*.py"))
_HALF_WIDTH = 0.03


def _ours(runtime: str) -> str:
    """The plain script for eager follows PyTorch's guide, which has channels last."""
    return CHANNELS_LAST if runtime == BASELINE else runtime.removesuffix(_INT8)


def _precision(runtime: str) -> str:
    return "int8" if runtime.endswith(_INT8) else "fp32"


def _ratio(stored: Sequence[runs.Run], model: str, runtime: str) -> intervals.Speedup | None:
    """Ours is this many times as fast as the script."""
    pooled: dict[str, list[Sample]] = {f"plain_{runtime}": [], _ours(runtime): []}
    for number, run in enumerate(stored):
        rows = [row for row in run.rows if (row.model, row.precision) == (model, _precision(runtime))]
        pair = [row for row in rows if row.backend in pooled and row.speedup]  # a spoilt timing has none
        if len(pair) < len(pooled):
            continue
        for row in pair:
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
    plugins.register(arguments.folder)
    results, reports = arguments.folder / "results", arguments.folder / "reports"
    stored, runtimes = list(map(runs.read, RunIndex(results, print).folders())), arguments.runtime or RUNTIMES
    for model, runtime in itertools.product(arguments.models, runtimes) if arguments.budget else ():
        if (found := _ratio(stored, model, runtime)) and found.half_width <= _HALF_WIDTH:
            continue
        script = f"plain_{runtime}" if runtime.endswith(_INT8) else Path(__file__).with_name(f"plain_{runtime}.py")
        pair: dict[str, Any] = {"backends": [_ours(runtime), script], "precision": _precision(runtime)}
        rows = harness.run(model, **pair, resolve="1%", budget=arguments.budget, results=results, reports=reports)
        stored.append(runs.read(results / rows.attrs["run"]))
        faults = (f"{row.backend} is {row.status}: {row.reason}" for row in stored[-1].rows if row.status != "ok")
        so_far = f"{model}, {runtime}: {_cell(_ratio(stored, model, runtime))}"
        print(*faults, *rows.attrs["warnings"], so_far, sep="\n", flush=True)
    print("| Backend |", " | ".join(arguments.models), "|")
    for runtime in runtimes:
        print(
            f"| `{_ours(runtime)}`, {_precision(runtime)} |",
            " | ".join(_cell(_ratio(stored, model, runtime)) for model in arguments.models),
            "|",
        )


if __name__ == "__main__":
    main()
