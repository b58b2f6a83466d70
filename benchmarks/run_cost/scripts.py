"""Small runs against the scripts that a user would write instead. The two sides take turns."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY, half_widths, measure, model_file

_RESNET18 = "__import__('torchvision').models.resnet18()", (1, 3, 96, 96)
_TINY = "torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU())", (1, 3, 64, 64)
_REPEATS = 3


def _summary(label: str, pairs: list[list[dict[str, Any]]]) -> str:
    ratios = [ours["s"] / plain["s"] for ours, plain in pairs]
    times = ", ".join(f"{ours['s']:.1f} s over {plain['s']:.1f} s" for ours, plain in pairs)
    widths = [f"±{max(widths):.1%}" for ours, _ in pairs if (widths := half_widths(ours))]
    return f"{label}: {statistics.median(ratios):.2f} ({times}){'; widest ' if widths else ''}{', '.join(widths)}"


def _pair(once: Once, step: str, folder: Path, model: Path, script: str, *arguments: str) -> list[dict[str, Any]]:
    commands = {
        "ours": [*TORCHDERBY, *arguments, model, "--json"],
        "plain": [sys.executable, Path(__file__).with_name(script), model],
    }
    return [once(f"{step}-{side}", partial(measure, command, folder / side)) for side, command in commands.items()]


def race(folder: Path, once: Once) -> Iterator[str]:
    model, arguments = model_file(folder / "resnet18.py", *_RESNET18), ("--backend=inductor", "--backend=onnxruntime")
    pairs: dict[str, list[list[dict[str, Any]]]] = {"cold": [], "cached": []}
    for name in (f"race-{number}" for number in range(_REPEATS)):
        for state, found in pairs.items():
            found.append(_pair(once, f"{name}-{state}", folder / name, model, "plain_race.py", "run", *arguments))
    yield from (_summary(f"ResNet-18 over the plain script, {state}", found) for state, found in pairs.items())


def check(folder: Path, once: Once) -> Iterator[str]:
    """Each has an empty cache."""
    model = model_file(folder / "tiny.py", *_TINY)
    pairs = [
        _pair(once, step, folder / step, model, "plain_check.py", "check", "--backend=onnxruntime")
        for step in (f"check-{number}" for number in range(_REPEATS))
    ]
    yield _summary("A check of a tiny model over the plain script", pairs)
