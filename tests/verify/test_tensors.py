import doctest
import math
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.verify import judge, scale, tensors
from harness.verify.tensors import FLOOR, ReferenceOutput, tensor_diff


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape)


def accepts(values, sensitivity, *, at, error):
    """Return whether the smallest error budget accepts a result in which only the value at this index is off."""
    values = np.array(values, dtype=float)
    if sensitivity is not None:
        sensitivity = np.broadcast_to(sensitivity, values.shape).astype(float)
    got = values.copy()
    got[at] += error
    return tensor_diff(ReferenceOutput(values, sensitivity=sensitivity), got).error <= FLOOR


def two_rows(first, second, length=16):
    return [[first] * length, [second] * length]


@pytest.mark.parametrize("module", [scale, tensors])
def test_the_docstring_has_a_true_example_and_names_tests_that_exist(module):
    results = doctest.testmod(module)
    assert results.attempted > results.failed == 0
    assert set(re.findall(r"test_\w+$", module.__doc__, re.MULTILINE)) <= globals().keys()


def rms(values):
    return math.sqrt(np.square(values).mean()) if values.size else 0.0


def scale_by_the_formula(values, sensitivity, index):
    """Return one value's scale, written as in the docstring of scale.py. The values are finite and not all zero."""
    is_constant = sensitivity == 0
    is_counted = values != 0 if is_constant.all() else ~is_constant | (values == 0)
    output = values[is_counted]
    slices = [values.take(i, axis)[is_counted.take(i, axis)] for axis, i in enumerate(index) if values.ndim > 1]
    usable_slices = [members for members in slices if members.size >= 16 and members.all()]
    slice_size = max(min(map(rms, [output, *usable_slices])), 0.1 * min(abs(output).max(), 1), 0.001 * rms(output))

    working_sizes = abs(values) + np.minimum(sensitivity, abs(values).max())
    working_size = working_sizes[index]
    own_sensitivity = sensitivity[index]
    if working_size == 0:
        before, after = np.split(working_sizes.ravel(), [np.ravel_multi_index(index, values.shape)])
        working_size = own_sensitivity = min([*before[before > 0][-1:], *after[after > 0][:1]])
    reach = math.ceil(math.log2(max(values.size ** (1 / 3), 4)))
    is_peer = ~is_constant & (np.frexp(working_sizes)[1] <= math.frexp(working_size)[1] + reach)
    peer_size = max(rms(values[is_peer]), own_sensitivity)

    return abs(values[index]) + max(min(slice_size, peer_size), float(np.finfo(np.float32).tiny))


@pytest.mark.parametrize("shape", [(7,), (3, 20), (18, 17), (2, 5, 9)])
@pytest.mark.parametrize(("zero_share", "constant_share"), [(0, 0), (0.03, 0.1), (0.5, 0.5), (0.3, 1)])
@pytest.mark.parametrize("magnitude", [1e-4, 1e3])
def test_the_scale_follows_its_formula(shape, zero_share, constant_share, magnitude):
    generator = np.random.default_rng(0)
    values = magnitude * normal(*shape) * 10.0 ** generator.integers(-4, 2, shape[-1])
    sensitivity = abs(values) * 10 ** generator.uniform(-1, 3, shape) * (generator.random(shape) >= constant_share)
    values[generator.random(shape) < zero_share] = 0
    by_formula = [scale_by_the_formula(values, sensitivity, index) for index in np.ndindex(shape)]
    np.testing.assert_allclose(scale.scale_of(values, sensitivity).ravel(), by_formula, rtol=1e-12)


def test_a_large_value_may_be_off_in_proportion_to_its_size():
    values = [1e6] + [1] * 9999
    assert accepts(values, values, at=0, error=1)
    assert not accepts(values, values, at=0, error=10)


def test_values_that_underflow_in_float32_may_become_zero():
    assert accepts([1e-50, 1e-50], None, at=0, error=-1e-50)
    assert accepts([0, 0], None, at=0, error=1e-44)
    assert not accepts([0, 0], None, at=0, error=1e-30)


def test_an_infinite_sensitivity_does_not_excuse_every_error():
    assert not accepts([1000, 1000], [np.inf, 1000], at=0, error=0.1)


