"""Write the inputs of timed calls.

Unless the user's own examples are timed, each call gets new values. They lie as far from the example as a verified
input does, so that no backend gains by returning a remembered answer. Where possible, the new values take the model as
much work as the example does.
"""

from collections.abc import Callable, Sequence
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
Writes = Sequence[Write]  # the function that writes each input tensor of a call

_SIGNED = {1: torch.int8, 2: torch.int16}  # the integer type of each size in bytes


def raw(tensor: Tensor) -> Array:
    """Return an array that shares the memory of a CPU tensor. A type that NumPy lacks is viewed as integers."""
    is_lacking = tensor.is_floating_point() and tensor.itemsize in _SIGNED and tensor.dtype != torch.float16
    return (tensor.view(_SIGNED[tensor.itemsize]) if is_lacking else tensor).numpy()


def copying(tensors: Sequence[Tensor]) -> list[Write]:
    """Return the writes that give a call exactly these values."""
    return [partial(np.copyto, src=raw(tensor.detach().cpu())) for tensor in tensors]


def _rescaled(values: Array, generator: np.random.Generator, out: Array) -> None:
    np.multiply(values, generator.uniform(0.7, 1.0), out=out)


def _rolled(values: Array, axis: int, generator: np.random.Generator, out: Array) -> None:
    """Roll the values along one axis and rescale them slightly, in a single pass over the memory."""
    source, target = values.swapaxes(0, axis), out.swapaxes(0, axis)
    steps = generator.integers(1, len(source))
    factor = generator.uniform(0.95, 1.0)
    np.multiply(source[:-steps], factor, out=target[steps:])
    np.multiply(source[-steps:], factor, out=target[:steps])


def _axis_to_roll(tensor: Tensor) -> int | None:
    """Return the longest axis along which the values may move, or None. Fields and sorted values keep their order."""
    keeps_last = test_inputs.has_fields(tensor) or (not tensor.is_complex() and test_inputs.is_sorted(tensor))
    lengths = tensor.shape[:-1] if keeps_last else tensor.shape
    return lengths.index(max(lengths)) if max(lengths, default=1) > 1 else None


def _shifted(values: Array, generator: np.random.Generator, out: Array) -> None:
    """Roll the values along each axis, except for a short axis beside longer axes, such as an image's channels."""
    axes = [axis for axis, length in enumerate(values.shape) if length > 4 or max(values.shape) <= 4]
    out[...] = np.roll(values, [generator.integers(values.shape[axis]) for axis in axes], axes)


def _redrawn(values: Array, padding: Array, generator: np.random.Generator, out: Array) -> None:
    drawn = generator.integers(values[~padding].min(), values.max(), values.shape, endpoint=True)
    out[...] = np.where(padding, values, drawn.astype(values.dtype))


def _shuffled(values: Array, generator: np.random.Generator, out: Array) -> None:
    out[...] = generator.permutation(values.ravel()).reshape(values.shape)


def _change_for(tensor: Tensor, gently: bool) -> tuple[Change, bool] | None:
    """Return a function that changes this tensor, and whether the change leaves the model's amount of work the same.

    Changing a mask or a list of lengths may alter the work. Return None for a tensor that cannot be changed, such as a
    constant or sorted positions. With `gently`, floats are only rescaled, which keeps a structure such as symmetry.
    """
    values = raw(tensor)
    if not values.size or (tensor.is_floating_point() and values.dtype.kind != "f"):
        return None
    finite = values[np.isfinite(values)]
    if values.dtype.kind in "fc" and (finite != finite.round()).any():
        axis = None if gently else _axis_to_roll(tensor)
        return partial(_rescaled, values) if axis is None else partial(_rolled, values, axis), True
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


def changing(tensors: Sequence[Tensor], positions: Sequence[int], gently: bool, seed: int) -> list[Write]:
    """Return writes that give the tensors at `positions` new values each time, and the other tensors their own."""
    generator = np.random.default_rng(seed)
    writes = copying(tensors)
    for position in positions:
        if change := _change_for(tensors[position], gently):
            writes[position] = partial(change[0], generator)
    return writes


def written(writes: Writes, like: Sequence[Tensor]) -> list[Tensor]:
    """Return new tensors of the same shapes and types as `like`, with the values that the writes give them."""
    tensors = list(map(torch.empty_like, like))
    for write, tensor in zip(writes, tensors, strict=True):
        write(raw(tensor))
    return tensors


def accepted(
    tensors: Sequence[Tensor], accepts: Callable[[Sequence[Tensor]], bool], same_work: bool, gently: bool
) -> list[int]:
    """Return the positions of the tensors whose change the model accepts.

    If `same_work` is true, only the changes that keep the amount of work are tried. Otherwise only the rest are tried.
    """
    positions: list[int] = []
    for position, tensor in enumerate(tensors):
        change = _change_for(tensor, gently)
        if change is None or change[1] != same_work:
            continue
        if accepts(written(changing(tensors, [*positions, position], gently, seed=0), tensors)):
            positions.append(position)
    return positions
