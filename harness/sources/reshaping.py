"""A model's own example at another batch or size."""

from dataclasses import replace

import torch
from torch import Tensor

from harness.core import trees
from harness.core.errors import BadInput
from harness.core.workload import Workload


def _resized(pictures: Tensor, size: tuple[int, int]) -> Tensor:
    """By picking rows and columns, which keeps masks, integers and the range of the values valid."""
    for axis, length in enumerate(size, 2):
        pictures = pictures.index_select(
            axis, torch.arange(length, device=pictures.device) * pictures.shape[axis] // length
        )
    return pictures


def _rebatched(tensor: Tensor, batch: int) -> Tensor:
    """Repeats of a picture are shifted, so that mixing up two of a batch is noticed."""
    repeats = range(-(-batch // len(tensor)))
    return torch.cat([tensor.roll((one, 2 * one), (2, 3)) if tensor.ndim == 4 else tensor for one in repeats])[:batch]


def reshaped(workload: Workload, batch: int | None, size: tuple[int, int] | None) -> Workload:
    """The first input that has such an axis sets the pattern, and the inputs that match it go along."""
    arguments = workload.inputs, workload.kwargs
    tensors = trees.tensors(arguments)
    if size:
        if (sides := next((one.shape[2:] for one in tensors if one.ndim == 4 and one.numel()), None)) is None:
            raise BadInput("none of its inputs is a batch of pictures (N, C, H, W), so --size cannot be set")
        tensors = [_resized(one, size) if one.shape[2:] == sides else one for one in tensors]
    if batch:
        if (count := next((one.shape[:1] for one in tensors if one.ndim and len(one)), None)) is None:
            raise BadInput("none of its inputs has a first axis, so --batch cannot be set")
        tensors = [_rebatched(one, batch) if one.shape[:1] == count else one for one in tensors]
    inputs, kwargs = trees.with_tensors(arguments, tensors)
    return replace(workload, inputs=inputs, kwargs=kwargs)
