"""A case's time from one run to another, less what the machine itself changed, as told by controls in its rounds."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import optimize

from harness.core.rows import Sample
from harness.results.stats import intervals
from harness.results.stats.intervals import Estimate, Variance

Series = dict[tuple[int, int], float]  # the log of each turn's median call, by trial and round

_OUTLYING = 4.5  # median deviations, which is three standard ones
_TRIM = 0.1  # now and then a process is far slower than the others
_WEIGHT_PRIOR = 0.25  # how far a weight is expected to lie from an even share, before any round is seen
_OWN_SCATTER = 0.02  # that controls show on a steady machine
_MISFIT = 0.1  # of the machine's change, by which a case may differ from its controls
_LEAST_DAY = 0.01  # by which days differ, where there is no control


def series(samples: Iterable[Sample]) -> Series:
    return {turn: statistics.median(calls) for turn, calls in intervals.turns(samples).items()}


@dataclass(frozen=True)
class Timings:
    """One run's times of a case, and of the controls in the same rounds."""

    case: Series
    controls: Mapping[str, Series]

    def turns(self) -> list[tuple[int, int]]:
        return sorted(set(self.case).intersection(*self.controls.values()))

    def table(self) -> NDArray[np.float64]:
        """A round to a row: the case, then the controls by name."""
        columns = [self.case, *(self.controls[name] for name in sorted(self.controls))]
        return np.array([[column[turn] for column in columns] for turn in self.turns()])

    def adjusted(self, weights: NDArray[np.float64]) -> Estimate:
        table = self.table()
        values = table[:, 0] - table[:, 1:] @ weights
        trials = intervals.by_trial(dict(zip(self.turns(), values.tolist(), strict=True)))
        return intervals.estimate(trials, trim=_TRIM)


def _deviations(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Each value less its column's median, with outliers clipped."""
    deviations = table - np.median(table, axis=0)
    reach = _OUTLYING * np.median(np.abs(deviations), axis=0)
    return np.asarray(deviations.clip(-reach, reach))


def _weights(runs: Sequence[Timings]) -> NDArray[np.float64]:
    """The mix of controls that best follows the case from round to round, within each run.

    The weights add up to 1, so that a machine that slows everything alike cancels. Only a case that varies less than
    the machine does, as one that waits on something else, gets less.
    """
    deviations = np.concatenate([_deviations(run.table()) for run in runs])
    case, controls = deviations[:, 0], deviations[:, 1:]
    count = controls.shape[1]
    if not count:
        return np.zeros(0)
    even = np.full(count, 1 / count)
    pull = max(float(np.std(case - controls @ even)), 1e-6) / _WEIGHT_PRIOR
    design = np.vstack([controls, pull * np.eye(count), np.full(count, 1e3)])
    weights: NDArray[np.float64] = optimize.nnls(design, np.concatenate([case, pull * even, [1e3]]))[0]
    machine = float(np.var(controls @ weights)) - _OWN_SCATTER**2
    return weights * (math.sqrt(np.var(case) / machine) if machine > np.var(case) else 1)


def adjusted(run: Timings) -> tuple[Estimate, dict[str, float]]:
    """The case against its controls within one run, and each control's weight."""
    weights = _weights([run])
    return run.adjusted(weights), dict(zip(sorted(run.controls), weights.tolist(), strict=True))


def _sum_of(variances: Sequence[Variance]) -> Variance:
    """The variance of a sum, with degrees of freedom by Welch and Satterthwaite."""
    variance = sum(one.variance for one in variances)
    spread = sum(one.variance**2 / one.freedom for one in variances)
    return Variance(variance, variance**2 / spread if spread else math.inf)


def change(old: Timings, new: Timings) -> Estimate | None:
    """The log of the new time over the old. Both runs must name the same controls, which may be none."""
    if min(len({turn[0] for turn in run.turns()}) for run in (old, new)) < intervals.MIN_TRIALS:
        return None
    weights = _weights([old, new])
    before, after = old.adjusted(weights), new.adjusted(weights)
    if old.controls:
        moved = np.median(new.table()[:, 1:], axis=0) - np.median(old.table()[:, 1:], axis=0)
        share = float(weights.sum())
        unseen = (_MISFIT + share * abs(1 - share)) ** 2 * float(weights @ moved**2)
    else:  # days differ at least as much as trials do
        unseen = sum(max(one.noise.process if one.noise else 0, _LEAST_DAY) ** 2 for one in (before, after))
    variances = (
        _sum_of([*pair, Variance(unseen, math.inf)]) for pair in zip(before.variances, after.variances, strict=True)
    )
    return Estimate(after.centre - before.centre, tuple(variances))
