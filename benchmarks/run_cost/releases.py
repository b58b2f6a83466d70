"""This commit against the first release: a fresh clone's first answer, and the detection suite."""

import statistics
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import half_widths, measure
from harness.core.paths import ROOT

_COMMITS = {"first": "0b54e60", "now": "HEAD"}


def _first_answer(clone: Path, commit: str) -> dict[str, Any]:
    """The installers' own caches are empty too, since `measure` moves the user's cache folder."""
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run(["git", "checkout", "--quiet", "--detach", commit], cwd=clone, check=True)
    return measure([clone / "nox", "-s", "bench", "--", "--json"], clone)


def _installed(folder: Path, once: Once, name: str) -> dict[str, Any]:
    found: dict[str, Any] = once(f"clone-{name}", partial(_first_answer, folder / name, _COMMITS[name]))
    return found


def clone(folder: Path, once: Once) -> Iterator[str]:
    first, now = (_installed(folder, once, name)["s"] for name in _COMMITS)
    yield f"From a fresh clone to the first answer: {now:.0f} s over {first:.0f} s is {now / first:.2f}"


def detection_run(folder: Path, once: Once, name: str, state: str) -> dict[str, Any]:
    _installed(folder, once, name)
    command = [folder / name / ".nox/env/bin/torchderby", "run", "--suite=detection", "--json"]
    found: dict[str, Any] = once(f"detection-{name}-{state}", partial(measure, command, folder / f"detection-{name}"))
    return found


def detection(folder: Path, once: Once) -> Iterator[str]:
    for state in ("cold", "cached"):
        first, now = runs = [detection_run(folder, once, name, state) for name in _COMMITS]
        yield f"Detection, {state}: {now['s']:.0f} s over {first['s']:.0f} s is {now['s'] / first['s']:.2f}"
        for name, widths in zip(_COMMITS, map(half_widths, runs), strict=True):
            yield f"  intervals, {name}: median ±{statistics.median(widths):.1%}, widest ±{max(widths):.1%}"
