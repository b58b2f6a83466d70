"""Compute the scale of each value of an output, which is the number that the value's error is divided by.

Dividing by the value's own magnitude would fail a correct backend wherever large terms cancel to nearly zero. Dividing
by one number for the whole output would hide errors in small values beside large ones. So, for each value:

    scale        = |value| + max(min(slice_size, peer_size), smallest normal float32)
    slice_size   = max(min(RMS of the output, RMS of each usable slice through the value),
                       0.1 * min(peak of the output, 1),
                       0.001 * RMS of the output)
    peer_size    = max(RMS of the value's peers, sensitivity)
    working_size = |value| + min(sensitivity, largest magnitude in the output)

- RMS is the root mean square, and the peak is the largest magnitude. NaN and infinity have a magnitude of zero, and
  are left out of every RMS.
- The *sensitivity* is how far the value moves per unit of relative change in what it is computed from. For 1001 - 1000
  it is about 1000. `reference/rounding.py` measures it. Without a measurement, every value gets the output's median
  nonzero magnitude.
- A *constant* is a value whose sensitivity is zero, such as a mask's -1e9. Constants are nobody's peers. `slice_size`
  leaves them out too, except for zeros. If the whole output is constant, `slice_size` uses its nonzero values.
- A *slice* is all values that have the same index on one axis, such as a channel, a row or a column. It is usable if
  at least 16 of its values count, and none is exactly zero.
- The *working size* estimates the magnitude at which the value was rounded. A constant zero has none, so it borrows the
  smaller of the nearest working sizes before and after it. That also stands in for its sensitivity in `peer_size`.
- The *peers* of a value are the values whose working size is not far larger than its own. With n values in the output,
  the limit is a factor of max(cube root of n, 4). The factor and the sizes are rounded up to powers of two.

For example, take two small values, an outlier and a mask's constant:

    >>> values = np.array([1.0, 7.0, 1000.0, -1e9])
    >>> sensitivity = np.array([1.0, 7.0, 1000.0, 0.0])
    >>> scale_of(values, sensitivity).round().tolist()
    [6.0, 14.0, 1577.0, 1000000577.0]

No slice is usable, so every `slice_size` is RMS(1, 7, 1000) = 577. The working sizes are 2, 14, 2000 and 1e9.

    value   peers         peer_size                scale
    1       1, 7          max(5, 1) = 5            1 + 5
    7       1, 7          max(5, 7) = 7            7 + 7
    1000    1, 7, 1000    max(577, 1000) = 1000    1000 + 577
    -1e9    1, 7, 1000    max(577, 0) = 577        1e9 + 577

Each term has a test in tests/verify/test_tensors.py that fails without it:

    |value|                            test_a_large_value_may_be_off_in_proportion_to_its_size
    smallest normal float32            test_values_that_underflow_in_float32_may_become_zero
    RMS of the output                  test_an_infinite_sensitivity_does_not_excuse_every_error
    RMS of each slice                  test_an_error_in_a_score_shows_beside_large_coordinates
      at least 16 values               test_a_short_slice_may_be_small_by_chance
      none exactly zero                test_a_nearly_dead_channel_raises_no_alarm
      constants left out               test_a_mask_does_not_raise_the_size_of_the_output
      zeros counted                    test_a_sparse_output_is_judged_by_its_small_rms
      the whole output is constant     test_a_zero_in_a_constant_output_may_be_off_by_a_rounding
    0.1 * min(peak, 1)                 test_the_tail_of_a_sigmoid_may_have_an_absolute_error
    0.001 * RMS of the output          test_a_slice_that_cancels_throughout_raises_no_alarm
    RMS of the peers, and the limit    test_peers_make_up_for_a_sensitivity_that_is_low_by_chance
      far larger values left out       test_an_outlier_does_not_hide_errors_in_other_values
      constants left out               test_constants_are_not_peers
    sensitivity in peer_size           test_a_value_may_be_off_in_proportion_to_the_terms_that_cancelled
      the median as its default        test_without_a_sensitivity_a_value_near_zero_is_judged_by_the_median
    sensitivity in working_size        test_peers_make_up_for_a_sensitivity_that_is_low_by_chance
      at most the largest magnitude    test_an_infinite_sensitivity_does_not_excuse_every_error
    the borrowed working size          test_a_clamped_zero_is_judged_by_its_smaller_neighbour
"""

import math
from collections.abc import Callable
from functools import reduce

import numpy as np

from harness.verify.large_arrays import BLOCK, Array, blocks, blockwise

