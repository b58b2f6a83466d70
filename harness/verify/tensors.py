"""Compare one output tensor of a backend with its reference. This module does not import torch.

The reference is the model run in float64, and "eager's own error" is that of plain PyTorch, at the precision under
test, against this reference. A float output is correct if its error is within its error budget:

    distance     = max(|result - reference| - allowance, 0) / scale      for each value
    error        = the largest distance
    error budget = max(10 * eager's own error, 32 roundings)             in fp32; see `limits_for`

The scale of a value is its own magnitude plus a typical magnitude of the values around it, so the distance is a
relative error that stays meaningful near zero. `scale.py` has the exact formula. The allowance is an absolute error for
single values, which is zero unless they come from a sigmoid, a long sum or a Fourier transform. Runtimes compute those
less exactly than eager does, so eager's own error would not cover them. `reference/rounding.py` measures it.

- A NaN or an infinity must be the same in both tensors.
- Integers and booleans must be equal. An index from a top-k or a sort may instead pick a value that ties with the
  reference's pick.
- Values that PyTorch leaves unspecified, such as those in padded places, have a distance of zero.
- Values that depend on a near tie, or on a comparison that is nearly equal, such as `score > 0.5`, are excused: they
  are counted, and do not add to the error.

This module only measures. `judge.py` and `comparators.py` give the status, which is `unverified` in place of `ok` if
the error budget is above the precision's ceiling, or if no way of breaking the ties explains the excused values.

For example, both values here have a magnitude of 2, and so does a typical value. The error is (0.5 - 0.1) / (2 + 2):

    >>> reference = ReferenceOutput(np.array([2.0, -2.0]), allowance=np.array([0.1, 0.1]))
    >>> round(tensor_diff(reference, np.array([2.5, -2.0])).error, 6)
    0.1
    >>> round(reference.budget(eager_error=1e-6), 6)
    1e-05

Each term has a test in tests/verify/test_tensors.py that fails without it:

    the allowance                test_only_the_difference_beyond_the_allowance_counts
    the scale                    test_rounding_passes_and_one_bad_value_fails_at_any_magnitude
    the largest distance         test_one_bad_value_is_not_averaged_away
    10 * eager's own error       test_the_error_budget_is_a_multiple_of_eagers_error_with_a_floor
    32 roundings                 test_the_error_budget_is_a_multiple_of_eagers_error_with_a_floor
    NaN and infinity             test_nan_and_infinity_must_sit_in_the_same_places
    unspecified values           test_unspecified_values_are_not_compared
    ties and thresholds          test_a_value_that_depends_on_a_tie_is_excused_and_counted
    integers                     test_integers_must_match_exactly
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.verify.large_arrays import Array as Array
from harness.verify.large_arrays import blockwise
from harness.verify.scale import magnitudes, median_magnitude, scale_of

# One "rounding" is the machine epsilon of a type, which is the relative gap between neighbouring numbers at 1.
_FLOAT32_ROUNDING = 2.0**-23
_FLOAT16_ROUNDING = 2.0**-10  # TF32 has the same ten bits of mantissa
_BFLOAT16_ROUNDING = 2.0**-7
_FLOAT16_SMALLEST_NORMAL = 2.0**-14

# The multiples, floors and ceilings below are judgements. They are meant to lie above the differences between correct
# runtimes, and below the faults that tests/verify/test_planted_faults.py plants.

# The smallest float32 error budget, 3.8e-6. Eager can be exact by luck, as on a model with few operators.
FLOOR = 32 * _FLOAT32_ROUNDING
# The largest float32 error budget that can give `ok`. It is about one rounding in float16, so agreement within a
# looser error budget would not show that a backend computes in float32.
CEILING = 1e-3
# Two values tie if each is within this share of its `tie_scale` of a common value. It is about 80 roundings, which the
# layers of a network can add up to, so a correct backend may put either value first.
TIE_WIDTH = 1e-5
REFERENCE = "the reference"  # what a message calls the source of the expected values, unless it is told otherwise


class BudgetLimits(NamedTuple):
    """The numbers that set the error budget at one precision."""

    multiple: float  # the error budget as a multiple of eager's own error
    floor: float  # the smallest error budget
    ceiling: float  # the largest error budget that can give the status `ok`
    rounding: float  # the machine epsilon
    # A value's sensitivity, which `scale.py` defines and which is part of its scale, is taken to be at least this.
    # Below this magnitude, runtimes differ in which intermediate results underflow.
    min_sensitivity: float = 1e-30

    @property
    def step(self) -> float:
        """Return the relative perturbation that measures sensitivity. It is far above one rounding, and far below 1."""
        return math.sqrt(self.rounding)


# Another order of summation changes the rounding error by a small factor, so ten times eager's error leaves a margin.
FP32 = BudgetLimits(multiple=10, floor=FLOOR, ceiling=CEILING, rounding=_FLOAT32_ROUNDING)
# Rounding to the narrow type dominates the error, and is much the same in every runtime. So a smaller multiple will do.
_FP16 = BudgetLimits(
    multiple=4,
    floor=2 * _FLOAT16_ROUNDING,
    ceiling=0.1,
    rounding=_FLOAT16_ROUNDING,
    min_sensitivity=_FLOAT16_SMALLEST_NORMAL,
)
_BF16 = BudgetLimits(multiple=4, floor=2 * _BFLOAT16_ROUNDING, ceiling=0.5, rounding=_BFLOAT16_ROUNDING)


def limits_for(precision: str, device: str) -> BudgetLimits:
    """Return the limits of the error budget at this precision. Autocast uses bfloat16 on a CPU and float16 on a GPU."""
    autocast_limits = _BF16 if device == "cpu" else _FP16
    return {"tf32": _FP16, "fp16": _FP16, "bf16": _BF16, "amp": autocast_limits}.get(precision, FP32)


@dataclass(frozen=True)
class TensorDiff:
    """The result of comparing one tensor with its reference."""

    error: float  # infinite if the tensors cannot be compared value by value
    detail: str = ""  # the rest of a sentence that begins with the output's name
    excused: int = 0  # the number of values that differ, but depend on a tie or a threshold
    explained: bool = True  # whether breaking the ties another way gave every excused value


@dataclass(frozen=True)
class ReferenceOutput:
    """One output of the reference, with the ways in which a correct backend may differ from it."""

    values: Array
    ranked: Array | None = None  # if `values` are indices from a top-k, sort or argmax, the tensor that they index
    axis: int = 0  # the axis of `ranked` that the indices run along
    allowance: Array | None = None  # how far each value may be off before the difference counts as error
    tie_dependent: Array | None = None  # a mask of the values that change when ties and thresholds fall another way
    tie_values: Array | None = None  # every value that was seen in those places, sorted
    tie_sizes: Array | None = None  # the fewest and the most values in the output, if ties change its shape
    sensitivity: Array | None = None  # each value's sensitivity, as `scale.py` defines it
    unspecified: Array | None = None  # a mask of the values that PyTorch does not specify

    @property
    def exact(self) -> bool:
        """Return whether the output holds integers or booleans, which must match exactly."""
        return self.values.dtype.kind != "f"

    @cached_property
    def scale(self) -> Array:
        return scale_of(self.values, self.sensitivity)

    def with_values(self, values: Array) -> "ReferenceOutput":
        """Return a reference for the same output and input that holds `values`, such as eager's result."""
        values = values.astype(np.float64) if values.dtype.kind == "f" else values
        if values.shape != self.values.shape:
            return ReferenceOutput(values)
        return ReferenceOutput(values, sensitivity=self.sensitivity, unspecified=self.unspecified)

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    def budget(self, eager_error: float, limits: BudgetLimits = FP32) -> float:
        """Return this output's error budget, given eager's own error on it."""
        return 0.0 if self.exact else max(limits.multiple * eager_error, limits.floor)


