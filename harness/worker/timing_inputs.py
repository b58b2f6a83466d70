"""Inputs for timed calls. Each is new, so that no backend can remember its answer, and takes the example's work."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from harness.verify.tensors import Array
from harness.worker import fresh

# With NumPy, since torch would wake its threads, which then spin on the cores that the runtime needs.
Change = Callable[[np.random.Generator], Array]
Changes = Iterator[dict[int, Array]]  # for each call, the new values of some inputs, by position


def _rescaled(values: Array, generator: np.random.Generator) -> Array:
    return np.asarray(values * generator.uniform(0.95, 1.0))


def _shifted(values: Array, generator: np.random.Generator) -> Array:
    return np.roll(values, tuple(generator.integers(values.shape[-3:])), (-3, -2, -1))


def _redrawn(values: Array, padding: Array, generator: np.random.Generator) -> Array:
    drawn = generator.integers(values[~padding].min(), values.max(), values.shape, endpoint=True)
    return np.where(padding, values, drawn.astype(values.dtype))


def change_for(tensor: Tensor) -> Change | None:
    """None for masks, blank inputs, lengths and positions, on which the amount of work may depend."""
    if tensor.dtype == torch.bfloat16 or not tensor.numel():
        return None
    values = tensor.numpy()
    finite = values[np.isfinite(values)]
    if values.dtype.kind in "fc" and (finite != finite.round()).any():
        return partial(_rescaled, values)
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < 3 or values.ndim < 2 or finite.size < values.size or values.dtype.kind == "c":
        return None
    if fresh.is_sorted(tensor.double()):
        return None
    if values.ndim > 2:
        return partial(_shifted, values)
    return partial(_redrawn, values, (values == distinct[counts.argmax()]) & (counts.max() > 1))


def changing(tensors: Sequence[Tensor], positions: Sequence[int]) -> Changes:
    generator = np.random.default_rng(0)
    changes = {position: change for position in positions if (change := change_for(tensors[position]))}
    while True:
        yield {position: change(generator) for position, change in changes.items()}


def in_turn(calls: Sequence[Sequence[Tensor]]) -> Changes:
    """For a model none of whose inputs can be changed so: those that it was verified on."""
    return itertools.cycle(
        {position: one.numpy() for position, one in enumerate(tensors) if one.dtype != torch.bfloat16}
        for tensors in calls
    )


def accepted(tensors: Sequence[Tensor], accepts: Callable[[Sequence[Tensor]], bool]) -> list[int]:
    """The positions of the inputs whose change the model takes."""
    positions: list[int] = []
    for position in (position for position, tensor in enumerate(tensors) if change_for(tensor)):
        new = next(changing(tensors, [*positions, position]))
        if accepts([torch.tensor(new[place]) if place in new else one for place, one in enumerate(tensors)]):
            positions.append(position)
    return positions
