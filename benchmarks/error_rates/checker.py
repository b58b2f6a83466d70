"""Planted faults and honest backends, through `torchderby check` at full size."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.error_rates import faults
from benchmarks.error_rates.steps import Once, torchderby
from harness.core import trees
from suites import _catalog

_HONEST = ("eager", "inductor", "onnxruntime", "tvm")
_INPUTS = 20
_SCRIPT = """from benchmarks.error_rates import faults

def compile(module, example_inputs):
    return faults.{fault}({model!r}, module)
"""


@torch.no_grad()
def _usual_checks(model: str, fault: str, batch: int) -> dict[str, bool]:
    """Whether each catches the fault, on the example and against eager, in any output."""
    workload = _catalog.build(model, batch=batch)
    right = trees.tensors(workload.module.eval()(*workload.inputs))
    wrong = trees.tensors(faults.FAULTS[fault](model, workload.module)(*workload.inputs))
    pairs = [(a.double().flatten(), b.double().flatten()) for a, b in zip(wrong, right, strict=True)]
    return {
        "allclose(1e-3)": not all(torch.allclose(a, b, rtol=1e-3, atol=1e-3) for a, b in pairs),
        "cosine ≥ 0.99": not all(torch.cosine_similarity(a, b, dim=0) >= 0.99 for a, b in pairs),
    }


def _planted(folder: Path, model: str, names: list[str], batch: int) -> dict[str, dict[str, bool]]:
    for name in names:
        (folder / f"{name}.py").write_text(_SCRIPT.format(fault=name, model=model))
    flags = [f"--backend={name}.py" for name in names] + [f"--batch={batch}"] + ["--inputs=2"] * (batch > 1)
    statuses = {row["backend"]: row["status"] for row in torchderby(folder, "check", model, *flags)["results"]}
    return {name: {"torchderby": statuses[name] == "wrong", **_usual_checks(model, name, batch)} for name in names}


def count(folder: Path, once: Once) -> Iterator[str]:
    caught: dict[str, list[dict[str, bool]]] = {name: [] for name in faults.FAULTS}
    honest: list[dict[str, Any]] = []
    for model in _catalog.SUITES["all"]:
        *single, batched = faults.for_model(model)
        for batch, names in ((1, single), (2, [batched])):
            for name, found in once(f"faults-{model}-{batch}", partial(_planted, folder, model, names, batch)).items():
                caught[name].append(found)
        flags = [f"--inputs={_INPUTS}", *(f"--backend={backend}" for backend in _HONEST)]
        honest += once(f"honest-{model}", partial(torchderby, folder, "check", model, *flags))["results"]

    checks = list(caught["border_row"][0])
    yield f"| Fault | Models | {' | '.join(checks)} |"
    caught["all"] = [found for results in caught.values() for found in results]
    for name, results in caught.items():
        yield f"| {name} | {len(results)} | {' | '.join(str(sum(r[check] for r in results)) for check in checks)} |"
    passed = [row for row in honest if row["status"] == "ok" and row["inputs_compared"] == _INPUTS]
    nearest = max(row["error"] / row["error_budget"] for row in passed)
    yield f"Honest backends: {len(passed)} of {len(honest)} ok on {_INPUTS} inputs, within {nearest:.0%} of budget"
