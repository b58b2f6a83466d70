"""Choose the layers that a candidate keeps in fp32, so that it is right and loses as little speed as possible.

The layers are ranked by their harm over their time. The search then looks for the shortest start of that ranking which
makes the candidate right, and builds each length that it tries.
"""

import bisect
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.core.tuning import Attempt, Candidate, LayerHarm, reduced_layers

_AIM = 0.6  # A step aims for this share of the error budget, which leaves room for the error's interval.
_LEAST_STEP = 0.6  # A step leaves at most this share of the harm that was left before it.
_UNKNOWN_STEP = 0.25  # the share of the harm that a step leaves if the error is not finite
_CONVERSION_COST = 0.1  # Converting a kept layer's values is taken to cost this share of the mean layer's time.
_FINE_ENOUGH = 0.96  # The search ends when the fewest layers that could be enough would take this share of the time.


class Ranking:
    """The layers in the order in which they are kept, for a candidate whose `plain` attempt keeps none of them.

    `fp32_ms` is the time of the same backend in fp32. The difference from the plain attempt's time is what all the
    layers together save, and each layer is taken to have the share of it that it has of eager's time.
    """

    def __init__(self, layers: Sequence[LayerHarm], plain: Attempt, fp32_ms: float) -> None:
        self.plain = plain
        self._plain_ms = plain.ms or 0.0
        self._saved_ms = fp32_ms - self._plain_ms
        layers = reduced_layers(layers, plain.candidate.precision, plain.candidate.mix)
        conversion_ms = _CONVERSION_COST * statistics.fmean([layer.ms for layer in layers] or [1])
        self._layers = sorted(layers, key=lambda layer: (not layer.overflows, -layer.harm / (layer.ms + conversion_ms)))
        self._overflowing = sum(layer.overflows for layer in layers)
        total_ms = sum(layer.ms for layer in layers) or 1
        # Each of these lists has an entry for every number of kept layers, from none to all.
        self._time_share = [0.0, *itertools.accumulate(layer.ms / total_ms for layer in self._layers)]
        self._harm_left = [0.0, *itertools.accumulate(layer.harm for layer in reversed(self._layers))][::-1]

    def candidate(self, count: int) -> Candidate:
        """Return the candidate that keeps the first `count` layers."""
        plain = self.plain.candidate
        kept = (*plain.mix.keep_float, *(layer.module for layer in self._layers[:count]))
        return replace(plain, mix=replace(plain.mix, keep_float=kept))

    def expected_ms(self, count: int) -> float:
        return self._plain_ms + self._time_share[count] * self._saved_ms

    def next_count(self, count: int = 0, attempt: Attempt | None = None) -> int:
        """Return how many layers to keep next, if keeping `count` gave this attempt. The default is the plain attempt.

        Independent errors add in their squares, so the error is taken to fall with the root of the harm that is left.
        """
        if count < self._overflowing:
            return self._overflowing
        error = (attempt or self.plain).relative_error
        step = _UNKNOWN_STEP if error is None else min((_AIM / max(error, _AIM)) ** 2, _LEAST_STEP)
        larger = range(count + 1, len(self._harm_left))
        return next((more for more in larger if self._harm_left[more] <= step * self._harm_left[count]), count)

    def _midway(self, low: int, high: int) -> int:
        """Return the count strictly between these two whose time is about midway between theirs."""
        middle = (self._time_share[low] + self._time_share[high]) / 2
        return min(bisect.bisect(self._time_share, middle, low + 1, high), high - 1)

    def search(self, attempt: Callable[[Candidate], Attempt], limit_ms: float) -> Attempt | None:
        """Return the attempt that is right with the fewest kept layers, or None if none is both right and fast enough.

        Counts that are expected to take longer than `limit_ms` are not tried.
        """
        low, at_low = 0, self.plain  # the largest count that is known to be too small
        counts = range(len(self._layers))
        high = next((count for count in counts if self.expected_ms(count) >= limit_ms), len(self._layers))
        best = None
        while high - low > 1:
            if best and self.expected_ms(low + 1) > _FINE_ENOUGH * self.expected_ms(high):
                break
            count = self.next_count(low, at_low)
            if count >= high:
                count = self._midway(low, high) if best else high - 1
            result = attempt(self.candidate(count))
            if result.is_ok:
                high, best = count, result
            elif result.ms is None or result.ms >= limit_ms:
                break
            else:
                low, at_low = count, result
            if high <= self._overflowing:
                break
        return best

    def safer_than(self, attempt: Attempt) -> Candidate | None:
        """Return the candidate that keeps the next few layers too, or None if that would be all of them."""
        count = len(attempt.candidate.mix.keep_float) - len(self.plain.candidate.mix.keep_float)
        more = self.next_count(count, attempt)
        return self.candidate(more) if count < more < len(self._layers) else None
