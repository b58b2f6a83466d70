"""What the search of `tune` tries, on a simulated model whose errors and times are known."""

import math
import random
from dataclasses import replace

import pytest
from scipy import stats

from harness.core.mix import Mix
from harness.core.tuning import Attempt, LayerHarm
from harness.tuning.search import OutOfTime, Search

ALLOWED = 0.05
MARGIN = 0.015


class Simulated:
    """Twenty layers take 1 ms each in fp32, and `int8_ms` in int8. Their errors add in their squares."""

    def __init__(self, errors, int8_ms=0.4, most_attempts=math.inf, methods=(None,)):
        self.errors = {f"layer{number}": error for number, error in enumerate([*errors, *[0.002] * 20][:20])}
        self.int8_ms, self.most_attempts, self.methods = int8_ms, most_attempts, methods
        self.attempts = []

    def can_build(self, candidate):
        return candidate.mix.int8_method in self.methods and not candidate.mix.calibration

    def reduced(self, candidate):
        return [name for name in self.errors if candidate.precision == "int8" and not candidate.mix.keeps(name)]

    def error(self, candidate):
        return math.hypot(*(self.errors[name] for name in self.reduced(candidate)))

    def is_ok(self, candidate, step):
        return self.error(candidate) + MARGIN <= ALLOWED

    def attempt(self, candidate, step="search"):
        if step == "search" and len(self.attempts) >= self.most_attempts:
            raise OutOfTime
        error, count = self.error(candidate), len(self.reduced(candidate))
        status = "ok" if self.is_ok(candidate, step) else "wrong"
        figures = {"error": error, "error_high": error + MARGIN, "error_budget": ALLOWED}
        ms = 20 - count * (1 - self.int8_ms)
        self.attempts.append(Attempt(candidate=candidate, step=step, status=status, ms=ms, **figures))
        return self.attempts[-1]

    def layers(self, precision):
        total = math.hypot(*self.errors.values()) ** 2
        return [LayerHarm(module=name, harm=e**2 / total, overflows=False, ms=1) for name, e in self.errors.items()]


def search(builder, mix=Mix(), max_ms=None):  # noqa: B008
    return Search(builder, ["runtime"], ["int8"], mix, max_ms).run()


def test_only_the_harmful_layers_are_kept_in_a_few_attempts():
    builder = Simulated([0.002, 0.3, 0.002, 0.1, 0.06])
    assert search(builder).mix.keep_float == ("layer1", "layer3", "layer4")
    assert len(builder.attempts) <= 7


def test_a_precision_that_is_right_as_it_is_keeps_nothing():
    builder = Simulated([])
    assert search(builder).mix == Mix()
    assert [attempt.step for attempt in builder.attempts] == ["search", "search", "verdict"]


@pytest.mark.parametrize("builder", [Simulated([], int8_ms=1.1), Simulated([0.2] * 20)], ids=["slow", "all harmful"])
def test_nothing_is_chosen_or_judged_unless_it_may_beat_fp32(builder):
    assert search(builder) is None
    assert {attempt.step for attempt in builder.attempts} == {"search"}


def test_the_users_own_choices_are_kept_in_every_candidate():
    builder = Simulated([0.3], methods=(None, "layers", "dynamic"))
    assert search(builder, Mix("layers", keep_float=("layer9",))).mix == Mix("layers", None, ("layer9", "layer0"))
    assert {attempt.candidate.mix.int8_method for attempt in builder.attempts[1:]} == {"layers"}


def test_no_layers_are_searched_for_a_candidate_that_is_over_the_latency_limit():
    assert search(builder := Simulated([0.3]), max_ms=7) is None
    assert len(builder.attempts) == 2


def test_what_was_found_is_still_judged_when_the_budget_ends():
    builder = Simulated([], most_attempts=2, methods=(None, "layers"))
    assert search(builder).precision == "int8"
    assert builder.attempts[-1].step == "verdict"


def test_a_marginal_candidate_has_a_safer_one_to_fall_back_on():
    class Unlucky(Simulated):
        def is_ok(self, candidate, step):
            return super().is_ok(candidate, step) and (step == "search" or candidate.mix.keeps("layer0"))

    assert search(Unlucky([0.032])).mix.keep_float == ("layer0",)


def test_a_false_ok_is_no_likelier_with_several_finalists_than_with_one():
    """Each method looks right to the search, and its true error is just too large."""
    generator, examples = random.Random(0), 400
    most_changed = int(stats.binom.ppf(0.05, examples, ALLOWED)) - 1  # for `ok` in a test at 5%
    speeds = {None: (0.01, 12), "layers": (0.02, 10), "dynamic": (0.025, 8)}

    class Misleading(Simulated):
        def attempt(self, candidate, step="search"):
            attempt = super().attempt(candidate, step)
            if candidate.precision == "fp32":
                return attempt
            error, ms = speeds[candidate.mix.int8_method]
            changed = sum(generator.random() < ALLOWED for _ in range(examples)) if step == "verdict" else 0
            return replace(attempt, error_high=error, ms=ms, status="ok" if changed <= most_changed else "unverified")

    false_oks = sum(search(Misleading([], methods=tuple(speeds))) is not None for _ in range(1000))
    assert 10 <= false_oks <= 50
