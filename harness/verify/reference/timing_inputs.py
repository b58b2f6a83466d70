"""Inputs for timed calls.

Each is new, so that no backend can remember its answer, and takes as much work as the example.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.verify.reference import test_inputs
from harness.verify.tensors import Array

# With NumPy, since torch would wake its threads, which then spin on the cores that the runtime needs. And straight into
# the input's buffer, since a pause of 0.3 ms between calls makes a multi-threaded call of 6 ms some 4% slower.
Write = Callable[[Array], object]
Change = Callable[[np.random.Generator, Array], object]
Changes = Iterator[dict[int, Write]]  # for each call, what gives some inputs their new values, by position


def _rescaled(values: Array, generator: np.random.Generator, out: Array) -> None:
    np.multiply(values, generator.uniform(0.95, 1.0), out=out)


def _shifted(values: Array, generator: np.random.Generator, out: Array) -> None:
    """Roll along all axes but a picture's colours, so that it is still a picture."""
    axes = [axis for axis, length in enumerate(values.shape) if length > 4 or max(values.shape) <= 4]
    out[...] = np.roll(values, [generator.integers(values.shape[axis]) for axis in axes], axes)


def _redrawn(values: Array, padding: Array, generator: np.random.Generator, out: Array) -> None:
    drawn = generator.integers(values[~padding].min(), values.max(), values.shape, endpoint=True)
    out[...] = np.where(padding, values, drawn.astype(values.dtype))


def _shuffled(values: Array, generator: np.random.Generator, out: Array) -> None:
    out[...] = generator.permutation(values.ravel()).reshape(values.shape)


def _change_for(tensor: Tensor) -> tuple[Change, bool] | None:
    """How to change this tensor, and whether the model's work stays the same, which masks and lengths may alter.

    Returns None if it cannot be changed, as sorted positions cannot.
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
    """New values without end for the tensors at `positions`."""
    generator = np.random.default_rng(0)
    found = ((position, _change_for(tensors[position])) for position in positions)
    return itertools.repeat({position: partial(change[0], generator) for position, change in found if change})


def in_turn(calls: Sequence[Sequence[Tensor]]) -> Changes:
    """Cycle through the inputs that the model was verified on. This is for a model that accepts no other change."""
    return itertools.cycle(
        {place: partial(np.copyto, src=one.numpy()) for place, one in enumerate(tensors) if one.dtype != torch.bfloat16}
        for tensors in calls
    )


def accepted(tensors: Sequence[Tensor], accepts: Callable[[Sequence[Tensor]], bool], same_work: bool) -> list[int]:
    """The positions of the tensors whose change the model accepts.

    Only changes that keep the work the same are tried, or with `same_work` False, only the others.
    """
    positions: list[int] = []
    for position, tensor in enumerate(tensors):
        if (found := _change_for(tensor)) and found[1] == same_work:
            new = [tensor.clone() for tensor in tensors]
            for place, write in next(changing(tensors, [*positions, position])).items():
                write(new[place].numpy())
            if accepts(new):
                positions.append(position)
    return positions