# The smallest normal float32, 1.2e-38. Runtimes may flush anything smaller to zero.
_MIN_SCALE = float(np.finfo(np.float32).tiny)
# The RMS of n normal values has a relative standard error of about 1 / sqrt(2n), which is 18% for 16 values.
_MIN_SLICE_VALUES = 16
# Runtimes approximate sigmoid, tanh and erf to an absolute error of about two roundings at 1. The smallest error budget
# is 32 roundings, so a scale of 0.1 admits 3.2 roundings at 1.
_SIGMOID_FLOOR_SHARE = 0.1
# A whole slice can cancel to nearly zero, so no slice counts as smaller than this share of the output's RMS. The share
# is a judgement. A lower share risks false alarms in such a slice, and a higher share hides errors in small slices.
_SLICE_FLOOR_SHARE = 1e-3
# A sensitivity is the largest of three random draws: eager's own error and two perturbed runs. The chance that all
# three fall below a share t of their usual size is about t ** 3. So among n values, the lowest sensitivity is too low
# by about the cube root of n, and the peers of a value must reach that far above it.
_PEER_RATIO_EXPONENT = 1 / 3
# This ratio replaces the cube root in outputs of up to 64 values, where a single value can still be unlucky. It is a
# judgement.
_MIN_PEER_RATIO = 4
# `median_magnitude` tells a mask's fill value from ordinary values by these three limits. They are judgements, which
# the usual fill values (-1e4, -1e9 and the lowest float) meet with room to spare.
_MIN_MASK_MAGNITUDE = 100.0
_MIN_MASK_RATIO = 100.0  # the fill value over any ordinary value
_MIN_MASK_GAP = 10  # the smallest masked magnitude over the largest ordinary magnitude


def magnitudes(values: Array) -> Array:
    """Return the absolute values, with zero in place of NaN and infinity."""
    return np.where(np.isfinite(values), np.abs(values), 0.0)


def median_magnitude(values: Array) -> float:
    """Return the median absolute value. A mask's fill value, such as -1e9, is left out if it is the majority."""
    sizes = magnitudes(values).ravel()
    median = float(np.median(sizes)) if sizes.size else 0.0
    if median >= _MIN_MASK_MAGNITUDE:
        is_ordinary = sizes < median / _MIN_MASK_RATIO
        if sizes[is_ordinary].any() and _MIN_MASK_GAP * sizes[is_ordinary].max() < sizes[~is_ordinary].min():
            return float(np.median(sizes[is_ordinary]))
    return median


def sigmoid_floor(peak: float) -> float:
    """Return the smallest scale that admits a sigmoid's absolute error, in an output with this peak magnitude."""
    return _SIGMOID_FLOOR_SHARE * min(peak, 1.0)


def scale_of(values: Array, sensitivity: Array | None = None) -> Array:
    """Return each value's scale, by the formula in this module's docstring.

    The work is done block by block, since an output can be too large for many temporary copies.
    """
    # `np.asarray` keeps a result an array when the output has no axes.
    is_nonzero = np.asarray(np.isfinite(values) & (values != 0))
    if not is_nonzero.any():
        return np.full(values.shape, _MIN_SCALE)
    if sensitivity is None:
        sensitivity = np.asarray(median_magnitude(values[is_nonzero]))
    is_computed = np.asarray(np.isfinite(values) & (sensitivity > 0))  # finite, and not a constant
    largest = np.float64(_peak(values))

    slice_sizes = _slice_sizes(values, np.asarray(is_computed | (values == 0)) if is_computed.any() else is_nonzero)
    working_sizes, is_borrowed = _working_sizes(values, sensitivity, is_computed, largest)
    rms_of_peers = _peer_rms_lookup(values, working_sizes, is_computed, largest)

    def block_scale(value: Array, sensitivity: Array, working_size: Array, is_borrowed: Array, *slices: Array) -> Array:
        peer_size = np.maximum(rms_of_peers(working_size), np.where(is_borrowed, working_size, sensitivity))
        typical_size = reduce(np.minimum, slices, peer_size)
        return np.asarray(magnitudes(value) + np.maximum(typical_size, _MIN_SCALE))

    # The scales overwrite the working sizes, which saves an array of the output's size.
    return blockwise(block_scale, values, sensitivity, working_sizes, is_borrowed, *slice_sizes, out=working_sizes)


def _peak(values: Array, is_counted: Array | bool = True) -> float:
    """Return the largest magnitude among the counted values. The result is never zero, so it can be a divisor."""
    return max(
        float(magnitudes(value).max(initial=_MIN_SCALE, where=counted)) for value, counted in blocks(values, is_counted)
    )


