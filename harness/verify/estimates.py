"""Estimate an error from a sample of examples, with a confidence interval.

The example is the independent unit, however many boxes, tokens or pixels it has. Each end of an interval is a
one-sided 95% bound, since `ok` rests on the upper end alone and `wrong` on the lower end alone.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from harness.core.verdict import Accuracy
from harness.results.stats import paired

ALPHA = 0.05  # the chance that the true error lies beyond a given end of the interval
# An error without an upper limit has no worst case, so an unseen example is taken to be off by this many allowances.
_UNSEEN_MULTIPLE = 5
# A sample that would just decide the status does so about half of the time. This multiple of it usually does.
_SAFETY_FACTOR = 2
_MIN_GAP = 0.2  # In planning a sample, the error is taken to differ from the allowance by at least this share of it.
_MAX_GROWTH = 1e6
_GROWTH_STEP = 1.05

Bounds = tuple[float, float]


@dataclass(frozen=True)
class Estimate:
    """An error as it was measured. `bounds(growth)` is its interval on `growth` times as many such examples."""

    value: float
    bounds: Callable[[float], Bounds]

    def mapped(self, change: Callable[[float], float]) -> "Estimate":
        """Return the estimate of an increasing function of this error."""

        def bounds(growth: float) -> Bounds:
            low, high = self.bounds(growth)
            return change(low), change(high)

        return Estimate(change(self.value), bounds)

    def weighted(self, weight: float) -> "Estimate":
        """Return the estimate with each example counted as this fraction of an independent one."""
        return Estimate(self.value, lambda growth: self.bounds(weight * growth))

    def growth_to_decide(self, allowance: float) -> float | None:
        """Return about how many times as many examples would put the interval on one side of the allowance.

        Return None if no sample would, as when nothing at all is allowed.
        """
        gap = _MIN_GAP * allowance
        growth = 1.0
        while growth < _MAX_GROWTH:
            low, high = self.bounds(growth)
            if self.value <= allowance:
                decided = high <= max(allowance, self.value + gap)
            else:
                decided = low > min(allowance, self.value - gap)
            if decided:
                return _SAFETY_FACTOR * growth
            growth *= _GROWTH_STEP
        return None


def exact(value: float) -> Estimate:
    return Estimate(value, lambda _: (value, value))


def combined(combine: Callable[[list[float]], float], estimates: Sequence[Estimate]) -> Estimate:
    """Return the estimate of a function that increases with each of these errors, such as their maximum."""

    def bounds(growth: float) -> Bounds:
        lows, highs = zip(*(estimate.bounds(growth) for estimate in estimates), strict=True)
        return float(combine(list(lows))), float(combine(list(highs)))

    return Estimate(float(combine([estimate.value for estimate in estimates])), bounds)


def share(faulty: ArrayLike, total: ArrayLike = 1, alpha: float = ALPHA, presence: float = 1.0) -> Estimate:
    """Estimate the share of units that are faulty, from each example's number of `faulty` units among its `total`.

    For the upper end, one more example is imagined in which every unit is faulty, and for the lower end one in which
    none is. The end is a quantile of the beta distribution with the mean and variance of the Bayesian bootstrap. With
    one unit in each example, that is exactly Clopper and Pearson's interval.

    If these examples are the fraction `presence` of a larger sample, and this share is one term of a mean over that
    sample, the faulty example counts for that fraction.
    """
    from scipy.special import betaincinv  # SciPy is slow to import, and only a reduced precision needs it here.

    faults, sizes = np.broadcast_arrays(np.asarray(faulty, np.float64), np.asarray(total, np.float64))
    count = np.count_nonzero(sizes)
    if not count:
        return Estimate(0.0, lambda _: (0.0, 1.0))
    value = float(faults.sum() / sizes.sum())
    # This is the size of the example that a random unit lies in, so that one large example cannot pass for many.
    typical_size = np.square(sizes).sum() / sizes.sum()

    def end(growth: float, imagined_share: float, imagined_size: float, quantile: float) -> float:
        units = growth * sizes.sum() + imagined_size
        mean = (growth * faults.sum() + imagined_share * imagined_size) / units
        squares = growth * np.square(faults - mean * sizes).sum() + (imagined_size * (imagined_share - mean)) ** 2
        if not 0 < mean < 1 or not squares:
            return float(mean)
        variance = squares / units**2 * (growth * count + 1) / (growth * count + 2)
        concentration = max(mean * (1 - mean) / variance - 1, 1)
        return float(betaincinv(mean * concentration, (1 - mean) * concentration, quantile))

    def bounds(growth: float) -> Bounds:
        low = end(growth, 0, typical_size, alpha)
        high = end(growth, 1, presence * typical_size, 1 - alpha)
        return min(low, value), max(high, value)

    return Estimate(value, bounds)


def mean_error(errors: ArrayLike, allowance: float) -> Estimate:
    """Estimate the mean of an error that has no upper limit, from each example's error. NaN counts as infinite."""
    values = np.maximum(np.asarray(errors, np.float64), 0)
    if not np.isfinite(values).all():
        return exact(math.inf)
    worst = max(float(values.max()), _UNSEEN_MULTIPLE * allowance)
    return share(values / worst).mapped(lambda fraction: fraction * worst) if worst else exact(0.0)


def over_variance(estimate: Estimate, count: int) -> Estimate:
    """Widen the estimate of a ratio whose denominator is the variance of `count` values.

    The two uncertainties are added in quadrature, on a logarithmic scale.
    """
    from scipy.special import chdtri

    def end(own_end: float, freedom: float, tail: float) -> float:
        if not 0 < own_end < math.inf or not estimate.value:
            return own_end
        factor = math.exp(math.hypot(math.log(own_end / estimate.value), math.log(chdtri(freedom, tail) / freedom)))
        return estimate.value * factor if tail < 0.5 else estimate.value / factor

    def bounds(growth: float) -> Bounds:
        low, high = estimate.bounds(growth)
        freedom = max(growth * count - 1, 1)
        return end(low, freedom, 1 - ALPHA), end(high, freedom, ALPHA)

    return Estimate(estimate.value, bounds)


def fall(before: Accuracy, after: Accuracy) -> Estimate:
    """Estimate how far an accuracy has fallen on the same examples. A rise counts as no fall.

    The interval is the one that the table of accuracy shows, or wider: it always allows for the share of examples that
    could lose their whole score without one of them being in the sample.
    """
    change = after.value - before.value

    def bounds(growth: float) -> Bounds:
        unseen = before.value * (1 - ALPHA ** (1 / (growth * after.examples)))
        low, high = paired.interval(change, before.parts, after.parts, growth) or (change, change)
        return -max(high, change + unseen), -min(low, min(change, 0) - unseen)

    return Estimate(-change, bounds).mapped(lambda value: max(0.0, value))
