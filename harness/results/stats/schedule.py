"""How much to time. Each stage is fixed before it starts, from costs, scatter and the width that is wanted."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.results.stats.intervals import MIN_TRIALS, Noise, Speedup, half_width

_PILOT_TRIALS = (MIN_TRIALS, 5)
_PILOT_ROUNDS = (3, 30)
_PILOT_S = 25.0
_ROUND_TO_PROCESS = 2.5  # the usual scatter between rounds, over that between processes
# With this half-width a 5% change is found nine times in ten; see `intervals.smallest_change`.
NARROW = 0.023
WIDE = 0.05
_CLEAR = 1.1  # no error in an interval that lies wholly beyond this could change its verdict
_ROUNDS = (3, 5, 8, 10, 15, 20, 30, 50, 100)
_MARGIN = 0.85  # the pilot's scatter is only an estimate, so aim below the goal
_TURN_S = 0.03  # short, since the nearer in time two turns are, the more of their noise they share
_CALLS_PER_TURN = (2, 50)
# After a pause, caches are cold and threads may share a core. Only a call longer than this can ignore that.
_SLOW_CALL_S = 0.5
_WARM_S = 0.015
_YARDSTICK_CALL_S = 0.014  # roughly, on two cores
_YARDSTICK_CALLS = (3, 25)
_YARDSTICK_SHARE = 0.06  # of a round


@dataclass(frozen=True)
class Turn:
    """Calls that are discarded until `warm_s` have passed, then `calls` that are timed."""

    warm_s: float
    calls: int


@dataclass(frozen=True)
class Costs:
    """Of starting a trial's workers, and of one round."""

    start_s: float
    round_s: float

    def of(self, stage: Sequence[int]) -> float:
        """A stage is the number of rounds in each of its trials."""
        return len(stage) * self.start_s + sum(stage) * self.round_s


def _clamp(value: float, limits: tuple[int, int]) -> int:
    return max(limits[0], min(int(value), limits[1]))


def turn_for(call_s: float) -> Turn:
    if call_s >= _SLOW_CALL_S:
        return Turn(0.0, 1)
    return Turn(_WARM_S, _clamp(math.ceil(_TURN_S / max(call_s, 1e-9)), _CALLS_PER_TURN))


def _round_s(calls_s: Sequence[float]) -> float:
    total = 0.0
    for call_s in calls_s:
        turn = turn_for(call_s)
        warm_s = max(turn.warm_s, call_s) if turn.warm_s else 0.0
        total += turn.calls * call_s + warm_s
    return total


def yardstick_turn(calls_s: Sequence[float]) -> Turn:
    """Longer in a long round, of which a moment would be a poor sample."""
    calls = _YARDSTICK_SHARE * _round_s(calls_s) / _YARDSTICK_CALL_S
    return Turn(_WARM_S / 2, _clamp(calls, _YARDSTICK_CALLS))


def costs_of(calls_s: Sequence[float], start_s: float, yardstick: bool = False) -> Costs:
    """From each backend's time for a call, and the time that it takes to start them all."""
    round_s = _round_s(calls_s)
    if yardstick:
        turn = yardstick_turn(calls_s)
        round_s += turn.warm_s + turn.calls * _YARDSTICK_CALL_S
    return Costs(start_s, round_s)


def pilot(costs: Costs, budget_s: float, quick: bool) -> list[int]:
    """The first stage, which shows how noisy the timing is."""
    if quick:
        return [2] * MIN_TRIALS
    # Kalibera and Jones's number of rounds, which gives the most precision for the time.
    best = _ROUND_TO_PROCESS * math.sqrt(costs.start_s / costs.round_s)
    left_s = budget_s - (MIN_TRIALS - 1) * costs.start_s  # the first trial's workers are running already
    rounds = _clamp(min(best, left_s / (MIN_TRIALS * costs.round_s)), _PILOT_ROUNDS)
    return [rounds] * _clamp(min(_PILOT_S, budget_s) / costs.of([rounds]), _PILOT_TRIALS)


def is_close(found: Speedup) -> bool:
    """Whether two backends may be so alike that only a narrow interval can tell them apart."""
    return found.low is None or found.high is None or (found.low < _CLEAR and found.high > 1 / _CLEAR)


def _forecast(noise: Noise, trials: Sequence[int]) -> float:
    return half_width(sum(1 / noise.variance(rounds) for rounds in trials) ** -0.5, len(trials) - 1)


def needs_more(found: Speedup, goal: float, trials: Sequence[int]) -> bool:
    """Whether that interval should still miss its goal after all these trials."""
    return found.noise is None or _forecast(found.noise, trials) > _MARGIN * goal


def follow_up(found: Sequence[tuple[Speedup, float]], done: Sequence[int], costs: Costs, left_s: float) -> list[int]:
    """The cheapest stage that should narrow each interval to its goal, or else the best that fits. It may be empty.

    Where the scatter is between processes, that is many short trials; where it is between rounds, a few long ones.
    """
    noises = [(one.noise, goal) for one, goal in found if one.noise and one.half_width > goal]
    if not noises:
        return []
    options = []
    for rounds in _ROUNDS:
        # No more than doubling, so that the scatter is estimated again before much time is spent.
        for count in range(1, min(len(done), int(left_s / costs.of([rounds]))) + 1):
            stage = [rounds] * count
            width = max(_forecast(noise, [*done, *stage]) / goal for noise, goal in noises)
            options.append((width, costs.of(stage), stage))
    if enough := [option for option in options if option[0] <= _MARGIN]:
        return min(enough, key=lambda option: option[1])[2]
    spent_s = costs.of(done)
    # The most precision for the time: the variance times what it has cost by then.
    return min(options, key=lambda option: option[0] ** 2 * (spent_s + option[1]), default=(0, 0, []))[2]
