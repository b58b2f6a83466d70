"""Describe and produce the input shapes that a single dynamic build must serve."""

from collections.abc import Sequence

import torch

from harness.core.backend import Shapes

_MAX_SHAPE_LENGTH = 64  # an integer tensor with more values than this is not taken for a shape


def varying(shapes: Sequence[Shapes]) -> list[list[int]]:
    """Return, for each input, the axes whose length differs from call to call."""
    return [
        [axis for axis, lengths in enumerate(zip(*input_shapes, strict=True)) if len(set(lengths)) > 1]
        for input_shapes in zip(*shapes, strict=True)
    ]


def integers(calls: Sequence[Sequence[torch.Tensor]]) -> dict[int, list[list[int]]]:
    """Return the value of `Settings.integers` for these calls.

    It maps the position of each small integer input, which might hold a size or a shape, to its values in each call.
    """
    return {
        position: [call[position].flatten().tolist() for call in calls if call[position].shape == tensor.shape]
        for position, tensor in enumerate(calls[0])
        if tensor.dtype in (torch.int32, torch.int64) and tensor.ndim <= 1 and tensor.numel() <= _MAX_SHAPE_LENGTH
    }


def tiled(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the tensor, repeated or truncated along each axis until it has the given shape."""
    for axis, length in enumerate(shape):
        if length != tensor.shape[axis]:
            tensor = tensor.index_select(axis, torch.arange(length, device=tensor.device) % tensor.shape[axis])
    return tensor
