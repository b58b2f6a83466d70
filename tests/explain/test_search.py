import functools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.causes import failure_match
from harness.core.backend import ProfileStep
from harness.core.errors import Failure
from harness.explain import search, slowness


@given(st.integers(1, 2000), st.data())
def test_a_fault_of_a_few_operators_is_found_in_logarithmically_many_tries(count, data):
    needed = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=3))
    fails = functools.cache(lambda parts: needed <= set(parts))
    assert search.smallest(count, fails) == tuple(sorted(needed))
    assert fails.cache_info().currsize <= (2 * len(needed) + 1) * math.ceil(math.log2(count)) + 1


def test_the_earlier_of_two_faults_is_named_and_none_is_made_up():
    assert search.smallest(100, lambda parts: 17 in parts or 80 in parts) == (17,)
    assert search.one_of(100, lambda parts: 63 in parts) == 63
    for count in (0, 1, 100):
        assert search.smallest(count, lambda _: False) is search.one_of(count, lambda _: False) is None


@pytest.mark.parametrize(
    ("first", "second", "alike"),
    [
        ("ValueError: node_conv_12 has shape (1, 8, 4)", "ValueError: node_conv has shape (2, 3)", True),
        ("ValueError: cannot lower gate", "ValueError: cannot lower parts.0", True),
        ("ValueError: cannot lower Softplus", "ValueError: cannot lower Mish", False),
        ("ValueError: cannot lower aten.conv2d", "ValueError: cannot lower aten.avg_pool2d", False),
        ("ValueError: cannot lower it", "KeyError: cannot lower it", False),
        ("No conversion rule found for operations: A", "No conversion rule found for operations: B", False),
    ],
)
def test_only_the_same_failure_counts(first, second, alike):
    assert failure_match.same(Failure("compile", "error", first), Failure("run", "error", second)) == alike


def test_a_kernel_gets_the_module_of_eagers_operator_with_its_sizes():
    eager = [
        ProfileStep("aten::conv2d", 2, sizes=(64, weights), module=name) for name, weights in (("main", 9), ("skip", 4))
    ]
    kernels = [
        ProfileStep("fused_conv2d", 3, sizes=(4, 64)),
        ProfileStep("fused_conv2d", 1, sizes=(64, 9)),
        ProfileStep("fused_add", 0.5),
    ]
    rows = [(row.module, row.ms, row.baseline_ms) for row in slowness.table(kernels, eager)]
    assert rows == [("skip", 3, 2), ("main", 1, 2), (None, 0.5, None)]
