"""Estimate speed-ups and their confidence intervals, from rounds in which both backends were timed.

A trial is a series of rounds. In each round, every backend has a turn of one or more calls.

1. Each round gives the log ratio of the two backends' median calls.
2. Each trial gives the Huber mean of its rounds.
3. The estimate is the mean of the trials, weighted by the inverse of their variances.
4. The confidence interval is Student's t over the trials, or over the rounds if that is wider.
5. If trials shared a worker, the interval is widened by the usual difference between processes.

Calls on the user's examples may differ in their work. Each such call's time is first rescaled by the mean time of all
the examples over the time of its own example, so that every call measures the time of the whole mix.
"""

import math
import operator
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from harness.core.rows import Sample

MIN_TRIALS = 3  # the fewest trials that give a confidence interval
# The Huber mean clips residuals at this many standard deviations. On normal data it is 90% as efficient as the mean.
_HUBER_THRESHOLD = 1.0
_HUBER_ITERATIONS = 12
_MIN_UNCLIPPED_SHARE = 0.5  # bounds the divisor in the Huber mean's variance, which is unstable with few rounds
_TRIMMED_SHARE = 0.25  # the share of an example's calls that is left out at each end of its usual time
_NORMAL_MAD = 0.6745  # the median absolute deviation of a standard normal distribution
_MIN_VARIANCE = 1e-18  # keeps inverse-variance weights finite when the timings have no noise
# The standard deviation of the log time of the same build from one process to the next. Six processes of a backend that
# took turns showed 1% at most, for eager, Inductor, ONNX Runtime and TorchScript.
_PROCESS_SD = 0.01
_MIN_EFFECT = 0.01  # `faster` and `slower` need the whole confidence interval to lie further than this from 1
_EQUIVALENCE_MARGIN = 0.03  # `same` needs the whole confidence interval to lie within this of 1
# The effect that is detected with 90% power, in half-widths of a 95% confidence interval. 1.96 and 1.28 are the 97.5%
# and 90% quantiles of the standard normal distribution.
_HALF_WIDTHS_FOR_POWER = (1.96 + 1.28) / 1.96
# The fewest calls for each percentile. With fewer, the percentile would rest on the slowest six calls or so.
_MIN_CALLS_FOR_PERCENTILE = {90: 64, 99: 662}

Turns = dict[tuple[int, int], list[float]]  # the log times of each turn's calls, by trial and round


@dataclass(frozen=True)
class Noise:
    """The variance components of a round's log ratio, each given as a standard deviation."""

    call: float  # from the differences between the calls within a turn
    round: float  # from the differences between the rounds within a trial
    process: float  # from the differences between trials, such as new processes

    def variance(self, rounds: int) -> float:
        """Return the variance of the mean of a trial that has this many rounds."""
        return self.process**2 + (self.call**2 + self.round**2) / rounds + _MIN_VARIANCE


@dataclass(frozen=True)
class Speedup:
    """The ratio of the baseline's time to a backend's, with its confidence interval from `low` to `high`.

    With fewer than `MIN_TRIALS` trials, only `ratio` is set.
    """

    ratio: float
    low: float | None = None
    high: float | None = None
    noise: Noise | None = None

    @property
    def verdict(self) -> str:
        """Return "faster", "slower", "same" or "unclear", according to where the confidence interval lies."""
        if self.low is None or self.high is None:
            return "unclear"
        if self.low > 1 + _MIN_EFFECT:
            return "faster"
        if self.high < 1 - _MIN_EFFECT:
            return "slower"
        return "same" if self.low >= 1 - _EQUIVALENCE_MARGIN and self.high <= 1 + _EQUIVALENCE_MARGIN else "unclear"

    @property
    def half_width(self) -> float:
        """Return the relative half-width of the confidence interval, or infinity if there is no interval."""
        return math.inf if self.high is None else self.high / self.ratio - 1


class Variance(NamedTuple):
    """The variance of an estimate, and its degrees of freedom."""

    variance: float
    degrees_of_freedom: float


@dataclass(frozen=True)
class Estimate:
    """An estimated log ratio.

    `variances` holds two estimates of the variance of `centre`. The first comes from the differences between trials,
    and the second from the differences between rounds. It is empty with fewer than `MIN_TRIALS` trials.
    `assumed_variance` is a further component, which these trials could not measure.
    """

    centre: float
    variances: tuple[Variance, ...] = ()
    noise: Noise | None = None
    assumed_variance: float = 0.0

    def with_shared_workers(self, *cases: Iterable[Sample]) -> "Estimate":
        """Add the variance between processes that the samples of these cases lack because trials shared workers."""
        return replace(self, assumed_variance=self.assumed_variance + sum(map(_unseen_process_variance, cases)))

    def half_width(self, tail: float = 0.025) -> float:
        """Return the confidence interval's half-width, in log units. Each end leaves a probability of `tail` beyond it.

        A few trials can agree by chance, so the result is the larger of the half-widths from the two variances.
        """
        measured = max(half_width(math.sqrt(variance), degrees, tail) for variance, degrees in self.variances)
        return math.hypot(measured, half_width(math.sqrt(self.assumed_variance), math.inf, tail))

    def as_ratio(self, tail: float = 0.025) -> Speedup:
        """Convert the log ratio and its confidence interval to a plain ratio."""
        if not self.variances:
            return Speedup(math.exp(self.centre))
        half = self.half_width(tail)
        return Speedup(math.exp(self.centre), math.exp(self.centre - half), math.exp(self.centre + half), self.noise)


