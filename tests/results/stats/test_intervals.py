"""The statistics, on simulated machines whose truth is known."""

import itertools
from dataclasses import dataclass

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.core.rows import Row, Sample
from harness.results.stats import drift, schedule
from harness.results.stats.intervals import Noise, Speedup, percentile_ms, smallest_change, speedup
from harness.runner.timing import ranking
from harness.runner.timing.pairs import Pairs

COSTS = schedule.Costs(start_s=3, round_s=0.35)


@dataclass
class Machine:
    """`drift` is shared within a round, a burst hits one turn, and `process` differs from one process to the next."""

    seed: int
    drift: float = 0.0
    bursts: float = 0.0
    process: float = 0.0
    turn: float = 0.02
    call: float = 0.02

    def __post_init__(self):
        self.rng, self.trials, self.rounds = np.random.default_rng(self.seed), itertools.count(), itertools.count()

    def time(self, ratios, stage):
        rng, sides = self.rng, [[] for _ in ratios]
        for count in stage:
            trial, numbers = next(self.trials), [next(self.rounds) for _ in range(count)]
            shared = rng.normal(0, self.drift, (count, 1))
            for side, ratio in zip(sides, ratios, strict=True):
                turn = rng.normal(0, self.turn, (count, 1)) + (rng.random((count, 1)) < self.bursts)
                logs = shared + turn + rng.normal(0, self.call, (count, 3)) + rng.normal(0, self.process)
                times = np.ndenumerate(2e7 / ratio * np.exp(logs))
                side += [Sample("", trial, numbers[r], c, 0, int(ns)) for (r, c), ns in times]
        return sides

    def measure(self, ratio, goal=schedule.NARROW, budget_s=90):
        """Stage after stage, as a run does."""
        baseline, backend, done, stage = [], [], [], schedule.pilot(COSTS, budget_s, quick=False)
        while stage:
            first, second = self.time((1, ratio), stage)
            baseline, backend, done = baseline + first, backend + second, done + stage
            estimate = speedup(baseline, backend)
            stage = schedule.follow_up([(estimate, goal)], done, COSTS, budget_s - COSTS.of(done))
        assert COSTS.of(done) <= budget_s
        return estimate


MACHINES = {
    "quiet": {},
    "drift": {"drift": 0.3},
    "bursts": {"bursts": 0.08},
    "process": {"process": 0.015},
    "all": {"drift": 0.3, "bursts": 0.05, "process": 0.01, "turn": 0.04},
}


@pytest.mark.parametrize("kind", MACHINES)
def test_false_alarms_and_power_are_as_designed(kind):
    alike, slowed = (
        [Machine(seed, **MACHINES[kind]).measure(ratio) for seed in seeds]
        for ratio, seeds in ((1, range(200)), (1 / 1.05, range(200, 300)))
    )
    assert np.mean([result.verdict in ("faster", "slower") for result in alike]) <= 0.05
    assert np.mean([result.low <= 1 <= result.high for result in alike]) >= 0.92  # 95%, less two standard errors
    assert np.mean([result.verdict == "slower" for result in slowed]) >= 0.85  # 90%, likewise
    assert not [result for result in slowed if result.verdict in ("faster", "same")]


@settings(max_examples=8)
@given(st.floats(0, 0.5), st.floats(0, 0.4), st.floats(0, 0.2), st.floats(0.2, 5))
def test_no_machine_makes_the_interval_lie(drift, bursts, process, ratio):
    results = [speedup(*Machine(seed, drift, bursts, process).time((1, ratio), [8, 8, 8, 20])) for seed in range(100)]
    assert sum(result.low <= ratio <= result.high for result in results) >= 88


def test_the_scatter_is_traced_to_its_level():
    for level, truth in (("call", 0.095), ("turn", 0.14), ("process", 0.14)):
        machine = Machine(0, **{"call": 0.001, "turn": 0.001, level: 0.1})
        components = vars(speedup(*machine.time((1, 1), [20] * 40)).noise)
        assert components.pop({"turn": "round"}.get(level, level)) == pytest.approx(truth, rel=0.2)
        assert max(components.values()) < truth / 2


def test_time_is_spent_where_the_scatter_is():
    def stage(noise):
        return schedule.follow_up([(Speedup(1, 0.9, 1.1, noise), 0.02)], [8] * 5, COSTS, left_s=500)

    assert max(stage(Noise(0, 0.005, 0.03))) <= 5 < 15 <= min(stage(Noise(0, 0.15, 0)))
    assert schedule.follow_up([(Speedup(1, 0.99, 1.01, Noise(0, 1, 1)), 0.02)], [8] * 5, COSTS, left_s=500) == []


