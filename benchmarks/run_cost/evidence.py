"""What it costs to compare all of the user's examples, and what the further inputs add to a run without any."""

import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY, measure, model_file
from harness.core.paths import ROOT

_NETWORKS = {"resnet18": 224, "resnet50": 224}  # the side of each network's images
_FEW, _MANY = 10, 1010
_REPEATS = 3
_BEFORE = "470a5db"  # the last commit that compared only the inputs with a float64 answer
# The budget of one second gives every run the same three trials.
_WITHOUT_DATA = {
    "check of ResNet-50": ("check", "resnet50"),
    "run of ResNet-50": ("run", "resnet50", "--budget=1"),
    "run of FCOS": ("run", "fcos", "--budget=1"),
}


def _write_examples(folder: Path, count: int, side: int) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    generator = np.random.default_rng(0)
    for number in range(count):
        np.save(folder / f"{number}.npy", generator.standard_normal((3, side, side), np.float32))
    return folder


def _with_examples(folder: Path, network: str) -> dict[str, Any]:
    """Check with few examples and with many, each with an empty cache, and run the plain loop over the difference."""
    side = _NETWORKS[network]
    folder.mkdir(exist_ok=True)
    model = model_file(folder / "model.py", f"__import__('torchvision').models.{network}()", (1, 3, side, side))
    found: dict[str, Any] = {}
    for name, count in (("few", _FEW), ("many", _MANY)):
        data = _write_examples(folder / name / "data", count, side)
        command = [*TORCHDERBY, "check", model, "--data", data, "--backend=onnxruntime", "--json"]
        found[name] = measure(command, folder / name, memory=True)
        assert {(row["status"], row["examples_compared"]) for row in found[name].pop("rows")} == {("ok", count)}
    data = _write_examples(folder / "plain", _MANY - _FEW, side)
    script = [sys.executable, Path(__file__).with_name("plain_examples.py"), model, data]
    found["plain_s"] = float(subprocess.run(script, capture_output=True, check=True).stdout.split()[-1])
    shutil.rmtree(folder)
    return found


def examples(folder: Path, once: Once) -> Iterator[str]:
    for network in _NETWORKS:
        steps = (f"examples-{network}-{number}" for number in range(_REPEATS))
        runs = [once(step, partial(_with_examples, folder / step, network)) for step in steps]
        pairs = [(run["many"]["s"] - run["few"]["s"], run["plain_s"]) for run in runs]
        ratio = statistics.median(ours / plain for ours, plain in pairs)
        times = ", ".join(f"{ours:.1f} s over {plain:.1f} s" for ours, plain in pairs)
        yield f"{_MANY - _FEW:,} more examples of {network}, over the plain loops: {ratio:.2f} ({times})"
        few_mb, many_mb = (max(run[name]["peak_mb"] for run in runs) for name in ("few", "many"))
        yield f"  largest process: {few_mb:,.0f} MB with {_FEW} examples, and {many_mb:,.0f} MB with {_MANY:,}"


def _at(commit: str, folder: Path, arguments: tuple[str, ...]) -> dict[str, Any]:
    """Run the command with this commit's source and an empty cache."""
    subprocess.run(["git", "clone", "--quiet", ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", "--detach", commit], cwd=folder, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", "harness", "suites"], cwd=folder, check=True)
    command = ["env", f"PYTHONPATH={folder}", *TORCHDERBY, *arguments, "--backend=onnxruntime", "--backend=openvino"]
    seconds = measure(command, folder)["s"]
    shutil.rmtree(folder)
    return {"s": seconds}


def without_data(folder: Path, once: Once) -> Iterator[str]:
    for position, (label, arguments) in enumerate(_WITHOUT_DATA.items()):
        pairs = []
        for number in range(_REPEATS):
            steps = {f"without-data-{position}-{number}-{commit}": commit for commit in ("HEAD", _BEFORE)}
            pairs.append(
                [once(step, partial(_at, commit, folder / step, arguments))["s"] for step, commit in steps.items()]
            )
        times = ", ".join(f"{now:.1f} s over {before:.1f} s" for now, before in pairs)
        yield f"A {label} over {_BEFORE}'s: {statistics.median(now / before for now, before in pairs):.2f} ({times})"
