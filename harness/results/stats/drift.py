"""Detect whether a backend's time drifted while it was being measured."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import stats

from harness.core.rows import Sample
from harness.results.stats.controls import Series, series
from harness.results.stats.intervals import by_trial, turns

_MIN_RELATIVE_CHANGE = 0.1  # a smaller drift is ignored, since processes differ by a few percent by chance alone
_MAX_P_VALUE = 0.001  # a trend is significant if its p-value is below this


def _trend(positions: Sequence[float], log_times: Sequence[float], max_p_value: float = _MAX_P_VALUE) -> float | None:
    """Return the relative change in time from position 0 to position 1, or None unless it is large and significant.

    Kendall's tau tests for a trend, and the Theil-Sen slope gives its size. Both are robust to outliers.
    """
    if (
        len(set(positions)) < 3
        or len(set(log_times)) < 2
        or stats.kendalltau(positions, log_times).pvalue >= max_p_value
    ):
        return None
    log_change = float(stats.theilslopes(log_times, positions).slope)
    return float(np.expm1(log_change)) if abs(log_change) > np.log1p(_MIN_RELATIVE_CHANGE) else None


def across_run(samples: Iterable[Sample]) -> float | None:
    """Return the relative change in time from the first round to the last, if it is large and significant."""
    log_times = [float(np.median(calls)) for _, calls in sorted(turns(samples).items())]
    return _trend(np.linspace(0, 1, len(log_times)).tolist(), log_times)


def _trend_within_trials(log_times: Series, max_p_value: float) -> float | None:
    """Return the trend from the start of a trial to its end. The trials are centred on their medians and pooled."""
    positions: list[float] = []
    offsets: list[float] = []
    for trial in map(np.array, by_trial(log_times)):
        positions += np.linspace(0, 1, len(trial)).tolist()
        offsets += (trial - np.median(trial)).tolist()
    return _trend(positions, offsets, max_p_value)


def within_processes(samples: Iterable[Sample]) -> float | None:
    """Return the relative change in time from a process's first round to its last, if it is large and significant."""
    return _trend_within_trials(series(samples), _MAX_P_VALUE)


def warming_up(samples: Mapping[str, Sequence[Sample]], max_p_value: float = _MAX_P_VALUE) -> dict[str, float]:
    """Return the cases that were still warming up, each with the (negative) relative change in its time.

    Such a case got faster within each process, both in absolute time and against at least one other case. If all cases
    speed up alike, the cause is the machine.
    """
    times = {case: series(calls) for case, calls in samples.items()}

    def gains_on(case: str, rival: str) -> bool:
        log_ratios = {turn: times[case][turn] - times[rival][turn] for turn in times[case].keys() & times[rival].keys()}
        return (_trend_within_trials(log_ratios, max_p_value) or 0) < 0

    falls = {case: change for case in times if (change := _trend_within_trials(times[case], max_p_value) or 0) < 0}
    return {case: fall for case, fall in falls.items() if any(gains_on(case, rival) for rival in times)}