@pytest.mark.parametrize(("length", "accepted"), [(15, True), (16, False)])
def test_a_short_slice_may_be_small_by_chance(length, accepted):
    assert accepts(two_rows(100, 0.01, length), 100, at=(1, 0), error=1e-4) == accepted


def test_a_mask_does_not_raise_the_size_of_the_output():
    assert not accepts([1, 1, -1e9], [1e6, 1, 0], at=0, error=1e-3)


def test_a_sparse_output_is_judged_by_its_small_rms():
    assert not accepts([1, 100] + [0] * 9998, [100, 100] + [0] * 9998, at=0, error=1e-4)


def test_a_zero_in_a_constant_output_may_be_off_by_a_rounding():
    assert accepts([1, 0, 1], 0, at=1, error=1e-7)


@pytest.mark.parametrize(
    ("peak", "error", "accepted"),
    [(0.9, 2e-7, True), (50, 1e-6, False), (1e-3, 2e-7, False)],
    ids=["probabilities", "no more for a peak above 1", "less for a small peak"],
)
def test_the_tail_of_a_sigmoid_may_have_an_absolute_error(peak, error, accepted):
    assert accepts(two_rows(peak, 1e-6), 1, at=(1, 0), error=error) == accepted


def test_a_slice_that_cancels_throughout_raises_no_alarm():
    assert accepts(two_rows(1e4, 0.01), 1e4, at=(1, 0), error=1e-5)


@pytest.mark.parametrize(("count", "low_sensitivity"), [(8, 0.5), (40_000, 0.04)])
def test_peers_make_up_for_a_sensitivity_that_is_low_by_chance(count, low_sensitivity):
    ones = [1] * (count - 1)
    assert accepts([1e-3, *ones], [low_sensitivity, *ones], at=0, error=3e-6)


def test_an_outlier_does_not_hide_errors_in_other_values():
    values = [1, 1, 1e9]
    assert not accepts(values, values, at=0, error=1e-3)


def test_constants_are_not_peers():
    assert not accepts([1, 1000] + [8] * 30, [1, 1000] + [0] * 30, at=0, error=1.5e-5)


def test_a_value_may_be_off_in_proportion_to_the_terms_that_cancelled():
    assert accepts([1, 1, 1e4], [1000, 1, 1e4], at=0, error=1e-3)
    assert not accepts([1, 1, 1e4], [1000, 1, 1e4], at=1, error=1e-3)


def test_without_a_sensitivity_a_value_near_zero_is_judged_by_the_median():
    values = [1e-9, 1, 1, 1] + [-1e9] * 10
    assert accepts(values, None, at=0, error=1e-6)
    assert not accepts(values, None, at=0, error=1e-3)


@pytest.mark.parametrize(
    ("values", "median"),
    [
        ([1, 3, -1e9, -1e9, -1e9], 2),
        ([0.01, 0.03, 50, 50, 50], 50),
        ([20, 30, 1000, 1000, 1000], 1000),
        ([9, 11, 1000, 1000, 1000], 1000),
        ([0, 0, 1000, 1000, 1000], 1000),
    ],
    ids=["a mask", "too small", "too near the rest", "no gap", "nothing else"],
)
def test_the_median_magnitude_leaves_out_only_a_mask(values, median):
    assert scale.median_magnitude(np.array(values)) == median


@pytest.mark.parametrize("direction", [1, -1])
def test_a_clamped_zero_is_judged_by_its_smaller_neighbour(direction):
    values = [1e6, 0, 1][::direction]
    sensitivity = [1e6, 0, 100][::direction]
    assert accepts(values, sensitivity, at=1, error=1e-4)
    assert not accepts(values, sensitivity, at=1, error=1e-2)


def test_only_the_difference_beyond_the_allowance_counts():
    expected = ReferenceOutput(np.ones(2), allowance=np.array([0.5, 0]))
    assert tensor_diff(expected, np.array([1.5, 1])).error == 0
    assert tensor_diff(expected, np.array([2.0, 1])).error == 0.25


@pytest.mark.parametrize(("eager_error", "budget"), [(2e-6, 2e-5), (0, 32 * 2.0**-23)])
def test_the_error_budget_is_a_multiple_of_eagers_error_with_a_floor(eager_error, budget):
    assert ReferenceOutput(np.ones(1)).budget(eager_error) == pytest.approx(budget)


def test_one_bad_value_is_not_averaged_away():
    assert not accepts(np.ones(10_000), 1, at=0, error=1e-4)


