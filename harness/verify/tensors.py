"""How far one output tensor lies from its reference, relative to the scale of each value. It imports no torch."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from harness.verify.large_arrays import BLOCK, blocks, blockwise

Array = NDArray[Any]

_TINY = float(np.finfo(np.float32).tiny)
_SMALLEST_SLICE = 16  # fewer values say little about their own size
_SENTINEL = 100.0  # a mask's value is at least this large, and this many times the size of ordinary values


def magnitudes(values: Array) -> Array:
    """The absolute values, with NaN and infinity as zero."""
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def ordinary_size(values: Array) -> float:
    """The median absolute value. A mask's values, such as -1e9, are left out even if they are the majority."""
    size = magnitudes(values).ravel()
    median = float(np.median(size)) if size.size else 0.0
    if median >= _SENTINEL:
        lower = size < median / _SENTINEL
        if size[lower].any() and 10 * size[lower].max() < size[~lower].min():
            return float(np.median(size[lower]))
    return median


def _peak(values: Array, counted: Array | bool = True) -> float:
    return max(float(magnitudes(part).max(initial=_TINY, where=among)) for part, among in blocks(values, counted))


def _by_slices(values: Array, counted: Array) -> list[Array]:
    """The root mean square of all counted values, and for each axis, of those in each slice across it."""
    peak = _peak(values, counted)
    squares = blockwise(lambda part, among: np.square(np.where(among, magnitudes(part), 0.0) / peak), values, counted)
    # Exact zeros come from a clamp. What passes it was rounded at the size of what went in.
    clamped = counted & (values == 0)
    overall = math.sqrt(squares.sum() / max(counted.sum(), 1))
    typical = [np.asarray(overall)]
    for axis in (axis for axis, length in enumerate(values.shape) if 1 < length <= values.size / _SMALLEST_SLICE):
        others = tuple(other for other in range(values.ndim) if other != axis)
        count = counted.sum(others, keepdims=True)
        reliable = (count >= _SMALLEST_SLICE) & ~clamped.any(others, keepdims=True)
        typical.append(np.where(reliable, np.sqrt(squares.sum(others, keepdims=True) / np.maximum(count, 1)), overall))
    # Runtimes approximate sigmoid, tanh and erf to an absolute error, which is large beside values in the tails.
    return [np.maximum(one * peak, max(0.1 * min(peak, 1.0), 1e-3 * overall * peak)) for one in typical]


def _fill_from_neighbours(sizes: Array, missing: Array) -> None:
    """Give each missing place the smaller of the nearest sizes before and after it in memory."""
    sizes[missing] = np.inf
    for step in (1, -1):
        flat, known, last = sizes.reshape(-1)[::step], ~missing.reshape(-1)[::step], np.inf
        for start in range(0, flat.size, BLOCK):
            part, is_known = flat[start : start + BLOCK], known[start : start + BLOCK]
            earlier = np.concatenate([[last], part[is_known]])
            np.minimum(part, earlier[is_known.cumsum()], out=part)
            last = earlier[-1]


def _by_peers(values: Array, peak: float, computed_at: Array, counted: Array) -> Callable[[Array], Array]:
    """Gives, for a size, the root mean square of the counted values that were not computed at a far larger one.

    Each size rests on three draws, so by chance the least of n is the cube root of n below the usual one.
    """
    lowest, highest = (math.frexp(size)[1] for size in (computed_at.min(), computed_at.max()))
    window = math.ceil(math.log2(max(values.size ** (1 / 3), 4)))
    bands = highest - lowest + window + 1
    squares, counts = np.zeros(bands), np.zeros(bands)
    for part, sizes, among in blocks(values, computed_at, counted):
        band = np.frexp(sizes)[1] - lowest
        squares += np.bincount(band, np.square(magnitudes(part) / peak) * among, bands)
        counts += np.bincount(band, among, bands)
    by_band = peak * np.sqrt(squares.cumsum() / np.maximum(counts.cumsum(), 1))
    return lambda sizes: by_band[np.frexp(sizes)[1] - lowest + window]


def scale_of(values: Array, sensitivity: Array | None = None) -> Array:
    """Each value's own size, plus a typical one, so that a value which happens to cancel is not judged by itself.

    `sensitivity` is how far each value moves for a relative change in what it is computed from. It tells a value that
    cancelled from one that is small, and is zero for a constant, such as a mask's -1e9. Constants and far larger
    values never count towards the typical size.
    """
    nonzero = np.asarray(np.isfinite(values) & (values != 0))
    if not nonzero.any():
        return np.full(values.shape, _TINY)
    moves = np.asarray(ordinary_size(values[nonzero])) if sensitivity is None else sensitivity
    computed, peak = np.asarray(np.isfinite(values) & (moves > 0)), np.float64(_peak(values))
    by_slices = _by_slices(values, np.asarray(computed | (values == 0)) if computed.any() else nonzero)
    computed_at = blockwise(
        lambda part, moved, among: magnitudes(part) + np.where(among, np.minimum(moved, peak), 0.0),
        values,
        moves,
        computed,
    )
    if (zero := np.asarray(computed_at == 0)).any():
        _fill_from_neighbours(computed_at, zero)
    by_peers = _by_peers(values, peak, computed_at, computed)

    def scale(part: Array, moved: Array, size: Array, is_zero: Array, *slices: Array) -> Array:
        own = np.maximum(by_peers(size), np.where(is_zero, size, moved))
        return np.asarray(magnitudes(part) + np.maximum(reduce(np.minimum, slices, own), _TINY))

    return blockwise(scale, values, moves, computed_at, zero, *by_slices, out=computed_at)


