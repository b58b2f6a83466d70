"""Whether ten times the outputs, weights or cases cost at most ten times as much."""

import math
import shutil
import time
from collections.abc import Iterator
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY, measure, model_file
from harness.results import runs

_WIDTH = 4096
_LINEAR = f"torch.nn.Linear({_WIDTH}, {_WIDTH})"
_LINEAR_MB = 4 * _WIDTH * (_WIDTH + 1) / 1e6


def _check(folder: Path, module: str, shape: tuple[int, ...], *flags: str) -> dict[str, Any]:
    """Besides time and memory: the size of the cache, and how long it took until the run was stored."""
    folder.mkdir(exist_ok=True)
    command = [*TORCHDERBY, "check", model_file(folder / "model.py", module, shape), "--backend=eager", "--threads=1"]
    began = time.time()
    found = measure([*command, *flags], folder, memory=True)
    sizes = {one.st_ino: one.st_size for one in map(Path.stat, (folder / "cache").rglob("*"))}
    shutil.rmtree(folder / "cache")
    stored = datetime.fromisoformat(runs.read_manifest(max((folder / "results").iterdir())).started)
    return found | {"cache_mb": sum(sizes.values()) / 1e6, "stored_s": stored.timestamp() - began}


def _figures(run: dict[str, Any]) -> str:
    return f"{run['s']:.1f} s, largest process {run['peak_mb']:,.0f} MB, cache {run['cache_mb']:,.0f} MB"


def _growth(small: dict[str, Any], large: dict[str, Any]) -> str:
    ratios = (f"{name} {large[name] / small[name]:.1f}" for name in ("s", "peak_mb", "cache_mb"))
    return f"  the larger over the smaller: {', '.join(ratios)}"


def _by_size(folder: Path, once: Once, what: str, models: dict[float, tuple[str, tuple[int, ...]]]) -> Iterator[str]:
    steps = {f"{what}-{mb:.0f}": model for mb, model in models.items()}
    found = [once(step, partial(_check, folder / step, *model)) for step, model in steps.items()]
    for mb, run in zip(models, found, strict=True):
        yield f"{mb:,.1f} MB of {what}: {_figures(run)}; that process is {run['peak_mb'] / mb:.1f} times their size"
    yield _growth(*found)


def outputs(folder: Path, once: Once) -> Iterator[str]:
    shapes = [(1, 3, side, side) for side in (162, 512)]
    models = {4 * 63 * math.prod(shape[2:]) / 1e6: ("torch.nn.Conv2d(3, 63, 1)", shape) for shape in shapes}
    return _by_size(folder, once, "outputs", models)


def weights(folder: Path, once: Once) -> Iterator[str]:
    def layers(width: int) -> tuple[str, tuple[int, ...]]:
        return f"torch.nn.Sequential(*(torch.nn.Linear({width}, {width}) for _ in range(15)))", (1, width)

    return _by_size(folder, once, "weights", {15 * 4 * width**2 / 1e6: layers(width) for width in (1295, _WIDTH)})


def cases(folder: Path, once: Once) -> Iterator[str]:
    """Each case has another batch, and both runs have about the same mean batch."""
    found = []
    for count in (5, 50):
        batches = f"--batch={','.join(map(str, range(1 + 25 // count, 51, 50 // count)))}"
        found.append(
            run := once(step := f"cases-{count}", partial(_check, folder / step, _LINEAR, (1, _WIDTH), batches))
        )
        yield f"{count} cases with {_LINEAR_MB:.0f} MB of weights: {_figures(run)}; stored in {run['stored_s']:.1f} s"
    yield _growth(*found)
