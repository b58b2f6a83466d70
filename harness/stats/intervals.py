"""Speed-ups with intervals, from rounds in which both contestants took a turn."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from harness.core.rows import Sample

MIN_GENERATIONS = 3
_TRIM = 0.2
_NEGLIGIBLE = 0.01
_SAME = 0.03
# With fewer calls than these, a percentile rests on the slowest half-dozen or less.
_CALLS_FOR = {90: 64, 99: 662}


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over a contestant's. There is no interval before `MIN_GENERATIONS` have run."""

    ratio: float
    low: float | None = None
    high: float | None = None

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "unclear"
        if self.low > 1 + _NEGLIGIBLE:
            return "faster"
        if self.high < 1 - _NEGLIGIBLE:
            return "slower"
        return "same" if self.low >= 1 - _SAME and self.high <= 1 + _SAME else "unclear"


def _turns(samples: Iterable[Sample]) -> dict[tuple[int, int], float]:
    calls = defaultdict(list)
    for sample in samples:
        calls[sample.process, sample.round].append(max(sample.duration_ns, 1))
    return {turn: math.log(np.median(durations)) for turn, durations in calls.items()}


def _half_width(standard_error: float, freedom: int) -> float:
    return float(stats.t.ppf(0.975, freedom)) * standard_error


def speedup(baseline: Iterable[Sample], contestant: Iterable[Sample]) -> Speedup | None:
    """Rounds in one generation share its processes' luck, so each generation counts as one observation.

    A few generations can agree by chance, so the interval is never narrower than the rounds alone would make it.
    """
    theirs, ours = _turns(baseline), _turns(contestant)
    generations = defaultdict(list)
    for turn in theirs.keys() & ours.keys():
        generations[turn[0]].append(theirs[turn] - ours[turn])
    if not generations:
        return None
    means = [stats.trim_mean(ratios, _TRIM) for ratios in generations.values()]
    centre = float(np.mean(means))
    if len(means) < MIN_GENERATIONS:
        return Speedup(math.exp(centre))
    rounds = np.concatenate(list(generations.values()))
    kept = len(rounds) - 2 * int(_TRIM * len(rounds))
    half = max(
        _half_width(float(stats.sem(means)), len(means) - 1),
        _half_width(float(stats.mstats.trimmed_stde(rounds, (_TRIM, _TRIM))), kept - 1),
    )
    return Speedup(math.exp(centre), math.exp(centre - half), math.exp(centre + half))


def percentile_ms(samples: Sequence[Sample], percent: int) -> float | None:
    """A percentile of the calls, if there are enough of them to tell."""
    if len(samples) < _CALLS_FOR.get(percent, 1):
        return None
    return float(np.percentile([sample.duration_ns for sample in samples], percent)) / 1e6