MULTIPLE = 10  # of eager's own error
FLOOR = 32 * float(np.finfo(np.float32).eps)
CEILING = 1e-3  # agreement within a looser float32 budget would prove little
TIE_WIDTH = 1e-5  # values this close, relative to their size, tie: rounding through a network can put either first


class BudgetLimits(NamedTuple):
    """A budget is `multiple` times eager's own error, and at least `floor`. Above `ceiling` it proves little."""

    multiple: float = MULTIPLE
    floor: float = FLOOR
    ceiling: float = CEILING
    rounding: float = 2.0**-23
    smallest: float = 1e-30  # below this size, runtimes differ in what underflows

    @property
    def step(self) -> float:
        """A relative change that is far above one rounding, and still small."""
        return math.sqrt(self.rounding)


FP32 = BudgetLimits()
# Rounding to the narrow type dominates, and is much the same in every runtime, so a smaller multiple serves.
_TEN_BITS = BudgetLimits(4, 2 * 2.0**-10, 0.1, 2.0**-10, 2.0**-14)
_SEVEN_BITS = BudgetLimits(4, 2 * 2.0**-7, 0.5, 2.0**-7)


def limits_for(precision: str, device: str) -> BudgetLimits:
    mixed = _SEVEN_BITS if device == "cpu" else _TEN_BITS
    return {"tf32": _TEN_BITS, "fp16": _TEN_BITS, "bf16": _SEVEN_BITS, "amp": mixed}.get(precision, FP32)


@dataclass(frozen=True)
class TensorDiff:
    """The worst error in one tensor. It is infinite where the two cannot be compared value by value."""

    error: float
    detail: str = ""
    excused: int = 0  # values that differ, but depend on a tie or a threshold
    explained: bool = True  # whether each of those is a value that breaking the tie another way gives


@dataclass(frozen=True)
class ReferenceOutput:
    """One output of the reference, and what a backend may do otherwise.

    If it holds indices from a top-k, sort or argmax, `ranked` is the tensor that they index along `axis`.
    """

    values: Array
    ranked: Array | None = None
    axis: int = 0
    allowance: Array | None = None  # how far each value may be off before that counts as error
    tie_dependent: Array | None = None  # which values change when ties and thresholds fall another way
    tie_values: Array | None = None  # what they then become, sorted
    tie_sizes: Array | None = None  # the fewest and the most values that the output then has, if that changes too
    sensitivity: Array | None = None  # see `scale_of`
    unspecified: Array | None = None  # which values eager itself leaves open

    @property
    def exact(self) -> bool:
        """Whether it holds integers or booleans, which must match exactly."""
        return self.values.dtype.kind != "f"

    @cached_property
    def scale(self) -> Array:
        return scale_of(self.values, self.sensitivity)

    def with_values(self, values: Array) -> "ReferenceOutput":
        """A reference for the same output and input that holds other values, such as eager's own."""
        values = values.astype(np.float64) if values.dtype.kind == "f" else values
        if values.shape != self.values.shape:
            return ReferenceOutput(values)
        return ReferenceOutput(values, sensitivity=self.sensitivity, unspecified=self.unspecified)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def budget(self, eager_error: float, limits: BudgetLimits = FP32) -> float:
        return 0.0 if self.exact else max(limits.multiple * eager_error, limits.floor)


def as_reference(outputs: Mapping[str, Array], answer: Mapping[str, ReferenceOutput]) -> dict[str, ReferenceOutput]:
    """Make `outputs` the reference in place of `answer`, which is for the same input."""
    return {path: answer.get(path, ReferenceOutput(values)).with_values(values) for path, values in outputs.items()}


def sizes_of(values: Array) -> Array:
    """The size that the width of a tie is relative to: each value's own, plus that of ordinary values."""
    sizes: Array = magnitudes(values) + ordinary_size(values)
    return sizes


def _describe_worst(errors: Array, expected: Array, got: Array) -> str:
    at = np.unravel_index(np.argmax(errors), errors.shape)
    place = f" at {[int(index) for index in at]}" if at else ""
    return f"is {got[at].item():.8g}{place} where the reference has {expected[at].item():.8g}"