@settings(max_examples=20)
@given(st.integers(0, 1000), st.sampled_from(list(MACHINES.values())))
def test_resolve_reaches_its_half_width(seed, kind):
    assert Machine(seed, **kind).measure(1.3, goal=0.01, budget_s=900).half_width <= 0.01


def test_the_default_goal_detects_five_percent():
    assert smallest_change(schedule.NARROW) == pytest.approx(0.049, abs=0.001)


@given(st.integers(0, 1000))
def test_swapping_the_sides_inverts_the_interval(seed):
    first, second = Machine(seed, **MACHINES["all"]).time((1, 2), [8, 8, 8, 3])
    assert speedup(first, second).low * speedup(second, first).high == pytest.approx(1)


def test_too_few_trials_give_no_interval():
    result = speedup(*Machine(0).time((1, 2), [8, 8]))
    assert (result.low, result.high, result.verdict) == (None, None, "unclear")
    assert speedup([], []) is None


def test_backends_that_are_alike_share_first_place():
    ratios = {"eager": 1, "a": 2, "b": 2, "c": 1.5, "liar": 9}
    axes = {"model": "m", "device": "cpu", "precision": "fp32", "batch": 1, "size": None, "threads": 1, "machine": ""}
    rows = [Row(case=name, backend=name, status="unverified" if name == "liar" else "ok", **axes) for name in ratios]
    samples = dict(zip(ratios, Machine(0, drift=0.3).time(ratios.values(), [8] * 5), strict=True))
    scores = ranking.score(rows, rows[0], Pairs(samples, dict.fromkeys(samples)), verdicts=True, bad=())
    assert [row.rank for row in scores.values()] == [4, 1, 1, 3, None]
    assert scores["c"].vs_fastest_low < 0.75 < scores["c"].vs_fastest_high
    busy = ranking.score(rows, rows[0], Pairs(samples, dict.fromkeys(samples)), verdicts=True, bad={"eager"})["a"]
    assert (busy.verdict, busy.rank, busy.speedup) == ("unclear", None, None)


def test_drift_is_told_from_noise():
    for seed in range(30):
        (steady,) = Machine(seed, **MACHINES["all"] | {"drift": 0.05}).time((1,), [8] * 5)
        assert (drift.across_run(steady), drift.within_processes(steady)) == (None, None)
    (steady,) = Machine(0).time((1,), [8] * 5)
    heating = [call._replace(duration_ns=call.duration_ns * 1.3 ** (call.round / 39)) for call in steady]
    leaking = [call._replace(duration_ns=call.duration_ns * 1.3 ** (call.round % 8 / 7)) for call in steady]
    assert (drift.across_run(heating), drift.within_processes(heating)) == (pytest.approx(0.3, abs=0.04), None)
    assert (drift.across_run(leaking), drift.within_processes(leaking)) == (None, pytest.approx(0.3, abs=0.04))


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1.011, 1.02, "faster"), (0.5, 0.989, "slower"), (0.975, 1.025, "same"), (1.005, 1.2, "unclear")],
)
def test_verdicts(low, high, verdict):
    assert Speedup((low + high) / 2, low, high).verdict == verdict


@pytest.mark.parametrize(("percent", "needed"), [(50, 1), (90, 64), (99, 662)])
def test_percentiles_wait_for_enough_calls(percent, needed):
    samples = [Sample("", 0, 0, 0, 0, 2_000_000)] * needed
    assert percentile_ms(samples, percent) == 2
    assert percentile_ms(samples[1:], percent) is None


@given(
    st.lists(st.floats(1e-7, 100), min_size=1, max_size=5), st.floats(0.1, 1000), st.floats(0.1, 1000), st.booleans()
)
def test_every_pilot_spans_three_trials(calls_s, start_s, budget_s, quick):
    stage = schedule.pilot(schedule.costs_of(calls_s, start_s), budget_s, quick)
    assert len(stage) >= 3
    assert min(stage) >= 2


def test_a_pilot_of_a_slow_model_fits_its_budget():
    costs = schedule.Costs(start_s=20, round_s=4)
    assert schedule.pilot(costs, budget_s=90, quick=False) == [4, 4, 4]


def test_only_quick_calls_are_warmed_before_each_turn():
    assert schedule.turn_for(0.016).warm_s > 0
    assert schedule.turn_for(3) == schedule.Turn(0, 1)
