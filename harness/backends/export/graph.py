"""The input conventions of exported ONNX files."""

from collections.abc import Sequence
from typing import Any

import torch


def input_name(index: int) -> str:
    """Return the name of an exported file's input. Backends bind by name, because runtimes drop unused inputs."""
    return f"input_{index}"


def position_of(name: str) -> int:
    """Return the index from which `input_name` made this name."""
    return int(name.removeprefix("input_"))


def as_in_file(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as an ONNX file takes it, with complex numbers as pairs of reals. No memory is copied."""
    return torch.view_as_real(tensor) if tensor.is_complex() else tensor


def feed_of(tensors: Sequence[torch.Tensor]) -> dict[str, Any]:
    """Return the tensors as NumPy arrays, by their input names in an exported file."""
    return {input_name(index): as_in_file(tensor).numpy(force=True) for index, tensor in enumerate(tensors)}