def test_unspecified_values_are_not_compared():
    expected = ReferenceOutput(np.ones(2), unspecified=np.array([True, False]))
    assert tensor_diff(expected, np.array([np.nan, 1])).error == 0
    assert tensor_diff(expected, np.array([1, 2.0])).error == 0.5


@pytest.mark.parametrize(("value", "explained"), [(5.0, True), (3.0, False)])
def test_a_value_that_depends_on_a_tie_is_excused_and_counted(value, explained):
    expected = ReferenceOutput(np.ones(2), tie_dependent=np.array([True, False]), tie_values=np.array([1.0, 5.0]))
    diff = tensor_diff(expected, np.array([value, 1]))
    assert (diff.error, diff.excused, diff.explained) == (0, 1, explained)


@given(st.integers(-25, 30), st.lists(st.integers(1, 9), max_size=4), st.integers(0, 99))
def test_rounding_passes_and_one_bad_value_fails_at_any_magnitude(exponent, shape, seed):
    values = np.asarray(normal(*shape, seed=seed) * 10.0**exponent)
    got = values.astype(np.float32)
    assert tensor_diff(ReferenceOutput(values), got).error < FLOOR
    got.flat[-1] += 0.01 * np.abs(values).max()
    assert tensor_diff(ReferenceOutput(values), got).error > 1e-3


def test_an_error_in_a_score_shows_beside_large_coordinates():
    values = np.abs(normal(500, 5)) * [600, 600, 600, 600, 0.2]
    got = values.copy()
    got[17, 4] += 1e-3
    diff = tensor_diff(ReferenceOutput(values), got)
    assert diff.error > 1e-3
    assert "at [17, 4]" in diff.detail


def test_a_local_fault_is_located():
    values = normal(2, 4, 6, 6)
    got = values.copy()
    got[:, 1:3, 5] += 1
    assert tensor_diff(ReferenceOutput(values), got).detail.endswith("24 of 288 values are off, all in [:, 1:3, 5, :]")


def test_a_nearly_dead_channel_raises_no_alarm():
    before = 100 * normal(1, 8, 10, 10)
    before[0, 3] = -1
    before[0, 3, 0, 0] = 1e-3
    assert tensor_diff(ReferenceOutput(before.clip(min=0)), (before + 1e-5).clip(min=0)).error < FLOOR


@pytest.mark.parametrize(
    ("got", "error"),
    [
        ([np.nan, np.inf, 1], 0),
        ([0, np.inf, 1], math.inf),
        ([np.nan, -np.inf, 1], math.inf),
        ([np.nan, 1e38, 1], math.inf),
        ([np.nan, np.inf, np.nan], math.inf),
        ([np.nan, np.inf], math.inf),
    ],
)
def test_nan_and_infinity_must_sit_in_the_same_places(got, error):
    assert tensor_diff(ReferenceOutput(np.array([np.nan, np.inf, 1])), np.array(got, np.float32)).error == error


def test_integers_must_match_exactly():
    expected = ReferenceOutput(np.array([2**60, 1]))
    assert tensor_diff(expected, np.array([2**60 + 1, 1])).error == 0.5
    assert tensor_diff(expected, expected.values.astype(np.float32)).error == math.inf


@pytest.mark.parametrize(("picked", "right"), [([3, 0], True), ([0, 0], False), ([0, 1], False), ([0, 9], False)])
def test_indices_may_differ_only_among_ties(picked, right):
    expected = ReferenceOutput(np.array([[0, 2]]), ranked=np.array([[1.0, 0.5, 1.0, 1.0]]), axis=1)
    assert (tensor_diff(expected, np.array([picked])).error == 0) == right


def test_each_output_has_its_own_budget():
    values = normal(50)
    expected = {"rough": ReferenceOutput(values), "fine": ReferenceOutput(values)}
    budgets = judge.budgets_for([(expected, {"rough": values * (1 + 5e-5), "fine": values})])
    assert budgets["fine"] == FLOOR < budgets["rough"] < 1e-3
    finding = judge.worst(expected, budgets, {"rough": values * (1 + 1e-4), "fine": values * (1 + 2e-5)})
    assert finding.wrong
    assert finding.detail.startswith("fine is")
    assert judge.worst(expected, budgets, {"rough": values}).wrong
