"""The detection suite at this commit, over the same at the last release. Both use this environment."""

import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY, half_widths, measure
from harness.core.paths import ROOT

_COMMITS = ("3214696", "HEAD")


def _run(clone: Path, commit: str) -> dict[str, Any]:
    """Run the suite with this commit's source. The first run in a clone has an empty cache."""
    if not clone.exists():
        subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", "--detach", commit], cwd=clone, check=True)
        subprocess.run([sys.executable, "-m", "compileall", "-q", "harness", "suites"], cwd=clone, check=True)
    return measure(["env", f"PYTHONPATH={clone}", *TORCHDERBY, "run", "--suite=detection", "--json"], clone)


def detection(folder: Path, once: Once) -> Iterator[str]:
    for state in ("cold", "cached"):
        old, new = runs = [
            once(f"detection-{commit}-{state}", partial(_run, folder / commit, commit)) for commit in _COMMITS
        ]
        yield f"Detection, {state}: {new['s']:.0f} s over {old['s']:.0f} s is {new['s'] / old['s']:.2f}"
        for commit, widths in zip(_COMMITS, map(half_widths, runs), strict=True):
            yield f"  intervals at {commit}: median ±{statistics.median(widths):.1%}, widest ±{max(widths):.1%}"
