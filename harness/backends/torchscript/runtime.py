"""Run a TorchScript module."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

FROZEN, TRACED = "frozen.pt", "traced.pt"


def load_module(artefact: Path) -> Any:
    """The optimised module could be saved, but not loaded again, so each process optimises the frozen one."""
    if (artefact / FROZEN).exists():
        return torch.jit.optimize_for_inference(torch.jit.load(artefact / FROZEN))
    return torch.jit.load(artefact / TRACED)


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    module = load_module(folder / "artefact")
    return lambda inputs: module(*inputs)
