"""Time each candidate of `tune` for a few seconds, well enough to guide the search."""

import statistics

from harness.core.errors import Failure
from harness.runner.preparing.outcomes import Verified

_BATCHES = 7  # the number of the user's batches in a turn
_ROUNDS = 5


def _turn_ms(verified: Verified) -> float:
    """Return the mean time of a few of the user's batches, which are evenly spaced in order of size."""
    count = len(verified.verification.mix)
    batches = [(2 * number + 1) * count // (2 * _BATCHES) for number in range(_BATCHES if count else 0)]
    return statistics.fmean(verified.time_turn_ms(batches))


class BriefTimer:
    """Times a candidate in turns with the fastest right candidate so far, and scales that one's time by their ratio.

    Minutes pass between candidates, in which the machine's speed may change by more than they differ. Without
    `keeps_worker`, two workers cannot be alive together, so each candidate is timed alone.
    """

    def __init__(self, keeps_worker: bool) -> None:
        self._keeps_worker = keeps_worker
        self._leader: Verified | None = None
        self._leader_ms = 0.0

    def _measure_ms(self, verified: Verified) -> float:
        if self._leader is None:
            return statistics.median(_turn_ms(verified) for _ in range(_ROUNDS))
        return self._leader_ms * statistics.median(_turn_ms(verified) / _turn_ms(self._leader) for _ in range(_ROUNDS))

    def time_ms(self, verified: Verified, is_right: bool) -> float | None:
        """Return the candidate's time, or None if a worker fails. Its worker is stopped, unless it now leads."""
        try:
            ms = self._measure_ms(verified)
        except Failure:
            ms = None
        if ms and is_right and self._keeps_worker and (self._leader is None or ms < self._leader_ms):
            self.stop()
            self._leader, self._leader_ms = verified, ms
        else:
            verified.process.stop()
        return ms

    def stop(self) -> None:
        if self._leader:
            self._leader.process.stop()
