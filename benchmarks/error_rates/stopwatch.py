"""Independent runs of `torchderby calibrate` with default settings, whose truth is known."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.error_rates.steps import Once, torchderby
from harness.core.notes import BUSY_MACHINE
from harness.results.runs import read as read_run
from suites import catalog

_RUNS = 40
_CALL_S = 0.02
MODEL = "proxylessnas"
# A third of the time it takes a core, in bursts from a few calls long to a few rounds long.
_NEIGHBOUR = """
import os, random, time
parent = os.getppid()
while os.getppid() == parent:
    until = time.monotonic() + random.uniform(0.05, 0.75)
    while time.monotonic() < until:
        pass
    time.sleep(random.uniform(0.1, 1.5))
"""


@torch.inference_mode()
def side() -> int:
    """The side of the square picture on which a call takes nearest to 20 ms on this machine."""
    module = catalog.build(MODEL).module.eval()

    def call_s(picture: torch.Tensor) -> float:
        started = time.perf_counter()
        module(picture)
        return time.perf_counter() - started

    times = {
        side: statistics.median(call_s(torch.rand(1, 3, side, side)) for _ in range(15)) for side in range(96, 385, 32)
    }
    return min(times, key=lambda side: abs(times[side] - _CALL_S))


@contextmanager
def neighbour(is_busy: bool) -> Iterator[None]:
    """Run a light load during the block, if the machine `is_busy`."""
    with subprocess.Popen([sys.executable, "-c", _NEIGHBOUR if is_busy else ""]) as process:
        try:
            yield
        finally:
            process.kill()


def _calibrate(folder: Path, side: int, label: str) -> dict[str, Any]:
    started, module = time.monotonic(), "benchmarks.error_rates.unforked" if label == "unforked" else "harness"
    with neighbour(label == "busy"):
        answer = torchderby(folder, "calibrate", MODEL, f"--size={side}x{side}", module=module)
    codes = [note.code for note in read_run(folder / "results" / answer["run"]).manifest.warning_notes]
    return answer | {"s": time.monotonic() - started, "busy": BUSY_MACHINE in codes}


def _covers(row: dict[str, Any], truth: float) -> bool:
    return row["speedup"] is not None and row["speedup_low"] <= truth <= row["speedup_high"]


def _count(label: str, folder: Path, once: Once) -> Iterator[str]:
    chosen = once("side", side)
    runs = [once(f"{label}-{n:02}", partial(_calibrate, folder, chosen, label)) for n in range(_RUNS)]
    yield from summary(label, runs)


def summary(label: str, runs: list[dict[str, Any]]) -> Iterator[str]:
    first, twins, slowed = zip(*(run["results"] for run in runs), strict=True)
    truth = 1 / (1 + runs[0]["slowdown"])
    yield f"{label}: {len(runs)} runs, {statistics.median(row['latency_ms'] for row in first):.1f} ms a call"
    counts = {
        "identical, called faster or slower": (row["verdict"] in ("faster", "slower") for row in twins),
        "identical, interval covers the truth": (_covers(row, 1) for row in twins),
        "slowed, called slower": (row["verdict"] == "slower" for row in slowed),
        "slowed, called faster or same": (row["verdict"] in ("faster", "same") for row in slowed),
        "slowed, interval covers the truth": (_covers(row, truth) for row in slowed),
        "warned of a busy machine": (run["busy"] for run in runs),
    }
    yield from (f"  {name}: {sum(cases)}" for name, cases in counts.items())
    for name in ("noise_floor", "noise_call", "noise_round", "noise_process"):
        yield f"  median {name}: {statistics.median(run[name] for run in runs):.1%}"
    yield f"  median length: {statistics.median(run['s'] for run in runs):.0f} s"


idle = partial(_count, "idle")
busy = partial(_count, "busy")
unforked = partial(_count, "unforked")
