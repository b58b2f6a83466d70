"""Decide how many trials, rounds and calls to time.

Timing goes in *stages*. A stage is a list that gives the number of rounds in each of its trials. It is fixed before it
starts, from the costs, the variance components seen so far, and the *goal*, which is the relative half-width that a
confidence interval should reach. The first stage is the *pilot*.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.results.stats.intervals import MIN_TRIALS, Noise, Speedup, half_width

# With this goal, a 5% change is detected with 90% power; see `intervals.smallest_change`.
NARROW = 0.023
WIDE = 0.05  # the looser goal, for when a narrower confidence interval is not worth the time

_PILOT_TRIALS = (MIN_TRIALS, 5)  # the fewest and the most
_PILOT_ROUNDS = (2, 30)  # the fewest and the most in each trial
_PILOT_S = 30.0  # the pilot gets more than the fewest trials only if they fit in this time
_ROUND_TO_PROCESS_SD = 2.5  # the usual standard deviation between rounds, divided by that between processes
_CLEAR_RATIO = 1.1  # a confidence interval wholly beyond this ratio, or its inverse, already settles the verdict
_ROUND_CHOICES = (3, 5, 8, 10, 15, 20, 30, 50, 100)  # the numbers of rounds per trial that a later stage may have
_GOAL_MARGIN = 0.85  # stages aim for this share of the goal, since the variance components are only estimates

_TURN_S = 0.03  # the target length of a turn; it is short, since turns that are close in time share more of their noise
_CALLS_PER_TURN = (2, 50)  # the fewest and the most
# After a pause, caches are cold and threads may share a core. So a turn begins with a warm-up of `_WARM_S`, unless a
# call takes at least `_SLOW_CALL_S`, which makes those effects negligible.
_WARM_S = 0.015
_SLOW_CALL_S = 0.5

_CONTROL_CALL_S = 0.014  # the approximate time of one call of the control workload, on two cores
_CONTROL_CALLS = (3, 25)  # the fewest and the most in a turn
_CONTROL_SHARE = 0.06  # the control workload's time, as a share of the time that the cases take in a round


@dataclass(frozen=True)
class Turn:
    """The plan of a turn: untimed calls for `warm_s` seconds, and then `calls` timed calls."""

    warm_s: float
    calls: int


@dataclass(frozen=True)
class Costs:
    """The time that it takes to start a trial's workers, and the time of one round."""

    start_s: float
    round_s: float

    def of(self, stage: Sequence[int]) -> float:
        """Return the seconds that a stage takes. `stage` gives the number of rounds in each trial."""
        return len(stage) * self.start_s + sum(stage) * self.round_s


def _clamp(value: float, limits: tuple[int, int]) -> int:
    return max(limits[0], min(int(value), limits[1]))


def turn_for(call_s: float) -> Turn:
    """Plan the turn of a case whose call takes this long."""
    if call_s >= _SLOW_CALL_S:
        return Turn(0.0, 1)
    return Turn(_WARM_S, _clamp(math.ceil(_TURN_S / max(call_s, 1e-9)), _CALLS_PER_TURN))


def _round_s(calls_s: Sequence[float]) -> float:
    """Return the expected length of a round, given the time of one call of each case."""
    total_s = 0.0
    for call_s in calls_s:
        turn = turn_for(call_s)
        warm_s = max(turn.warm_s, call_s) if turn.warm_s else 0.0
        total_s += turn.calls * call_s + warm_s
    return total_s


def control_turn(calls_s: Sequence[float]) -> Turn:
    """Plan the control workload's turn. It grows with the round, since a brief turn samples a long round poorly."""
    calls = _CONTROL_SHARE * _round_s(calls_s) / _CONTROL_CALL_S
    return Turn(_WARM_S / 2, _clamp(calls, _CONTROL_CALLS))


def costs_of(calls_s: Sequence[float], start_s: float, with_control: bool = False) -> Costs:
    """Return the costs of timing, from each case's time for one call and the time to start all their workers.

    If `with_control` is true, each round includes a turn of the control workload.
    """
    round_s = _round_s(calls_s)
    if with_control:
        turn = control_turn(calls_s)
        round_s += turn.warm_s + turn.calls * _CONTROL_CALL_S
    return Costs(start_s, round_s)


def pilot(costs: Costs, budget_s: float, quick: bool) -> list[int]:
    """Plan the first stage, which shows how noisy the timing is. `budget_s` is the time budget."""
    if quick:
        return [2] * MIN_TRIALS
    # This is Kalibera and Jones's optimal number of rounds per trial, which gives the most precision for the time.
    optimal_rounds = _ROUND_TO_PROCESS_SD * math.sqrt(costs.start_s / costs.round_s)
    left_s = budget_s - (MIN_TRIALS - 1) * costs.start_s  # the first trial's workers are running already
    rounds = _clamp(min(optimal_rounds, left_s / (MIN_TRIALS * costs.round_s)), _PILOT_ROUNDS)
    return [rounds] * _clamp(min(_PILOT_S, budget_s) / costs.of([rounds]), _PILOT_TRIALS)


def is_close(speedup: Speedup) -> bool:
    """Return whether two backends may be so alike that only a narrow confidence interval can tell them apart."""
    return (
        speedup.low is None or speedup.high is None or (speedup.low < _CLEAR_RATIO and speedup.high > 1 / _CLEAR_RATIO)
    )


def _forecast(noise: Noise, trials: Sequence[int]) -> float:
    """Predict the half-width of the confidence interval after trials with these numbers of rounds."""
    return half_width(sum(1 / noise.variance(rounds) for rounds in trials) ** -0.5, len(trials) - 1)


def needs_more(speedup: Speedup, goal: float, trials: Sequence[int]) -> bool:
    """Return whether the speed-up's confidence interval is predicted to miss its goal even after all these trials."""
    return speedup.noise is None or _forecast(speedup.noise, trials) > _GOAL_MARGIN * goal


class _Option(NamedTuple):
    """A stage that `follow_up` could choose."""

    stage: list[int]
    cost_s: float
    width: float  # the largest predicted half-width after this stage, as a multiple of its goal


def follow_up(goals: Sequence[tuple[Speedup, float]], done: Sequence[int], costs: Costs, left_s: float) -> list[int]:
    """Plan the next stage. It is empty if every goal is met, or if no trial fits in the `left_s` seconds that remain.

    `goals` pairs each speed-up with its goal, and `done` gives the rounds of the finished trials. The result is the
    cheapest stage that is predicted to meet every goal, or failing that, the most efficient stage that fits. It has
    many short trials if the variance is mostly between processes, and a few long trials if it is mostly between rounds.
    """
    noises = [(speedup.noise, goal) for speedup, goal in goals if speedup.noise and speedup.half_width > goal]
    if not noises:
        return []
    options = []
    for rounds in _ROUND_CHOICES:
        # A stage at most doubles the trials, so that the variance is estimated again before much time is spent.
        for count in range(1, min(len(done), int(left_s / costs.of([rounds]))) + 1):
            stage = [rounds] * count
            width = max(_forecast(noise, [*done, *stage]) / goal for noise, goal in noises)
            options.append(_Option(stage, costs.of(stage), width))
    if not options:
        return []
    if sufficient := [option for option in options if option.width <= _GOAL_MARGIN]:
        return min(sufficient, key=lambda option: option.cost_s).stage
    spent_s = costs.of(done)
    # The most efficient stage has the smallest product of the squared half-width and the total time spent.
    return min(options, key=lambda option: option.width**2 * (spent_s + option.cost_s)).stage
