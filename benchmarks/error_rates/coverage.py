"""How often one run's interval for unlike backends covers their speed-up in the long run.

Idle and busy runs alternate, so that both meet the same states of the machine. A run is held to the geometric mean of
the other runs of its kind.
"""

import statistics
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates.steps import Once, torchderby
from benchmarks.error_rates.stopwatch import neighbour
from benchmarks.run_cost.measuring import model_file

_RUNS = 20
_BACKENDS = ("inductor", "onnxruntime", "torchscript")
_NETWORK = "__import__('torchvision').models.squeezenet1_1()", (1, 3, 160, 160)


def _run(folder: Path, is_busy: bool) -> list[dict[str, Any]]:
    model = model_file(folder / "squeezenet.py", *_NETWORK)
    with neighbour(is_busy):
        rows: list[dict[str, Any]] = torchderby(
            folder, "run", str(model), *(f"--backend={name}" for name in _BACKENDS)
        )["results"]
    return rows


def count(folder: Path, once: Once) -> Iterator[str]:
    runs: dict[str, list[list[dict[str, Any]]]] = {"idle": [], "busy": []}
    for number in range(_RUNS):
        for label, done in runs.items():
            done.append(once(f"coverage-{label}-{number:02}", partial(_run, folder, label == "busy")))
    for label, done in runs.items():
        for backend in _BACKENDS:
            rows = [row for run in done for row in run if row["backend"] == backend and row["speedup_high"]]
            truths = [statistics.geometric_mean(other["speedup"] for other in rows if other is not row) for row in rows]
            covered = sum(
                row["speedup_low"] <= truth <= row["speedup_high"] for row, truth in zip(rows, truths, strict=True)
            )
            width = statistics.median(row["speedup_high"] / row["speedup"] - 1 for row in rows)
            ratios = sorted(row["speedup"] for row in rows)
            yield (
                f"{label}, {backend}: {covered} of {len(rows)} intervals cover the long-run speed-up; the median "
                f"half-width is {width:.1%}, and the runs gave {ratios[0]:.2f} to {ratios[-1]:.2f}"
            )
