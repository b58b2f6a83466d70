"""The shapes that one build serves."""

from collections.abc import Sequence

import torch

from harness.core.backend import Shapes


def varying(shapes: Sequence[Shapes]) -> list[list[int]]:
    """For each input, the axes whose length differs from call to call."""
    return [
        [axis for axis, lengths in enumerate(zip(*seen, strict=True)) if len(set(lengths)) > 1]
        for seen in zip(*shapes, strict=True)
    ]


def tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Repeated or cut along each axis, to that shape."""
    for axis, length in enumerate(shape):
        if length != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(length, device=tensor.device) % tensor.shape[axis])
    return tensor
