"""Name the axes of a model's inputs, and resize its example along the named axes.

Axes that share a name have the same size in every input.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import torch

from harness.core.errors import BadInput, did_you_mean
from harness.core.model_spec import BATCH
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.models import batch_axes, inputs

Names = list[list[str | None]]  # for each input tensor, the name of each axis, or None for an unnamed axis
LENGTH = "length"
# The names that transformers and its tokenisers give to inputs of shape (batch, length).
_TOKEN_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
_MOST_VALUES = 500_000_000  # the most elements that --dim may give a single input


def _declared_names(workload: Workload, input_names: Sequence[str], example: Sequence[torch.Tensor]) -> Names:
    """Return the axis names that `Workload.axes` declares, after checking that they fit the example."""
    for name in workload.axes or {}:
        if name not in input_names:
            raise BadInput(f"its Workload declares axes for {name!r}, but its inputs are {', '.join(input_names)}")
    axes: Names = []
    for name, tensor in zip(input_names, example, strict=True):
        entry = (workload.axes or {}).get(name, {})
        by_axis = dict(entry if isinstance(entry, Mapping) else enumerate([entry] if isinstance(entry, str) else entry))
        if not all(isinstance(axis, int) and -tensor.ndim <= axis < tensor.ndim for axis in by_axis):
            raise BadInput(f"its Workload's axes do not fit {name!r}, which has the shape {list(tensor.shape)}")
        axes.append([by_axis.get(axis, by_axis.get(axis - tensor.ndim)) for axis in range(tensor.ndim)])
    return axes


def _named_axes(axes: Names, example: Sequence[torch.Tensor]) -> Iterator[tuple[int, str, int]]:
    """Yield the input's position, the axis's name and the axis's size for every named axis."""
    for position, (axis_names, tensor) in enumerate(zip(axes, example, strict=True)):
        yield from ((position, name, size) for name, size in zip(axis_names, tensor.shape, strict=True) if name)


def _require_consistent_sizes(axes: Names, input_names: Sequence[str], example: Sequence[torch.Tensor]) -> None:
    first_seen: dict[str, tuple[int, int]] = {}
    for position, axis, size in _named_axes(axes, example):
        first_position, first_size = first_seen.setdefault(axis, (position, size))
        if size != first_size:
            raise BadInput(
                f"its axis {axis!r} has size {first_size} in {input_names[first_position]!r} but {size} in "
                f"{input_names[position]!r}; axes that share a name must have the same size"
            )


def main_position(input_names: Sequence[str]) -> int:
    """Return the position of the input that holds the tokens or the sound: `input_ids`, or else the first input."""
    return input_names.index("input_ids") if "input_ids" in input_names else 0


def _inputs_with_length(workload: Workload, input_names: Sequence[str], axes: Names) -> list[int]:
    """Return the positions of the inputs whose second axis has no name, and is the length of a text or a wave."""
    example = inputs.example_of(workload)
    unnamed = [position for position, names in enumerate(axes) if names in ([BATCH, None], [None, None])]
    tokens = [position for position in unnamed if input_names[position] in _TOKEN_INPUTS and axes[position][0]]
    main = main_position(input_names)
    if main in unnamed and (workload.tokenizer is not None or workload.processor is not None):
        # A mask has the main input's length too, whatever its exact name is.
        masks = [position for position in unnamed if "mask" in input_names[position].lower()]
        return [position for position in (main, *tokens, *masks) if example[position].shape == example[main].shape]
    return tokens if len({example[position].shape for position in tokens}) == 1 else []


def of(workload: Workload, find_batch: bool) -> Names:
    """Return the name of each axis of each input, starting from the names that the workload declares.

    If the workload declares no batch axis, the leading axis is taken as the batch or, with `find_batch`, the model is
    run to detect the batch axis. The second axis of tokens or a wave is named "length", unless that name is declared.
    """
    input_names = inputs.input_names(workload)
    example = inputs.example_of(workload)
    axes = _declared_names(workload, input_names, example)
    if not any(BATCH in axis_names for axis_names in axes):
        detected = batch_axes.find(workload) if find_batch else batch_axes.leading(example)
        for axis_names, axis in zip(axes, detected or (), strict=False):
            if axis is not None and axis_names[axis] is None:
                axis_names[axis] = BATCH
    if not any(LENGTH in axis_names for axis_names in axes):
        for position in _inputs_with_length(workload, input_names, axes):
            axes[position][1] = LENGTH
    _require_consistent_sizes(axes, input_names, example)
    return axes


def batch_of(axes: Names) -> batch_axes.Axes:
    """Return the index of each input's batch axis, or None for an input that has no batch axis."""
    return tuple(axis_names.index(BATCH) if BATCH in axis_names else None for axis_names in axes)


def require_known(dims: Mapping[str, int], valid_names: Sequence[str], remedy: str) -> None:
    """Refuse a `--dim` that names no axis of the model. The error suggests a similar name, or else gives `remedy`."""
    for name in dims:
        if name not in valid_names:
            hint = did_you_mean(name, valid_names) or remedy
            raise BadInput(f"it has no axis named {name!r}, only {', '.join(valid_names) or 'unnamed axes'}; {hint}")


def require_few_values(shape: Sequence[int]) -> None:
    """Refuse an input shape that has too many elements, before the tensor is allocated."""
    if torch.Size(shape).numel() > _MOST_VALUES:
        raise BadInput(f"--dim would give it an input of shape {list(shape)}, but the limit is {_MOST_VALUES:,} values")


def resized(workload: Workload, axes: Names, sizes: Mapping[str, int]) -> Workload:
    """Return the workload with its example repeated or truncated, so that each axis named in `sizes` has that size."""
    valid_names = list(dict.fromkeys(name for axis_names in axes for name in axis_names if name))
    require_known(sizes, valid_names, "name it in a Workload, as in axes={'x': ('batch', 'length')}")
    arguments = (workload.inputs, workload.kwargs)
    tensors = []
    for axis_names, tensor in zip(axes, trees.tensors(arguments), strict=True):
        shape = [sizes.get(name or "", size) for name, size in zip(axis_names, tensor.shape, strict=True)]
        require_few_values(shape)
        tensors.append(shapes.tiled(tensor, shape))
    positional, keywords = trees.with_tensors(arguments, tensors)
    return replace(workload, inputs=positional, kwargs=keywords)
