"""The names of a model's input axes, and its example at other sizes of them. A name has one size in all inputs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from harness.core.errors import BadInput, did_you_mean
from harness.core.model_spec import BATCH
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.models import batch_axes, inputs

Names = list[list[str | None]]  # for each input tensor, the name of each axis
LENGTH = "length"
# Inputs of (batch, length), by the names that transformers and its tokenisers give them.
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_MOST_VALUES = 500_000_000  # in one input


def _declared(workload: Workload, names: Sequence[str], example: Sequence[torch.Tensor]) -> Names:
    for name in workload.axes or {}:
        if name not in names:
            raise BadInput(f"its Workload's axes name {name!r}, and its inputs are {', '.join(names)}")
    found: Names = []
    for name, tensor in zip(names, example, strict=True):
        given = (workload.axes or {}).get(name, {})
        by_axis = dict(given if isinstance(given, Mapping) else enumerate([given] if isinstance(given, str) else given))
        if not all(isinstance(axis, int) and -tensor.ndim <= axis < tensor.ndim for axis in by_axis):
            raise BadInput(f"its Workload's axes do not fit {name!r}, which has the shape {list(tensor.shape)}")
        found.append([by_axis.get(axis, by_axis.get(axis - tensor.ndim)) for axis in range(tensor.ndim)])
    return found


def _places(axes: Names, example: Sequence[torch.Tensor]) -> Iterator[tuple[int, str, int]]:
    """The input's position, the name and the size of each axis that has a name."""
    for position, (own, tensor) in enumerate(zip(axes, example, strict=True)):
        yield from ((position, name, size) for name, size in zip(own, tensor.shape, strict=True) if name)


def _require_one_size(axes: Names, names: Sequence[str], example: Sequence[torch.Tensor]) -> None:
    first: dict[str, tuple[int, int]] = {}
    for position, axis, size in _places(axes, example):
        other, wanted = first.setdefault(axis, (position, size))
        if size != wanted:
            raise BadInput(f"its axis {axis!r} is {wanted} in {names[other]!r} and {size} in {names[position]!r}")


def of(workload: Workload, find_batch: bool) -> Names:
    """Those that the workload declares. Tokens have a length anyway.

    Unless the batch is declared, it is the leading axis, or with `find_batch`, found by running the model.
    """
    names, example = inputs.input_names(workload), inputs.example_of(workload)
    axes = _declared(workload, names, example)
    if not any(BATCH in own for own in axes):
        found = batch_axes.find(workload) if find_batch else batch_axes.leading(example)
        for own, axis in zip(axes, found or (), strict=False):
            if axis is not None and own[axis] is None:
                own[axis] = BATCH
    tokens = [place for place, name in enumerate(names) if name in _TOKEN_INPUTS and axes[place] == [BATCH, None]]
    if len({example[place].shape for place in tokens}) == 1 and not any(LENGTH in own for own in axes):
        for place in tokens:
            axes[place][1] = LENGTH
    _require_one_size(axes, names, example)
    return axes


def batch_of(axes: Names) -> batch_axes.Axes:
    return tuple(own.index(BATCH) if BATCH in own else None for own in axes)


def require_known(dims: Mapping[str, int], known: Sequence[str], remedy: str) -> None:
    for name in dims:
        if name not in known:
            hint = did_you_mean(name, known) or remedy
            raise BadInput(f"it has no axis named {name!r}, only {', '.join(known) or 'unnamed ones'}; {hint}")


def require_few_values(shape: Sequence[int]) -> None:
    if torch.Size(shape).numel() > _MOST_VALUES:
        raise BadInput(f"--dim would give it an input of {list(shape)}, and the limit is {_MOST_VALUES:,} values")


def resized(workload: Workload, axes: Names, sizes: Mapping[str, int]) -> Workload:
    """With its example repeated or cut along the axes that have these names."""
    known = list(dict.fromkeys(name for own in axes for name in own if name))
    require_known(sizes, known, "name it in a Workload, as in axes={'x': ('batch', 'length')}")
    arguments, tensors = (workload.inputs, workload.kwargs), []
    for own, tensor in zip(axes, trees.tensors(arguments), strict=True):
        require_few_values(shape := [sizes.get(name or "", size) for name, size in zip(own, tensor.shape, strict=True)])
        tensors.append(shapes.tiled(tensor, shape))
    positional, keywords = trees.with_tensors(arguments, tensors)
    return replace(workload, inputs=positional, kwargs=keywords)
