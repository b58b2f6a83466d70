import itertools
import math
import random

from hypothesis import given
from hypothesis import strategies as st

from harness.core.rows import Sample
from harness.results.stats import intervals, memory_groups


@given(st.lists(st.tuples(st.floats(0, 12), st.floats(0, 6)), min_size=1, max_size=8))
def test_each_runs_once_in_a_trial_and_company_fits(needs):
    for groups in itertools.islice(memory_groups.random_groups(needs, (10, 5), random.Random(0)), 4):
        assert sorted(index for group in groups for index in group) == list(range(len(needs)))
        for group in (group for group in groups if len(group) > 1):
            assert sum(needs[index][0] for index in group) <= 10 + 1e-9
            assert sum(needs[index][1] for index in group) <= 5 + 1e-9


def test_all_that_fit_share_their_rounds():
    assert next(memory_groups.random_groups([(3,), (3,), (4,)], (10,), random.Random(0))) == [[0, 1, 2]]


def test_twins_in_shifts_are_rarely_told_apart_on_a_machine_that_wanders_and_slows():
    draw, false_alarms = random.Random(0), 0
    for _ in range(300):
        samples, pace = {0: [], 1: []}, 0.0
        for trial, groups in zip(range(5), memory_groups.random_groups([(1,), (1,)], (1,), draw), strict=False):
            for (twin,) in groups:
                pace += draw.gauss(0.03, 0.03)
                times = (int(1e6 * math.exp(pace + draw.gauss(0, 0.02))) for _ in range(10))
                samples[twin] += [Sample("", trial, 10 * trial + n, 0, 0, ns) for n, ns in enumerate(times)]
        false_alarms += intervals.speedup(samples[0], samples[1]).verdict in ("faster", "slower")
    assert false_alarms <= 0.05 * 300