def _slice_sizes(values: Array, is_counted: Array) -> list[Array]:
    """Return arrays that broadcast to the output's shape, and whose elementwise minimum is `slice_size`.

    The first holds the RMS of the whole output. Each of the others holds the RMS of every slice along one axis.
    """
    # The squares and each RMS are relative to the peak, so that squaring cannot overflow.
    peak = _peak(values, is_counted)
    squares = blockwise(
        lambda value, counted: np.square(np.where(counted, magnitudes(value), 0.0) / peak), values, is_counted
    )
    output_rms = math.sqrt(squares.sum() / max(is_counted.sum(), 1))
    # Exact zeros come from a clamp such as ReLU. The values that pass a clamp were rounded at the size of its input,
    # which can be far above the RMS of what is left of the slice.
    is_clamped = is_counted & (values == 0)

    relative_sizes = [np.asarray(output_rms)]
    for axis, length in enumerate(values.shape):
        if length == 1 or values.size < _MIN_SLICE_VALUES * length:
            continue  # the only slice is the whole output, or every slice is too short
        other_axes = tuple(index for index in range(values.ndim) if index != axis)
        counts = is_counted.sum(other_axes, keepdims=True)
        is_usable = (counts >= _MIN_SLICE_VALUES) & ~is_clamped.any(other_axes, keepdims=True)
        slice_rms = np.sqrt(squares.sum(other_axes, keepdims=True) / np.maximum(counts, 1))
        relative_sizes.append(np.where(is_usable, slice_rms, output_rms))

    floor = max(sigmoid_floor(peak), _SLICE_FLOOR_SHARE * output_rms * peak)
    return [np.maximum(relative_size * peak, floor) for relative_size in relative_sizes]


def _working_sizes(values: Array, sensitivity: Array, is_computed: Array, largest: float) -> tuple[Array, Array]:
    """Return each value's `working_size`, and a mask of the values that borrowed theirs from a neighbour."""

    def block_working_size(value: Array, sensitivity: Array, computed: Array) -> Array:
        return np.asarray(magnitudes(value) + np.where(computed, np.minimum(sensitivity, largest), 0.0))

    working_sizes = blockwise(block_working_size, values, sensitivity, is_computed)
    is_borrowed = np.asarray(working_sizes == 0)
    if is_borrowed.any():
        fill_from_neighbours(working_sizes, is_borrowed)
    return working_sizes, is_borrowed


def fill_from_neighbours(sizes: Array, is_missing: Array) -> None:
    """Replace each missing size, in place, by the smaller of the nearest sizes before and after it in memory."""
    sizes[is_missing] = np.inf
    for direction in (1, -1):
        flat_sizes = sizes.reshape(-1)[::direction]
        flat_is_present = ~is_missing.reshape(-1)[::direction]
        carried_size = np.inf  # the last size that was present in the earlier blocks
        for start in range(0, flat_sizes.size, BLOCK):
            block = flat_sizes[start : start + BLOCK]
            is_present = flat_is_present[start : start + BLOCK]
            present_sizes = np.concatenate([[carried_size], block[is_present]])
            # The running count of present sizes is the index of the latest present size.
            np.minimum(block, present_sizes[is_present.cumsum()], out=block)
            carried_size = present_sizes[-1]


def _peer_rms_lookup(
    values: Array, working_sizes: Array, is_computed: Array, largest: float
) -> Callable[[Array], Array]:
    """Return a function that maps working sizes to the RMS of their peers.

    The values go into a histogram with a bin for each binary exponent of the working size. The peers of a value are
    then all values in the bins up to `reach` above its own, so cumulative sums give their RMS without a sort.
    """
    lowest_exponent = math.frexp(working_sizes.min())[1]
    highest_exponent = math.frexp(working_sizes.max())[1]
    reach = math.ceil(math.log2(max(values.size**_PEER_RATIO_EXPONENT, _MIN_PEER_RATIO)))
    bin_count = highest_exponent - lowest_exponent + reach + 1

    def bin_of(working_size: Array) -> Array:
        return np.asarray(np.frexp(working_size)[1] - lowest_exponent)

    squares = np.zeros(bin_count)  # relative to `largest`, so that squaring cannot overflow
    counts = np.zeros(bin_count)
    for value, working_size, computed in blocks(values, working_sizes, is_computed):
        bins = bin_of(working_size)
        squares += np.bincount(bins, weights=np.square(magnitudes(value) / largest) * computed, minlength=bin_count)
        counts += np.bincount(bins, weights=computed, minlength=bin_count)
    rms_up_to_bin = largest * np.sqrt(squares.cumsum() / np.maximum(counts.cumsum(), 1))
    return lambda working_size: rms_up_to_bin[bin_of(working_size) + reach]
