"""The search, on simulated runs."""

import numpy as np
import pytest

from harness.bisection.search import LOOKS, Runs, Search
from harness.core.rows import Row, Sample
from harness.report import bisections

ROW = {"model": "net", "device": "cpu", "precision": "fp32", "batch": 1, "size": None, "threads": 1, "machine": "m"}


class Simulated(Runs):
    """Each candidate is a status, or the time of a right one. `noise` is the scatter between processes."""

    def __init__(self, candidates, noise=0.005, seed=0):
        self.candidates, self.noise, self.draw = candidates, noise, np.random.default_rng(seed)

    def check(self, places):
        statuses = [one if isinstance(one := self.candidates[place], str) else "ok" for place in places]
        return [
            Row(case="c", backend="b", status=one, reason=None if one == "ok" else "Why.", **ROW) for one in statuses
        ]

    def calls(self, time, trials):
        logs = self.draw.normal(0, self.noise, (trials, 1)) + self.draw.normal(0, 0.02, (trials, 10))
        return [Sample("c", *turn, 0, 0, round(1e6 * time * np.exp(log))) for turn, log in np.ndenumerate(logs)]

    def race(self, first, second, look):
        pairs = zip(self.check((first, second)), (first, second), strict=True)
        return [(row, () if row.reason else self.calls(self.candidates[at], 4 * 2**look)) for row, at in pairs]


def search(candidates, step=1, **more):
    return Search([f"b==1.{minor}" for minor in range(len(candidates))][::step], Simulated(candidates, **more)).run()


@pytest.mark.parametrize("first_bad", range(1, 8))
@pytest.mark.parametrize("bad", ["wrong", "failed", 1.1])
def test_every_place_is_found_in_three_steps(first_bad, bad):
    found = search([1] * first_bad + [bad] * (8 - first_bad))
    assert (found.last_good, found.first_bad, found.skipped) == (f"b==1.{first_bad - 1}", f"b==1.{first_bad}", [])
    assert len(found.steps) <= 2 + 3
    if bad == 1.1:
        assert 1.05 < found.change.low < 1.1 < found.change.high < 1.15


def test_a_noisy_machine_buys_more_looks_and_hardly_ever_a_wrong_answer():
    found = [search([1, 1, 1, 1.1, 1.1, 1.1, 1.1, 1.1], noise=0.03, seed=seed) for seed in range(100)]
    assert sum(one.first_bad == "b==1.3" and not one.skipped for one in found) >= 95
    assert sum(any(step.looks > 1 for step in one.steps) for one in found) > 50


def test_equal_ends_are_called_different_in_under_one_search_in_twenty():
    found = [search([1, 1], noise=0.06, seed=seed) for seed in range(200)]
    assert sum(one.change is not None for one in found) < 10
    assert max(one.steps[1].looks for one in found) == LOOKS


def test_a_small_change_before_the_large_one_is_not_blamed():
    assert search([1, 1, 1.05, 1.05, 1.05, 1.5, 1.5]).first_bad == "b==1.5"


@pytest.mark.parametrize("bad", ["wrong", 1.2])
def test_versions_that_tell_nothing_make_the_answer_a_range(bad):
    found = search([1, 1, "unavailable", "failed", bad, bad])
    assert found.skipped == ["b==1.2", "b==1.3"]
    headline, *lines = bisections.answer(found)
    assert headline.startswith("The change lies between b==1.1, which is good, and b==1.4")
    assert "Skipped b==1.2, which is unavailable: Why." in lines
    assert search([1, "unavailable", 1, 1, bad]).skipped == []


@pytest.mark.parametrize(
    ("candidates", "sentence"),
    [
        ([1, 2, 1], "which is no difference"),
        ([1.3, 1], "swap them to find what made it faster"),
        (["wrong", 1], "the good end, b==1.0, is wrong: Why. If the ends are the wrong way round"),
        ([1, "unavailable"], "b==1.1 is unavailable: Why."),
    ],
)
def test_ends_that_do_not_differ_are_reported(candidates, sentence):
    found = search(candidates)
    assert (found.first_bad, len(found.steps)) == (None, 2)
    assert sentence in bisections.answer(found)[0]


def test_swapped_ends_find_the_fix():
    headline = bisections.answer(search([1, 1, "wrong", "wrong", "wrong"], step=-1))[0]
    assert headline == "b==1.3 is the first version with the fix, and b==1.2 the last that is wrong."
