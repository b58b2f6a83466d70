"""How far one output lies from its reference."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.verify.scale import Array as Array
from harness.verify.scale import magnitudes, ordinary_size, scale_of

MULTIPLE = 10  # of eager's own error
FLOOR = 32 * float(np.finfo(np.float32).eps)
CEILING = 1e-3  # agreement within a looser float32 budget would prove little
HINGE = 1e-5  # values this close, relative to their size, tie: rounding through a network can put either first


class Limits(NamedTuple):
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


FP32 = Limits()
# Rounding to the narrow type dominates, and is much the same in every runtime, so a smaller multiple serves.
_TEN_BITS = Limits(4, 2 * 2.0**-10, 0.1, 2.0**-10, 2.0**-14)
_SEVEN_BITS = Limits(4, 2 * 2.0**-7, 0.5, 2.0**-7)


def limits_for(precision: str, device: str) -> Limits:
    mixed = _SEVEN_BITS if device == "cpu" else _TEN_BITS
    return {"tf32": _TEN_BITS, "fp16": _TEN_BITS, "bf16": _SEVEN_BITS, "amp": mixed}.get(precision, FP32)


@dataclass(frozen=True)
class Gap:
    """The worst disagreement. It is infinite where the two cannot be compared value by value."""

    error: float
    detail: str = ""
    excused: int = 0  # values that differ, but hinge on a tie or a cut-off
    shown: bool = True  # that each of those is a value which breaking the tie another way gives


@dataclass(frozen=True)
class Expected:
    """A reference output. For indices from a top-k, sort or argmax, `ranked` is what they index along `axis`."""

    values: Array
    ranked: Array | None = None
    axis: int = 0
    slack: Array | None = None  # how far each value may be off before that counts as error
    hinged: Array | None = None  # which values change when ties and cut-offs fall another way
    options: Array | None = None  # what they then become, sorted
    sizes: Array | None = None  # the fewest and the most values that the output then has, if that changes too
    sensitivity: Array | None = None  # see `scale_of`
    unspecified: Array | None = None  # which values eager itself leaves open

    @property
    def exact(self) -> bool:
        return self.values.dtype.kind != "f"

    @cached_property
    def scale(self) -> Array:
        return scale_of(self.values, self.sensitivity)

    def holding(self, values: Array) -> "Expected":
        """Other values for the same output and input, such as eager's own, as the reference."""
        values = values.astype(np.float64) if values.dtype.kind == "f" else values
        if values.shape != self.values.shape:
            return Expected(values)
        return Expected(values, sensitivity=self.sensitivity, unspecified=self.unspecified)

    def errors(self, got: Array) -> Array:
        errors: Array = (
            np.maximum(np.abs(got - self.values) - (0 if self.slack is None else self.slack), 0) / self.scale
        )
        return errors

    def budget(self, eager_error: float, limits: Limits = FP32) -> float:
        return 0.0 if self.exact else max(limits.multiple * eager_error, limits.floor)


def as_reference(outputs: Mapping[str, Array], answer: Mapping[str, Expected]) -> dict[str, Expected]:
    """Other outputs for the same input in the place of `answer`; see `Expected.holding`."""
    return {path: answer.get(path, Expected(values)).holding(values) for path, values in outputs.items()}


def sizes_of(values: Array) -> Array:
    """What a tie is relative to: each value's size plus that of ordinary values."""
    sizes: Array = magnitudes(values) + ordinary_size(values)
    return sizes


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
    allowed = 2 * HINGE * np.take_along_axis(sizes_of(ranked), theirs, axis) if ranked.dtype.kind == "f" else 0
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


def _among(options: Array | None, got: Array, budget: float) -> bool:
    if options is None or not options.size:
        return not got.size
    after = np.searchsorted(options, got).clip(max=len(options) - 1)
    distance = np.minimum(np.abs(options[after] - got), np.abs(options[(after - 1).clip(min=0)] - got))
    return bool((np.isin(got, options) | (distance <= budget * (np.abs(got) + ordinary_size(options)))).all())


@np.errstate(invalid="ignore", over="ignore")
def distances(expected: Expected, got: Array) -> Array:
    """Each value's error. For integers it is 0 or 1."""
    values = expected.values
    agree = (got == values) | (False if expected.unspecified is None else expected.unspecified)
    if expected.exact:
        return np.asarray(~(agree | _picks_ties(expected, got)), dtype=np.float64)
    errors = expected.errors(got)
    agree = agree | (np.isnan(got) & np.isnan(values))
    return np.where(agree, 0.0, np.where(np.isnan(errors), np.inf, errors))


@np.errstate(invalid="ignore")
def gap(expected: Expected, got: Array, budget: float = FLOOR) -> Gap:
    """For floats, the largest error relative to `Expected.scale`. For integers, the share that differ."""
    values = expected.values
    budget = 0.0 if expected.exact else budget
    if (got.dtype.kind != "f") != expected.exact:
        return Gap(
            math.inf, f"holds {got.dtype} where the reference holds {'integers' if expected.exact else 'floats'}"
        )
    if got.shape != values.shape:
        if expected.sizes is None or got.ndim != values.ndim:
            return Gap(math.inf, f"has shape {got.shape} where the reference has {values.shape}")
        shown = expected.sizes[0] <= got.size <= expected.sizes[1] and _among(expected.options, got, budget)
        return Gap(0.0, "has another length", max(got.size, values.size), bool(shown))
    if not values.size:
        return Gap(0.0)
    errors = distances(expected, got)
    excused = np.asarray(expected.hinged is not None and expected.hinged & (errors > min(budget, CEILING)))
    shown = not excused.any() or _among(expected.options, got[excused].astype(np.float64), budget)
    errors = np.where(excused, 0.0, errors)
    detail = _worst(errors, values, got) + _extent(np.asarray(errors > budget))
    return Gap(float(errors.mean() if expected.exact else errors.max()), detail, int(excused.sum()), shown)


def nearest_allowed(expected: Expected, got: Array, budget: float) -> Array:
    """`got`, with every value that is out of budget put back to the reference's."""
    if got.shape != expected.values.shape:
        return expected.values if expected.sizes is None else got
    if not got.size:
        return got
    within = distances(expected, got) <= (0 if expected.exact else budget)
    return np.where(within if expected.hinged is None else within | expected.hinged, got, expected.values)
