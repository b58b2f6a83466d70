"""Pairs of default runs, eager against ONNX Runtime, whose true difference is known, judged by `torchderby compare`."""

import statistics
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates import stopwatch
from benchmarks.error_rates.steps import Once, torchderby
from harness import pipeline
from harness.runner.options import run_options as planning
from harness.runner.progress import Progress

_PAIRS = 20
_SLOWDOWN = 0.1
_PLANTED = {"unchanged": (), "backend": ("onnxruntime",), "both": ("eager", "onnxruntime")}


def _run(folder: Path, side: int, slowed: tuple[str, ...]) -> str:
    """`compare` is given no hint of the slowdown: every version and the model stay the same."""
    plan = planning.make(
        verb="run",
        models=stopwatch.MODEL,
        backends="onnxruntime",
        device="cpu",
        size=f"{side}x{side}",
        results=folder / "results",
        reports=folder / "reports",
    )
    backends = tuple(replace(one, slowdown=_SLOWDOWN if one.name in slowed else 0.0) for one in plan.backends)
    config = replace(plan.configs[0], backends=backends)
    return pipeline.execute(replace(plan, configs=(config,)), Progress(), None).id


def _summary(label: str, pairs: list[list[dict[str, Any]]]) -> Iterator[str]:
    def truth(change: dict[str, Any]) -> float:
        return 1 + _SLOWDOWN if change["backend"] in _PLANTED[label] else 1

    def alarms(planted: bool) -> list[list[bool]]:
        return [[one["change"] == "slower" for one in pair if (truth(one) > 1) == planted] for pair in pairs]

    changes = [change for pair in pairs for change in pair if change["ratio_low"]]
    yield f"{label}: {len(pairs)} pairs, {len(changes)} intervals"
    yield f"  pairs with a false alarm: {sum(map(any, alarms(False)))}"
    if _PLANTED[label]:
        yield f"  pairs caught: {sum(map(any, alarms(True)))}; in every slowed case: {sum(map(all, alarms(True)))}"
    yield f"  intervals that cover the truth: {sum(c['ratio_low'] <= truth(c) <= c['ratio_high'] for c in changes)}"
    for backend in dict.fromkeys(change["backend"] for change in changes):
        ratios = [change["ratio"] for change in changes if change["backend"] == backend]
        yield f"  median ratio of {backend}: {statistics.median(ratios):.3f}"
    yield f"  median half-width: {statistics.median(c['ratio_high'] / c['ratio'] - 1 for c in changes):.1%}"
    for name in ("raw_ratio", "ratio"):
        yield f"  scatter of {name}: {statistics.fmean((c[name] / truth(c) - 1) ** 2 for c in changes) ** 0.5:.1%}"
    yield f"  pairs with a raw ratio above 1.05: {sum(any(c['raw_ratio'] > 1.05 for c in pair) for pair in pairs)}"


def count(folder: Path, once: Once) -> Iterator[str]:
    """Each unchanged run is the old side of three pairs: with the two slowed runs and the unchanged one after it."""
    side = once("side", stopwatch.side)

    def run(number: int, label: str) -> str:
        return str(once(f"gate-{number:02}-{label}", partial(_run, folder, side, _PLANTED[label])))

    pairs: dict[str, list[tuple[str, str]]] = {"backend": [], "both": [], "unchanged": []}
    for number in range(_PAIRS):
        for label, made in pairs.items():
            later = number + 1 if label == "unchanged" else number
            made.append((run(number, "unchanged"), run(later, label)))
    for label, made in pairs.items():
        yield from _summary(label, [torchderby(folder, "compare", *pair, device=None)["changes"] for pair in made])
