"""Estimate how a case's time changed from one run to another, with the change in the machine's own speed removed.

A *control* is something whose code did not change and that was timed in the same rounds as the case, such as eager or a
part of the control workload. A weighted sum of the controls' log times is subtracted from the case's log time.
"""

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

_OUTLIER_MADS = 4.5  # in median absolute deviations; this is three standard deviations of a normal distribution
_WINSORISED_SHARE = 0.1  # the share of trials at each end, since an occasional process is far slower than the others
_WEIGHT_PRIOR_SD = 0.375  # the standard deviation of the prior on each weight, which is centred on equal weights
_MIN_RESIDUAL_SD = 1e-6  # keeps the prior in force when equal weights fit exactly
_SUM_CONSTRAINT_WEIGHT = 1e3  # the weight of the equation that makes the controls' weights add up to 1
_CONTROL_NOISE_SD = 0.02  # the standard deviation of the controls' log times on a steady machine
_CONTROL_MISMATCH = 0.1  # the share of the controls' change that a case may fail to follow, as a standard deviation
_MIN_BETWEEN_RUN_SD = 0.01  # the least standard deviation of a log time between runs, if there is no control


def series(samples: Iterable[Sample]) -> Series:
    """Return the median log time of each turn, by trial and round."""
    return {turn: statistics.median(calls) for turn, calls in intervals.turns(samples).items()}


@dataclass(frozen=True)
class Timings:
    """The log times of a case in one run, and those of its controls."""

    case: Series
    controls: Mapping[str, Series]

    def turns(self) -> list[tuple[int, int]]:
        """Return the (trial, round) pairs in which the case and every control were timed, in order."""
        return sorted(set(self.case).intersection(*self.controls.values()))

    def table(self) -> NDArray[np.float64]:
        """Return the log times with a row for each round. The columns are the case, then the controls by name."""
        columns = [self.case, *(self.controls[name] for name in sorted(self.controls))]
        return np.array([[column[turn] for column in columns] for turn in self.turns()])

    def adjusted(self, weights: NDArray[np.float64]) -> Estimate:
        """Estimate the case's log time minus the weighted sum of the controls' log times."""
        table = self.table()
        values = table[:, 0] - table[:, 1:] @ weights
        trials = intervals.by_trial(dict(zip(self.turns(), values.tolist(), strict=True)))
        return intervals.estimate(trials, winsorised_share=_WINSORISED_SHARE)


def _deviations(table: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each value minus its column's median, with outliers clipped."""
    deviations = table - np.median(table, axis=0)
    limit = _OUTLIER_MADS * np.median(np.abs(deviations), axis=0)
    return np.asarray(deviations.clip(-limit, limit))


def _equations(run: Timings) -> NDArray[np.float64]:
    """Return a row for each round, with its deviations from its trial's medians, and a row of those for each trial.

    A trial counts only once, and less if trials scatter more than rounds do. The interval rests on the differences
    between a few trials, so weights that fitted those differences too closely would make it too narrow.
    """
    table = run.table()
    trials = np.unique([trial for trial, _ in run.turns()], return_inverse=True)[1]
    medians = np.array([np.median(table[trials == trial], axis=0) for trial in range(trials.max() + 1)])
    within, between = _deviations(table - medians[trials]), _deviations(medians)
    within_sd, between_sd = (
        max(float(np.std(rows[:, 0] - rows[:, 1:].mean(axis=1))), _MIN_RESIDUAL_SD) for rows in (within, between)
    )
    return np.vstack([within, between * min(within_sd / between_sd, 1)])


def _weights(runs: Sequence[Timings]) -> NDArray[np.float64]:
    """Return the weights of the controls that best predict the case from round to round within each run.

    The fit is non-negative least squares, with a ridge penalty that pulls the weights towards equal shares. The weights
    add up to 1, so that a slowdown of the whole machine cancels. They are scaled down if the case varies less than the
    machine does, as a case that mostly waits would.
    """
    if not (count := len(runs[0].controls)):
        return np.zeros(0)
    equations = np.concatenate([_equations(run) for run in runs])
    case, controls = equations[:, 0], equations[:, 1:]
    equal_weights = np.full(count, 1 / count)
    ridge = max(float(np.std(case - controls @ equal_weights)), _MIN_RESIDUAL_SD) / _WEIGHT_PRIOR_SD
    # After those equations come one for each weight's prior, and one for the sum of the weights.
    design = np.vstack([controls, ridge * np.eye(count), np.full(count, _SUM_CONSTRAINT_WEIGHT)])
    targets = np.concatenate([case, ridge * equal_weights, [_SUM_CONSTRAINT_WEIGHT]])
    weights: NDArray[np.float64] = optimize.nnls(design, targets)[0]
    swings = np.concatenate([_deviations(run.table()) for run in runs])
    case_variance = float(np.var(swings[:, 0]))
    machine_variance = float(np.var(swings[:, 1:] @ weights)) - _CONTROL_NOISE_SD**2
    return weights * (math.sqrt(case_variance / machine_variance) if machine_variance > case_variance else 1)


def adjusted(run: Timings) -> tuple[Estimate, dict[str, float]]:
    """Return the log ratio of the case's time to its controls' within one run, and the weight of each control."""
    weights = _weights([run])
    return run.adjusted(weights), dict(zip(sorted(run.controls), weights.tolist(), strict=True))


def _sum_of(variances: Sequence[Variance]) -> Variance:
    """Return the variance of a sum of independent terms, with the Welch-Satterthwaite degrees of freedom."""
    variance = sum(term.variance for term in variances)
    denominator = sum(term.variance**2 / term.degrees_of_freedom for term in variances)
    return Variance(variance, variance**2 / denominator if denominator else math.inf)


def change(old: Timings, new: Timings) -> Estimate | None:
    """Estimate the log of the new time over the old time, or return None if either run has too few trials.

    Both runs must have the same controls, and may have none.
    """
    if min(len({turn[0] for turn in run.turns()}) for run in (old, new)) < intervals.MIN_TRIALS:
        return None
    weights = _weights([old, new])
    before, after = old.adjusted(weights), new.adjusted(weights)
    # Runs also differ in ways that no trial within a run can show, which adds a variance component.
    if old.controls:
        # The case may not follow the controls' change exactly, least of all if its weights were scaled down part way.
        control_changes = np.median(new.table()[:, 1:], axis=0) - np.median(old.table()[:, 1:], axis=0)
        total_weight = float(weights.sum())
        between_run_variance = (_CONTROL_MISMATCH + total_weight * abs(1 - total_weight)) ** 2 * float(
            weights @ control_changes**2
        )
    else:
        # Runs differ at least as much as the trials within a run do.
        process_sds = (estimate.noise.process if estimate.noise else 0 for estimate in (before, after))
        between_run_variance = sum(max(process_sd, _MIN_BETWEEN_RUN_SD) ** 2 for process_sd in process_sds)
    variances = (
        _sum_of([*pair, Variance(between_run_variance, math.inf)])
        for pair in zip(before.variances, after.variances, strict=True)
    )
    return Estimate(after.centre - before.centre, tuple(variances))