def as_reference(outputs: Mapping[str, Array], answer: Mapping[str, ReferenceOutput]) -> dict[str, ReferenceOutput]:
    """Return `outputs` as a reference to compare with. `answer`, the usual reference, lends its sensitivities."""
    return {path: answer.get(path, ReferenceOutput(values)).with_values(values) for path, values in outputs.items()}


def tie_scale(values: Array) -> Array:
    """Return the size that `TIE_WIDTH` is relative to, which is each value's magnitude plus the median magnitude."""
    sizes: Array = magnitudes(values) + median_magnitude(values)
    return sizes


@np.errstate(invalid="ignore")
def tensor_diff(expected: ReferenceOutput, got: Array, budget: float = FLOOR, source: str = REFERENCE) -> TensorDiff:
    """Compare a backend's tensor with the reference.

    The error of floats is the largest of their `distances`, and the error of integers is the share that differ.
    `budget` is the error budget. It decides which values are described as off and which are excused as ties.
    """
    if expected.exact:
        budget = 0.0
    if (got.dtype.kind != "f") != expected.exact:
        expected_type = "integers" if expected.exact else "floats"
        return TensorDiff(math.inf, f"holds {got.dtype} where {source} holds {expected_type}")
    if got.shape != expected.values.shape:
        return _shape_diff(expected, got, budget, source)
    if not got.size:
        return TensorDiff(0.0)

    errors = distances(expected, got)
    is_excused = np.asarray(False)
    if expected.tie_dependent is not None:
        # A loose error budget would pass such a value anyway. The ceiling makes it still count as excused.
        is_excused = np.asarray(expected.tie_dependent & (errors > min(budget, CEILING)))
    explained = not is_excused.any() or _are_tie_values(expected, got[is_excused].astype(np.float64), budget)
    np.copyto(errors, 0.0, where=is_excused)

    error = errors.mean(dtype=float) if expected.exact else errors.max()
    detail = _describe_worst(errors, expected.values, got, source) + _describe_extent(np.asarray(errors > budget))
    return TensorDiff(float(error), detail, int(is_excused.sum()), explained)


