"""Change the inputs between timed calls.

Each call gets new values, so that no backend can return a remembered answer. Where possible, the new values take the
model as much work as the example does.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.verify.reference import test_inputs
from harness.verify.tensors import Array

# The changes use NumPy, since torch would wake its threads, which then spin on the cores that the runtime needs. They
# write straight into the input's buffer, since a pause of 0.3 ms between calls makes a multi-threaded call of 6 ms
# about 4% slower.
Write = Callable[[Array], object]
Change = Callable[[np.random.Generator, Array], object]
Changes = Iterator[dict[int, Write]]  # for each call, the functions that write new values, by the tensor's position


def _rescaled(values: Array, generator: np.random.Generator, out: Array) -> None:
    np.multiply(values, generator.uniform(0.95, 1.0), out=out)


def _shifted(values: Array, generator: np.random.Generator, out: Array) -> None:
    """Roll the values along each axis, except for a short axis beside longer axes, such as an image's channels."""
    axes = [axis for axis, length in enumerate(values.shape) if length > 4 or max(values.shape) <= 4]
    out[...] = np.roll(values, [generator.integers(values.shape[axis]) for axis in axes], axes)


def _redrawn(values: Array, padding: Array, generator: np.random.Generator, out: Array) -> None:
    drawn = generator.integers(values[~padding].min(), values.max(), values.shape, endpoint=True)
    out[...] = np.where(padding, values, drawn.astype(values.dtype))


def _shuffled(values: Array, generator: np.random.Generator, out: Array) -> None:
    out[...] = generator.permutation(values.ravel()).reshape(values.shape)


def _change_for(tensor: Tensor) -> tuple[Change, bool] | None:
    """Return a function that changes this tensor, and whether the change leaves the model's amount of work the same.

    Changing a mask or a list of lengths may alter the work. Return None for a tensor that cannot be changed, such as a
    constant or sorted positions.
    """
    if tensor.dtype == torch.bfloat16 or not tensor.numel():
        return None
    values = tensor.numpy()
    finite = values[np.isfinite(values)]
    if values.dtype.kind in "fc" and (finite != finite.round()).any():
        return partial(_rescaled, values), True
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) == 1:
        return None
    if len(distinct) == 2 or finite.size < values.size or values.dtype.kind == "c":
        return partial(_shuffled, values), False
    if test_inputs.is_sorted(tensor.double()):
        return None
    if values.ndim > 2:
        return partial(_shifted, values), True
    padding = (values == distinct[counts.argmax()]) & (counts.max() > 1)
    return partial(_redrawn, values, padding), values.ndim > 1


def changing(tensors: Sequence[Tensor], positions: Sequence[int]) -> Changes:
    """Return an endless iterator of the writes that give the tensors at `positions` new values."""
    generator = np.random.default_rng(0)
    changes = ((position, _change_for(tensors[position])) for position in positions)
    return itertools.repeat({position: partial(change[0], generator) for position, change in changes if change})


def in_turn(calls: Sequence[Sequence[Tensor]]) -> Changes:
    """Cycle through the inputs that the model was verified on. This is for a model that accepts no other change."""
    return itertools.cycle(
        {
            position: partial(np.copyto, src=tensor.numpy())
            for position, tensor in enumerate(tensors)
            if tensor.dtype != torch.bfloat16
        }
        for tensors in calls
    )


def accepted(tensors: Sequence[Tensor], accepts: Callable[[Sequence[Tensor]], bool], same_work: bool) -> list[int]:
    """Return the positions of the tensors whose change the model accepts.

    If `same_work` is true, only the changes that keep the amount of work are tried. Otherwise only the rest are tried.
    """
    positions: list[int] = []
    for position, tensor in enumerate(tensors):
        if (change := _change_for(tensor)) and change[1] == same_work:
            changed = [tensor.clone() for tensor in tensors]
            for changed_position, write in next(changing(tensors, [*positions, position])).items():
                write(changed[changed_position].numpy())
            if accepts(changed):
                positions.append(position)
    return positions