def _unseen_process_variance(samples: Iterable[Sample]) -> float:
    """Return the variance that processes add to the mean of these trials, less what new workers in each would add."""
    workers = {sample.process: sample.process if sample.worker is None else sample.worker for sample in samples}
    trials_per_worker = Counter(workers.values()).values()
    return _PROCESS_SD**2 * sum(count * (count - 1) / len(workers) ** 2 for count in trials_per_worker)


def smallest_change(half_width: float) -> float:
    """Return the smallest slowdown that an interval of this relative half-width calls `slower` with 90% power."""
    return float((1 + half_width) ** _HALF_WIDTHS_FOR_POWER / (1 - _MIN_EFFECT) - 1)


def width_to_settle(ratio: float) -> float:
    """Return the half-width at which this true ratio gets a verdict other than `unclear` nine times in ten."""
    distance = abs(math.log(ratio))
    return max(distance - _MIN_EFFECT, _EQUIVALENCE_MARGIN - distance) / _HALF_WIDTHS_FOR_POWER


def growth_to_reach(present: float, trials: int, goal: float) -> float:
    """Return the factor by which timing must grow to narrow the half-width `present`, from these trials, to `goal`.

    The standard error falls with the square root of the time, and Student's t falls too as trials are added.
    """
    trials = max(trials, MIN_TRIALS)
    trial_sd = math.log1p(present) / half_width(1 / math.sqrt(trials), trials - 1)
    needed = float(trials)
    while half_width(trial_sd / math.sqrt(needed), needed - 1) > math.log1p(goal):
        needed *= 1.1
    return needed / trials


def _log_time(sample: Sample) -> float:
    return math.log(max(sample.duration_ns, 1))


def _example_levels(samples: Iterable[Sample]) -> dict[int, float]:
    """Return the usual log time of each of the user's examples that was timed.

    It is a trimmed mean. With few calls, a median would equal one of them, and so hide some of the noise.
    """
    by_example = defaultdict(list)
    for sample in samples:
        if sample.example is not None:
            by_example[sample.example].append(_log_time(sample))
    levels = {}
    for example, times in by_example.items():
        cut = int(_TRIMMED_SHARE * len(times))
        levels[example] = statistics.fmean(sorted(times)[cut : len(times) - cut])
    return levels


def _mix_ns(levels: Mapping[int, float]) -> float:
    return statistics.fmean(map(math.exp, levels.values()))


def turns(samples: Iterable[Sample]) -> Turns:
    """Return the log of each call's time, by trial and round. A call on an example stands for the whole mix."""
    samples = list(samples)
    levels = _example_levels(samples)
    mix = math.log(_mix_ns(levels)) if levels else 0.0
    calls = defaultdict(list)
    for sample in samples:
        shift = 0.0 if sample.example is None else mix - levels[sample.example]
        # `process` is the stored name for the number of the trial.
        calls[sample.process, sample.round].append(_log_time(sample) + shift)
    return dict(calls)


def on_common_examples(first: Iterable[Sample], second: Iterable[Sample]) -> tuple[list[Sample], list[Sample]]:
    """Return the calls of each series on the examples that both have. Generated inputs count as one example."""
    first, second = list(first), list(second)
    common = {sample.example for sample in first} & {sample.example for sample in second}
    return [call for call in first if call.example in common], [call for call in second if call.example in common]


def latency_ms(samples: Sequence[Sample]) -> float | None:
    """Return the median call's time, or the mean over the user's examples of each one's usual time."""
    levels = _example_levels(samples)
    return _mix_ns(levels) / 1e6 if levels else percentile_ms(samples, 50)


def calls_per_s(samples: Iterable[Sample]) -> float:
    """Return the number of calls over the time that they took, with equal weight for each of the user's examples."""
    by_example = defaultdict(list)
    for sample in samples:
        by_example[sample.example].append(max(sample.duration_ns, 1))
    return 1e9 / statistics.fmean(map(statistics.fmean, by_example.values()))


def half_width(standard_error: float, degrees_of_freedom: float, tail: float = 0.025) -> float:
    """Return the half-width of the Student's t confidence interval that leaves `tail` beyond each end."""
    return float(special.stdtrit(degrees_of_freedom, 1 - tail)) * standard_error


def _robust_sd(differences: ArrayLike) -> float:
    """Estimate the standard deviation of a series from the median absolute difference between successive values."""
    return float(np.median(np.abs(differences)) / _NORMAL_MAD / math.sqrt(2))


