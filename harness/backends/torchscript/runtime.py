"""Run a TorchScript module."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

FROZEN = "frozen.pt"
TRACED = "traced.pt"


def load_module(artefact: Path) -> Any:
    """Load the artefact's module, and optimise it for inference if it is frozen.

    Each process optimises the module itself, because TorchScript cannot load an optimised module that it has saved.
    """
    if (artefact / FROZEN).exists():
        return torch.jit.optimize_for_inference(torch.jit.load(artefact / FROZEN))
    return torch.jit.load(artefact / TRACED)


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    """Load a saved folder, and return a function from a list of input tensors to the outputs."""
    module = load_module(folder / "artefact")
    return lambda inputs: module(*inputs)
