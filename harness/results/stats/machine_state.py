"""Widen the speed-up between unlike backends by the states of the machine that a run did not meet.

On a shared host, other tenants slow the machine for many seconds on end, and they slow an interpreter, arithmetic and
memory by different amounts. The speed-up between unlike backends therefore wanders, and a short run sees only a part of
that. Its trials may agree closely, and still lie far from the speed-up in the long run.

Even a calm spell of such a machine shows in the times themselves, which scatter from trial to trial. A multiple of that
scatter is taken as the standard deviation of the speed-up between states. On a steady machine it is almost nothing.
`./nox -s error-rates -- coverage` counts how often the widened interval covers the long-run speed-up.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace

from harness.core.rows import Sample
from harness.results.stats import controls, intervals
from harness.results.stats.intervals import Speedup

_STATE_S = 30.0  # the time in which a run meets one more independent state of the machine
_SCATTER_MULTIPLE = 3.0
_MOST_SD = 0.06  # the standard deviation of a log speed-up between the states of a busy shared host


@dataclass(frozen=True)
class Unsteadiness:
    """The standard deviation of a log speed-up between the machine's states, and the time for which it was sampled."""

    sd: float = 0.0
    timed_s: float = 0.0

    def half_width(self, timed_s: float = 0.0) -> float:
        """Return this component's share of a 95% interval, in log units, once timing has lasted at least `timed_s`."""
        states = 1 + max(timed_s, self.timed_s) / _STATE_S
        return intervals.half_width(self.sd / math.sqrt(states), math.inf)

    def time_to_reach(self, half_width: float) -> float:
        """Return the seconds of timing after which this component's share of the interval is this narrow."""
        return _STATE_S * ((intervals.half_width(self.sd, math.inf) / half_width) ** 2 - 1)

    def widen(self, speedup: Speedup) -> Speedup:
        """Return the speed-up with this component in its confidence interval."""
        if speedup.high is None or not self.sd:
            return speedup
        factor = math.exp(math.hypot(math.log(speedup.high / speedup.ratio), self.half_width()))
        return replace(speedup, low=speedup.ratio / factor, high=speedup.ratio * factor)


def _scatter(samples: Sequence[Sample]) -> float:
    """Return the standard deviation of a case's log time from trial to trial."""
    levels = list(map(statistics.median, intervals.by_trial(controls.series(samples))))
    return statistics.stdev(levels) if len(levels) > 1 else 0.0


def of(first: Sequence[Sample], second: Sequence[Sample]) -> Unsteadiness:
    """Return how unsteady the speed-up between two unlike cases is, from the trials that both took part in."""
    trials = {sample.process for sample in first} & {sample.process for sample in second}
    cases = [[sample for sample in samples if sample.process in trials] for samples in (first, second)]
    starts_ns = [sample.started_ns for samples in cases for sample in samples] or [0]
    # The steadier case counts, since the scatter of only one case is its own, which the trials measure already.
    sd = min(_SCATTER_MULTIPLE * min(map(_scatter, cases)), _MOST_SD)
    return Unsteadiness(sd, (max(starts_ns) - min(starts_ns)) / 1e9)