def _huber_means(trials: Sequence[Sequence[float]]) -> tuple[list[float], float]:
    """Return each trial's Huber mean, and the effective variance of a round.

    The effective variance, divided by a trial's number of rounds, is the variance of that trial's Huber mean. The Huber
    mean limits the effect of a burst of load. All trials share one scale, since each has too few rounds for its own.
    """
    differences = np.concatenate([np.diff(trial) for trial in trials])
    limit = _HUBER_THRESHOLD * _robust_sd(differences) if differences.any() else 0.0
    means = []
    residuals_by_trial = []
    for trial in map(np.asarray, trials):
        mean = float(np.median(trial))
        for _ in range(_HUBER_ITERATIONS):
            mean += float((trial - mean).clip(-limit, limit).mean())
        means.append(mean)
        residuals_by_trial.append((trial - mean).clip(-limit, limit))
    residuals = np.concatenate(residuals_by_trial)
    if not limit:
        return means, 0.0
    # This is the asymptotic variance of an M-estimator. Each trial has one difference fewer than it has rounds, so the
    # number of differences is the degrees of freedom.
    unclipped_share = max(np.mean(np.abs(residuals) < limit), _MIN_UNCLIPPED_SHARE)
    return means, float((residuals**2).sum() / len(differences) / unclipped_share**2)


def _median_variance(calls: Turns) -> float:
    """Return the variance that the differences between calls add to a turn's median, or 0 if turns have one call."""
    count = np.median([len(turn) for turn in calls.values()])
    differences = [difference for turn in calls.values() for difference in map(operator.sub, turn[1:], turn)]
    if not differences:
        return 0.0
    # The median of normal values has pi / 2 times the variance of their mean. The median of two values is their mean.
    return float((math.pi / 2 if count > 2 else 1) * _robust_sd(differences) ** 2 / count)


def estimate(trials: Sequence[Sequence[float]], call_variance: float = 0.0, winsorised_share: float = 0.0) -> Estimate:
    """Estimate a log ratio from `trials`, each of which lists the log ratios of its rounds.

    Speed differs from process to process, so each trial counts as one observation, however many rounds it has.
    `call_variance` is the part of a round's variance that comes from the differences between calls. The lowest and the
    highest `winsorised_share` of the trials are winsorised, with Yuen's correction of the variance.
    """
    means, within_variance = _huber_means(trials)
    if len(means) < MIN_TRIALS:
        return Estimate(float(np.mean(means)))
    cut = int(winsorised_share * len(means))
    means = np.clip(means, sorted(means)[cut], sorted(means)[-1 - cut]).tolist()
    kept = len(means) - 2 * cut
    call_component = min(call_variance, within_variance)
    # The variance component of processes is the variance between trials, minus the part that their rounds explain.
    process_component = np.var(means, ddof=1) - within_variance * np.mean([1 / len(rounds) for rounds in trials])
    noise = Noise(
        math.sqrt(call_component), math.sqrt(within_variance - call_component), math.sqrt(max(process_component, 0.0))
    )
    weights = [1 / noise.variance(len(rounds)) for rounds in trials]
    centre = float(np.average(means, weights=weights))
    centre_variance = (
        float(np.average((np.array(means) - centre) ** 2, weights=weights)) * len(means) / kept / (kept - 1)
    )
    round_count = sum(map(len, trials))
    from_trials = Variance(centre_variance, kept - 1)
    from_rounds = Variance(within_variance / round_count, max(round_count - len(means), 1))
    return Estimate(centre, (from_trials, from_rounds), noise)


def by_trial(values: Mapping[tuple[int, int], float]) -> list[list[float]]:
    """Group values that are keyed by (trial, round) into a list for each trial, in the order of the rounds."""
    trials = defaultdict(list)
    for turn in sorted(values):
        trials[turn[0]].append(values[turn])
    return list(trials.values())


def speedup(baseline: Iterable[Sample], backend: Iterable[Sample], tail: float = 0.025) -> Speedup | None:
    """Return the backend's speed-up over the baseline, or None if they were never timed in the same round.

    `tail` is the probability beyond each end of the confidence interval, so the default gives a 95% interval.
    """
    baseline, backend = on_common_examples(baseline, backend)
    baseline_turns, backend_turns = turns(baseline), turns(backend)
    log_ratios = {
        turn: statistics.median(baseline_turns[turn]) - statistics.median(backend_turns[turn])
        for turn in baseline_turns.keys() & backend_turns.keys()
    }
    if not log_ratios:
        return None
    call_variance = _median_variance(baseline_turns) + _median_variance(backend_turns)
    cases = () if baseline == backend else (baseline, backend)  # A case against itself has the same processes.
    shared = ([call for call in calls if (call.process, call.round) in log_ratios] for calls in cases)
    return estimate(by_trial(log_ratios), call_variance).with_shared_workers(*shared).as_ratio(tail)


def percentile_ms(samples: Sequence[Sample], percent: int) -> float | None:
    """Return a percentile of the calls' times, or None if there are too few calls to estimate it."""
    if len(samples) < _MIN_CALLS_FOR_PERCENTILE.get(percent, 1):
        return None
    return float(np.percentile([sample.duration_ns for sample in samples], percent)) / 1e6