@np.errstate(invalid="ignore", over="ignore")
def distances(expected: ReferenceOutput, got: Array) -> Array:
    """Return each value's distance from the reference, as the module's docstring defines it. Integers give 0 or 1."""
    unspecified = False if expected.unspecified is None else expected.unspecified
    if expected.exact:
        agrees = (got == expected.values) | unspecified | _picks_tied_value(expected, got)
        return np.asarray(~agrees, dtype=np.float32)
    allowance = 0.0 if expected.allowance is None else expected.allowance
    return blockwise(_float_distances, got, expected.values, expected.scale, allowance, unspecified, dtype=np.float32)


def with_wrong_values_corrected(expected: ReferenceOutput, got: Array, budget: float) -> Array:
    """Return `got` with the reference's value in place of each value that is wrong. Excused values are kept."""
    if got.shape != expected.values.shape:
        return expected.values if expected.tie_sizes is None else got
    if not got.size:
        return got
    is_allowed = distances(expected, got) <= (0 if expected.exact else budget)
    if expected.tie_dependent is not None:
        is_allowed = is_allowed | expected.tie_dependent
    return np.where(is_allowed, got, expected.values)


def _float_distances(got: Array, expected: Array, scale: Array, allowance: Array, unspecified: Array) -> Array:
    distance = np.maximum(np.abs(got - expected) - allowance, 0) / scale
    agrees = (got == expected) | unspecified | (np.isnan(got) & np.isnan(expected))
    return np.where(agrees, 0.0, np.where(np.isnan(distance), np.inf, distance))


def _shape_diff(expected: ReferenceOutput, got: Array, budget: float, source: str) -> TensorDiff:
    """Compare tensors of different shapes. The difference is excused if ties change the shape of the reference too."""
    if expected.tie_sizes is None or got.ndim != expected.values.ndim:
        return TensorDiff(math.inf, f"has shape {got.shape} where {source} has {expected.values.shape}")
    fewest, most = expected.tie_sizes
    explained = fewest <= got.size <= most and _are_tie_values(expected, got, budget)
    return TensorDiff(0.0, "has another length", max(got.size, expected.values.size), bool(explained))


def _are_tie_values(expected: ReferenceOutput, got: Array, budget: float) -> bool:
    """Return whether every value of `got` is within the error budget of some value in `expected.tie_values`."""
    tie_values = expected.tie_values
    if tie_values is None or not tie_values.size:
        return not got.size
    above = np.searchsorted(tie_values, got).clip(max=len(tie_values) - 1)
    below = (above - 1).clip(min=0)
    gap = np.minimum(np.abs(tie_values[above] - got), np.abs(tie_values[below] - got))
    is_near = gap <= budget * (np.abs(got) + median_magnitude(tie_values))
    return bool((np.isin(got, tie_values) | is_near).all())  # `isin` matches infinities, whose gap is NaN


def _picks_tied_value(expected: ReferenceOutput, got: Array) -> Array:
    """Return a mask of the indices in `got` that pick a value which ties with the value that the reference picked.

    The mask is all false if any index is out of range, or is repeated along the ranked axis.
    """
    ranked = expected.ranked
    axis = expected.axis
    if ranked is None or got.min() < 0 or got.max() >= ranked.shape[axis]:
        return np.zeros(got.shape, dtype=bool)
    shape = (*ranked.shape[:axis], -1, *ranked.shape[axis + 1 :])  # restores the axis that an argmax drops
    expected_indices = expected.values.astype(np.int64).reshape(shape)
    got_indices = got.astype(np.int64).reshape(shape)
    if (np.diff(np.sort(got_indices, axis), axis=axis) == 0).any():
        return np.zeros(got.shape, dtype=bool)
    # Each of the two values may move by the width of a tie, so they may lie twice that width apart.
    is_float = ranked.dtype.kind == "f"
    max_gap = 2 * TIE_WIDTH * np.take_along_axis(tie_scale(ranked), expected_indices, axis) if is_float else 0
    expected_picks = np.take_along_axis(ranked, expected_indices, axis)
    got_picks = np.take_along_axis(ranked, got_indices, axis)
    is_tied: Array = (expected_picks == got_picks) | (np.abs(expected_picks - got_picks) <= max_gap)
    return is_tied.reshape(got.shape)


def _describe_worst(errors: Array, expected: Array, got: Array, source: str) -> str:
    worst = np.unravel_index(np.argmax(errors), errors.shape)
    location = f" at {[int(index) for index in worst]}" if worst else ""
    return f"is {got[worst].item():.8g}{location} where {source} has {expected[worst].item():.8g}"


def _describe_extent(is_off: Array) -> str:
    """Return a clause that counts the values that are off, and gives the smallest index expression that holds them."""
    count = int(is_off.sum())
    if is_off.size == 1 or not count:
        return ""
    spans = []
    for axis, length in enumerate(is_off.shape):
        other_axes = tuple(index for index in range(is_off.ndim) if index != axis)
        first, last = np.flatnonzero(is_off.any(other_axes))[[0, -1]]
        spans.append(":" if last - first + 1 == length else f"{first}" if first == last else f"{first}:{last + 1}")
    region = f", all in [{', '.join(spans)}]" if count > 1 and set(spans) != {":"} else ""
    return f"; {count} of {is_off.size} values {'is' if count == 1 else 'are'} off{region}"
