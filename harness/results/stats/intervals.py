"""Speed-ups with intervals, from rounds in which both backends were timed.

A trial is one set of worker processes. In each of its rounds, every backend has a turn of one or more calls.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from harness.core.rows import Sample

MIN_TRIALS = 3
_HUBER = 1.0  # standard deviations; 90% as efficient as the mean where there are no bursts
_STEPS = 12
_QUARTILE = 0.6745  # of a standard normal
_NEGLIGIBLE = 0.01
_SAME = 0.03
# A change is found nine times in ten if it lies 1.28 standard errors beyond the 1.96 that the interval spans.
_FOR_POWER = (1.96 + 1.28) / 1.96
# With fewer calls than these, a percentile rests on the slowest half-dozen or less.
_CALLS_FOR = {90: 64, 99: 662}

Turns = dict[tuple[int, int], list[float]]


@dataclass(frozen=True)
class Noise:
    """Where a round's log ratio gets its scatter from, as standard deviations whose squares add up."""

    call: float
    round: float
    process: float

    def variance(self, rounds: int) -> float:
        """Of the mean of one trial."""
        return self.process**2 + (self.call**2 + self.round**2) / rounds + 1e-18


@dataclass(frozen=True)
class Speedup:
    """The baseline's time over a backend's. There is no interval before `MIN_TRIALS` have run."""

    ratio: float
    low: float | None = None
    high: float | None = None
    noise: Noise | None = None

    @property
    def verdict(self) -> str:
        if self.low is None or self.high is None:
            return "unclear"
        if self.low > 1 + _NEGLIGIBLE:
            return "faster"
        if self.high < 1 - _NEGLIGIBLE:
            return "slower"
        return "same" if self.low >= 1 - _SAME and self.high <= 1 + _SAME else "unclear"

    @property
    def half_width(self) -> float:
        return math.inf if self.high is None else self.high / self.ratio - 1


class Variance(NamedTuple):
    """The variance of an estimate, and its degrees of freedom."""

    variance: float
    freedom: float


@dataclass(frozen=True)
class Estimate:
    """A log ratio, with what the trials say of its variance, and what the rounds alone say."""

    centre: float
    variances: tuple[Variance, ...] = ()
    noise: Noise | None = None

    def half_width(self, tail: float = 0.025) -> float:
        """A few trials can agree by chance, so it is never narrower than the rounds alone would make it."""
        return max(half_width(math.sqrt(one.variance), one.freedom, tail) for one in self.variances)

    def as_ratio(self, tail: float = 0.025) -> Speedup:
        if not self.variances:
            return Speedup(math.exp(self.centre))
        half = self.half_width(tail)
        return Speedup(math.exp(self.centre), math.exp(self.centre - half), math.exp(self.centre + half), self.noise)


def smallest_change(half_width: float) -> float:
    """The slowdown that intervals of this half-width call `slower` nine times in ten."""
    return float((1 + half_width) ** _FOR_POWER / (1 - _NEGLIGIBLE) - 1)


def width_to_settle(ratio: float) -> float:
    """The half-width at which this true ratio gets a verdict other than `unclear` nine times in ten."""
    distance = abs(math.log(ratio))
    return max(distance - _NEGLIGIBLE, _SAME - distance) / _FOR_POWER


def turns(samples: Iterable[Sample]) -> Turns:
    """The log of each call's time, by trial and round."""
    calls = defaultdict(list)
    for sample in samples:
        calls[sample.process, sample.round].append(math.log(max(sample.duration_ns, 1)))
    return dict(calls)


def half_width(standard_error: float, freedom: float, tail: float = 0.025) -> float:
    return float(special.stdtrit(freedom, 1 - tail)) * standard_error


def _deviation(steps: ArrayLike) -> float:
    """The standard deviation of values, robustly, from the steps between successive ones."""
    return float(np.median(np.abs(steps)) / _QUARTILE / math.sqrt(2))


def _locate(groups: Sequence[Sequence[float]]) -> tuple[list[float], float]:
    """Each group's Huber mean, and the variance of one value as far as it reaches such a mean.

    This limits the effect of a burst of load. The groups share one scale, since each has too few rounds for its own.
    """
    steps = np.concatenate([np.diff(group) for group in groups])
    reach = _HUBER * _deviation(steps) if steps.any() else 0.0
    means, pulls = [], []
    for group in map(np.asarray, groups):
        mean = float(np.median(group))
        for _ in range(_STEPS):
            mean += float((group - mean).clip(-reach, reach).mean())
        means.append(mean)
        pulls.append((group - mean).clip(-reach, reach))
    pull = np.concatenate(pulls)
    if not reach:
        return means, 0.0
    return means, float((pull**2).sum() / len(steps) / max(np.mean(np.abs(pull) < reach), 0.5) ** 2)


def _median_variance(calls: Turns) -> float:
    """What the scatter of single calls adds to the median of a turn. Unknown, so 0, for turns of one call."""
    count = np.median([len(turn) for turn in calls.values()])
    steps = [step for turn in calls.values() for step in np.diff(turn)]
    if not steps:
        return 0.0
    return float((math.pi / 2 if count > 2 else 1) * _deviation(steps) ** 2 / count)


def estimate(trials: Sequence[Sequence[float]], call_variance: float = 0.0, trim: float = 0.0) -> Estimate:
    """Speed differs from process to process, so each trial counts as one observation, however many its rounds.

    A share `trim` of the trials at each end is winsorised, with Yuen's correction of the variance.
    """
    means, within = _locate(trials)
    if len(means) < MIN_TRIALS:
        return Estimate(float(np.mean(means)))
    cut = int(trim * len(means))
    means, kept = np.clip(means, sorted(means)[cut], sorted(means)[-1 - cut]).tolist(), len(means) - 2 * cut
    call = min(call_variance, within)
    process = np.var(means, ddof=1) - within * np.mean([1 / len(rounds) for rounds in trials])
    noise = Noise(math.sqrt(call), math.sqrt(within - call), math.sqrt(max(process, 0.0)))
    weights = [1 / noise.variance(len(rounds)) for rounds in trials]
    centre = float(np.average(means, weights=weights))
    spread = float(np.average((np.array(means) - centre) ** 2, weights=weights)) * len(means) / kept / (kept - 1)
    rounds = sum(map(len, trials))
    variances = Variance(spread, kept - 1), Variance(within / rounds, max(rounds - len(means), 1))
    return Estimate(centre, variances, noise)


def by_trial(values: Mapping[tuple[int, int], float]) -> list[list[float]]:
    trials = defaultdict(list)
    for turn in sorted(values):
        trials[turn[0]].append(values[turn])
    return list(trials.values())


def speedup(baseline: Iterable[Sample], backend: Iterable[Sample], tail: float = 0.025) -> Speedup | None:
    """`tail` is the chance that the truth lies beyond one given end of the interval."""
    theirs, ours = turns(baseline), turns(backend)
    ratios = {turn: float(np.median(theirs[turn]) - np.median(ours[turn])) for turn in theirs.keys() & ours.keys()}
    if not ratios:
        return None
    return estimate(by_trial(ratios), _median_variance(theirs) + _median_variance(ours)).as_ratio(tail)


def percentile_ms(samples: Sequence[Sample], percent: int) -> float | None:
    """A percentile of the calls, if there are enough of them to tell."""
    if len(samples) < _CALLS_FOR.get(percent, 1):
        return None
    return float(np.percentile([sample.duration_ns for sample in samples], percent)) / 1e6
