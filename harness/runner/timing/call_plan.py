"""Decide which input each timed call gets, and which calls have their outputs compared."""

import math
import random
from collections.abc import Sequence
from dataclasses import replace

from harness.core.protocol import TakeTurn, Verification
from harness.results.stats import schedule

_COMPARED_SHARE = 1 / 8  # the largest share of a trial's calls that is compared, since each causes a short pause
_MIN_COMPARED = 2  # That many are compared in any case.
# A few batches say little about a mix, so turns are lengthened until a trial has this many, or until they take this
# long.
_ENOUGH_BATCHES = 27
_LONGEST_TURN_S = 0.5


def _spread(available: int, most: int) -> list[int]:
    """Return all the positions that are available, or else the middles of up to `most` equal parts of them.

    The number of parts is a power of three. Every shorter list is then part of every longer one, so that two runs with
    different time budgets have examples in common.
    """
    if available <= most:
        return list(range(available))
    parts = 1
    while 3 * parts <= most:
        parts *= 3
    return [(2 * part + 1) * available // (2 * parts) for part in range(parts)]


class CallPlan:
    """Plans the calls of one model's cases, whose first trials have `rounds` rounds.

    If the user gave examples, every case is timed on the same batches of them, which `batches` lists. They are spread
    over all sizes, and are so few that the slowest case gets to each of them in every trial.
    """

    def __init__(self, verifications: Sequence[Verification], rounds: int, shuffler: random.Random) -> None:
        self._shuffler = shuffler
        mix = verifications[0].mix
        if any(verification.remembers or verification.mix != mix for verification in verifications):
            mix = []
        slowest_s = max(verification.call_s for verification in verifications)
        affordable = min(math.ceil(_ENOUGH_BATCHES / rounds), int(_LONGEST_TURN_S / slowest_s))
        self.batches = _spread(len(mix), rounds * max(schedule.turn_for(slowest_s).calls, affordable))
        random.Random(0).shuffle(self.batches)  # In order of size, the times would seem to drift.
        self._stride = math.ceil(len(self.batches) / rounds)  # how many batches further each round starts
        self.examples = sum(mix[batch] for batch in self.batches) or None

    def turns(self, verification: Verification, rounds: range) -> dict[int, TakeTurn]:
        """Return a case's request for each of these rounds. The CPU is left to be filled in."""
        turn = schedule.turn_for(verification.call_s)
        turn = replace(turn, calls=max(turn.calls, self._stride))
        calls = [(number, position) for number in rounds for position in range(turn.calls)]
        count = min(max(int(_COMPARED_SHARE * len(calls)), _MIN_COMPARED), verification.comparable_calls, len(calls))
        compared = self._shuffler.sample(calls, count)
        return {
            number: TakeTurn(
                warm_s=turn.warm_s,
                calls=turn.calls,
                cpu=None,
                batches=self._batches_from(number * self._stride, turn.calls),
                compared=[position for in_round, position in compared if in_round == number],
            )
            for number in rounds
        }

    def _batches_from(self, start: int, count: int) -> list[int]:
        return [self.batches[(start + step) % len(self.batches)] for step in range(count if self.batches else 0)]