def _picks_ties(expected: ReferenceOutput, got: Array) -> Array:
    """Which of these indices pick a value that ties with the one that the reference picked."""
    ranked, axis = expected.ranked, expected.axis
    if ranked is None or got.min() < 0 or got.max() >= ranked.shape[axis]:
        return np.zeros(got.shape, dtype=bool)
    shape = (*ranked.shape[:axis], -1, *ranked.shape[axis + 1 :])
    theirs, ours = (indices.astype(np.int64).reshape(shape) for indices in (expected.values, got))
    if (np.diff(np.sort(ours, axis), axis=axis) == 0).any():
        return np.zeros(got.shape, dtype=bool)
    allowed = 2 * TIE_WIDTH * np.take_along_axis(sizes_of(ranked), theirs, axis) if ranked.dtype.kind == "f" else 0
    wanted, picked = (np.take_along_axis(ranked, indices, axis) for indices in (theirs, ours))
    ties: Array = (wanted == picked) | (np.abs(wanted - picked) <= allowed)
    return ties.reshape(got.shape)


def _extent(beyond: Array) -> str:
    """How many values are out, and the smallest block that holds them, written as an index."""
    count = int(beyond.sum())
    if beyond.size == 1 or not count:
        return ""
    spans = []
    for axis, length in enumerate(beyond.shape):
        hit = np.flatnonzero(beyond.any(tuple(other for other in range(beyond.ndim) if other != axis)))
        first, last = hit[0], hit[-1]
        spans.append(":" if last - first + 1 == length else f"{first}" if first == last else f"{first}:{last + 1}")
    block = f", all in [{', '.join(spans)}]" if count > 1 and set(spans) != {":"} else ""
    return f"; {count} of {beyond.size} values {'is' if count == 1 else 'are'} off{block}"


def _is_among(tie_values: Array | None, got: Array, budget: float) -> bool:
    """Whether each value of `got` is within budget of one of the sorted `tie_values`."""
    if tie_values is None or not tie_values.size:
        return not got.size
    after = np.searchsorted(tie_values, got).clip(max=len(tie_values) - 1)
    distance = np.minimum(np.abs(tie_values[after] - got), np.abs(tie_values[(after - 1).clip(min=0)] - got))
    return bool((np.isin(got, tie_values) | (distance <= budget * (np.abs(got) + ordinary_size(tie_values)))).all())


def _errors(got: Array, values: Array, scale: Array, allowance: Array, unspecified: Array) -> Array:
    errors = np.maximum(np.abs(got - values) - allowance, 0) / scale
    agree = (got == values) | unspecified | (np.isnan(got) & np.isnan(values))
    return np.where(agree, 0.0, np.where(np.isnan(errors), np.inf, errors))


@np.errstate(invalid="ignore", over="ignore")
def distances(expected: ReferenceOutput, got: Array) -> Array:
    """Each value's distance from the reference, beyond its allowance and over its scale. Integers give 0 or 1."""
    unspecified = False if expected.unspecified is None else expected.unspecified
    if expected.exact:
        return np.asarray(~((got == expected.values) | unspecified | _picks_ties(expected, got)), dtype=np.float32)
    allowance = 0.0 if expected.allowance is None else expected.allowance
    return blockwise(_errors, got, expected.values, expected.scale, allowance, unspecified, dtype=np.float32)


@np.errstate(invalid="ignore")
def tensor_diff(expected: ReferenceOutput, got: Array, budget: float = FLOOR) -> TensorDiff:
    """For floats, the largest error relative to `ReferenceOutput.scale`. For integers, the share that differ."""
    values = expected.values
    budget = 0.0 if expected.exact else budget
    if (got.dtype.kind != "f") != expected.exact:
        return TensorDiff(
            math.inf, f"holds {got.dtype} where the reference holds {'integers' if expected.exact else 'floats'}"
        )
    if got.shape != values.shape:
        if expected.tie_sizes is None or got.ndim != values.ndim:
            return TensorDiff(math.inf, f"has shape {got.shape} where the reference has {values.shape}")
        explained = expected.tie_sizes[0] <= got.size <= expected.tie_sizes[1] and _is_among(
            expected.tie_values, got, budget
        )
        return TensorDiff(0.0, "has another length", max(got.size, values.size), bool(explained))
    if not values.size:
        return TensorDiff(0.0)
    errors = distances(expected, got)
    excused = np.asarray(False)
    if expected.tie_dependent is not None:
        excused = np.asarray(expected.tie_dependent & (errors > min(budget, CEILING)))
    explained = not excused.any() or _is_among(expected.tie_values, got[excused].astype(np.float64), budget)
    np.copyto(errors, 0.0, where=excused)
    detail = _describe_worst(errors, values, got) + _extent(np.asarray(errors > budget))
    return TensorDiff(
        float(errors.mean(dtype=float) if expected.exact else errors.max()), detail, int(excused.sum()), explained
    )


def nearest_allowed(expected: ReferenceOutput, got: Array, budget: float) -> Array:
    """`got`, with every value that is out of budget put back to the reference's."""
    if got.shape != expected.values.shape:
        return expected.values if expected.tie_sizes is None else got
    if not got.size:
        return got
    within = distances(expected, got) <= (0 if expected.exact else budget)
    return np.where(within if expected.tie_dependent is None else within | expected.tie_dependent, got, expected.values)
