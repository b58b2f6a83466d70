"""How much to time. This is fixed before the first round, and never looks at a ratio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from harness.stats.intervals import MIN_GENERATIONS

_MAX_GENERATIONS = 6
_RESTARTS_S = 90.0  # for starting the workers of further generations
_ROUNDS_S = 40.0
_ROUNDS_PER_GENERATION = (3, 12)
_TURN_S = 0.05
_CALLS_PER_TURN = (3, 50)
# After a pause, caches are cold and threads may share a core. Only a call longer than this can ignore that.
_SLOW_CALL_S = 0.5
_WARM_S = 0.06


@dataclass(frozen=True)
class Turn:
    """Calls that are discarded until `warm_s` have passed, then `calls` that are timed."""

    warm_s: float
    calls: int


@dataclass(frozen=True)
class Schedule:
    generations: int
    rounds: int  # in each generation
    seconds: float  # a forecast


def _clamp(value: float, limits: tuple[int, int]) -> int:
    return max(limits[0], min(int(value), limits[1]))


def turn_for(call_s: float) -> Turn:
    if call_s >= _SLOW_CALL_S:
        return Turn(0.0, 1)
    return Turn(_WARM_S, _clamp(math.ceil(_TURN_S / max(call_s, 1e-9)), _CALLS_PER_TURN))


def schedule_for(calls_s: Sequence[float], restart_s: float, quick: bool) -> Schedule:
    """From each contestant's time for a call, and the time that it takes to start them all."""
    turns = [(turn_for(call_s), call_s) for call_s in calls_s]
    round_s = sum(turn.calls * call_s + (turn.warm_s and max(turn.warm_s, call_s)) for turn, call_s in turns)
    if quick:
        generations, rounds = MIN_GENERATIONS, 2
    else:
        generations = _clamp(1 + _RESTARTS_S / restart_s, (MIN_GENERATIONS, _MAX_GENERATIONS))
        rounds = _clamp(_ROUNDS_S / (generations * round_s), _ROUNDS_PER_GENERATION)
    return Schedule(generations, rounds, generations * rounds * round_s + (generations - 1) * restart_s)
