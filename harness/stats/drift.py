"""Whether a contestant's time moved while it was being measured."""

from collections.abc import Iterable, Sequence

import numpy as np
from scipy import stats

from harness.core.rows import Sample
from harness.stats.intervals import turns

_NOTABLE = 0.1  # processes differ by a few percent by luck alone
_CHANCE = 0.001


def _trend(places: Sequence[float], times: Sequence[float]) -> float | None:
    if len(set(places)) < 3 or len(set(times)) < 2 or stats.kendalltau(places, times).pvalue >= _CHANCE:
        return None
    change = float(stats.theilslopes(times, places).slope)
    return float(np.expm1(change)) if abs(change) > np.log1p(_NOTABLE) else None


def across_run(samples: Iterable[Sample]) -> float | None:
    """The change from the first round to the last, if it is large and no chance."""
    times = [float(np.median(calls)) for _, calls in sorted(turns(samples).items())]
    return _trend(np.linspace(0, 1, len(times)).tolist(), times)


def within_processes(samples: Iterable[Sample]) -> float | None:
    """Likewise from the start of each process's timing to its end."""
    calls = sorted(turns(samples).items())
    places: list[float] = []
    times: list[float] = []
    for generation in {turn[0] for turn, _ in calls}:
        medians = np.array([np.median(turn_calls) for turn, turn_calls in calls if turn[0] == generation])
        places += np.linspace(0, 1, len(medians)).tolist()
        times += (medians - np.median(medians)).tolist()
    return _trend(places, times)
