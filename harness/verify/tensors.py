"""How far one output lies from its reference."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

MULTIPLE = 10  # of eager's own error
FLOOR = 32 * float(np.finfo(np.float32).eps)
CEILING = 1e-3  # agreement within a looser float32 budget would prove little

_SMALLEST_SLICE = 16  # fewer values say little about their own size


@dataclass(frozen=True)
class Gap:
    """The worst disagreement. It is infinite where the two cannot be compared value by value."""

    error: float
    detail: str = ""


@dataclass(frozen=True)
class Expected:
    """A reference output. For indices from a top-k, sort or argmax, `ranked` is what they index along `axis`."""

    values: Array
    ranked: Array | None = None
    axis: int = 0
    slack: Array | None = None  # how far each value may be off before that counts as error

    @property
    def exact(self) -> bool:
        return self.values.dtype.kind != "f"

    @cached_property
    def scale(self) -> Array:
        return _scale(self.values)

    def errors(self, got: Array) -> Array:
        errors: Array = (
            np.maximum(np.abs(got - self.values) - (0 if self.slack is None else self.slack), 0) / self.scale
        )
        return errors

    def budget(self, eager_error: float) -> float:
        return 0.0 if self.exact else max(MULTIPLE * eager_error, FLOOR)


def _scale(values: Array) -> Array:
    """What each value's error is relative to: its own size, plus the typical size in the smallest slice through it.

    So a column of scores is not judged by the pixel coordinates beside it, and a value that happens to cancel is not
    judged by its own tiny size.
    """
    size = np.where(np.isfinite(values), np.abs(values), 0.0)
    peak = float(size.max(initial=0.0))
    if peak == 0:
        return size + float(np.finfo(np.float32).tiny)
    squares = np.square(size / peak)
    overall = math.sqrt(squares.mean())
    typical: Array = np.asarray(overall)
    for axis, count in enumerate(values.shape):
        if count > 1 and values.size >= _SMALLEST_SLICE * count:
            others = tuple(other for other in range(values.ndim) if other != axis)
            # Exact zeros come from a clamp. What passes it was rounded at the size of what went in, which is unknown.
            clamped = (size == 0).any(axis=others, keepdims=True)
            typical = np.minimum(typical, np.where(clamped, overall, np.sqrt(squares.mean(others, keepdims=True))))
    # Runtimes approximate sigmoid, tanh and erf to an absolute error, which is large beside values in the tails.
    least = max(0.1 * min(peak, 1.0), 1e-3 * overall * peak, float(np.finfo(np.float32).tiny))
    scale: Array = size + np.maximum(typical * peak, least)
    return scale


def _worst(errors: Array, expected: Array, got: Array) -> str:
    at = np.unravel_index(np.argmax(errors), errors.shape)
    place = f" at {[int(index) for index in at]}" if at else ""
    return f"is {got[at].item():.8g}{place} where the reference has {expected[at].item():.8g}"


def _picks_ties(expected: Expected, got: Array) -> Array:
    """Which of these indices pick a value that ties with the one that the reference picked."""
    ranked, axis = expected.ranked, expected.axis
    if ranked is None or got.min() < 0 or got.max() >= ranked.shape[axis]:
        return np.zeros(got.shape, dtype=bool)
    shape = (*ranked.shape[:axis], -1, *ranked.shape[axis + 1 :])
    theirs, ours = (indices.astype(np.int64).reshape(shape) for indices in (expected.values, got))
    if (np.diff(np.sort(ours, axis), axis=axis) == 0).any():
        return np.zeros(got.shape, dtype=bool)
    allowed = FLOOR * np.take_along_axis(_scale(ranked), theirs, axis) if ranked.dtype.kind == "f" else 0
    wanted, picked = (np.take_along_axis(ranked, indices, axis) for indices in (theirs, ours))
    ties: Array = (wanted == picked) | (np.abs(wanted - picked) <= allowed)
    return ties.reshape(got.shape)


@np.errstate(invalid="ignore", over="ignore")
def gap(expected: Expected, got: Array) -> Gap:
    """For floats, the largest error relative to `Expected.scale`. For integers, the share that differ."""
    values = expected.values
    if got.shape != values.shape:
        return Gap(math.inf, f"has shape {got.shape} where the reference has {values.shape}")
    if (got.dtype.kind != "f") != expected.exact:
        return Gap(
            math.inf, f"holds {got.dtype} where the reference holds {'integers' if expected.exact else 'floats'}"
        )
    if not values.size:
        return Gap(0.0)
    if expected.exact:
        differ = np.asarray((got != values) & ~_picks_ties(expected, got))
        return Gap(float(differ.mean()), f"{_worst(differ, values, got)}; {differ.sum()} of {differ.size} differ")
    errors = expected.errors(got)
    agree = (got == values) | (np.isnan(got) & np.isnan(values))
    errors = np.where(agree, 0.0, np.where(np.isnan(errors), np.inf, errors))
    return Gap(float(errors.max()), _worst(errors, values, got))


def nearest_allowed(expected: Expected, got: Array, budget: float) -> Array:
    """`got`, with every value that is out of budget put back to the reference's."""
    if expected.exact:
        return np.where(_picks_ties(expected, got), got, expected.values) if got.size else got
    with np.errstate(invalid="ignore"):
        return np.where(expected.errors(got) <= budget, got, expected.values)
