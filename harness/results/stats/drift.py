"""Whether a backend's time moved while it was being measured."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from scipy import stats

from harness.core.rows import Sample
from harness.results.stats.controls import Series, series
from harness.results.stats.intervals import by_trial, turns

_NOTABLE = 0.1  # processes differ by a few percent by chance alone
_CHANCE = 0.001


def _trend(places: Sequence[float], times: Sequence[float], chance: float = _CHANCE) -> float | None:
    if len(set(places)) < 3 or len(set(times)) < 2 or stats.kendalltau(places, times).pvalue >= chance:
        return None
    change = float(stats.theilslopes(times, places).slope)
    return float(np.expm1(change)) if abs(change) > np.log1p(_NOTABLE) else None


def across_run(samples: Iterable[Sample]) -> float | None:
    """The change from the first round to the last, if it is large and significant."""
    times = [float(np.median(calls)) for _, calls in sorted(turns(samples).items())]
    return _trend(np.linspace(0, 1, len(times)).tolist(), times)


def _within(times: Series, chance: float) -> float | None:
    places: list[float] = []
    offsets: list[float] = []
    for trial in map(np.array, by_trial(times)):
        places += np.linspace(0, 1, len(trial)).tolist()
        offsets += (trial - np.median(trial)).tolist()
    return _trend(places, offsets, chance)


def within_processes(samples: Iterable[Sample]) -> float | None:
    """The change from the start of each process's timing to its end, if it is large and significant."""
    return _within(series(samples), _CHANCE)


def warming_up(samples: Mapping[str, Sequence[Sample]], chance: float = _CHANCE) -> dict[str, float]:
    """The cases whose time fell within each process, and by how much. A fall that all share is the machine's."""
    times = {case: series(calls) for case, calls in samples.items()}

    def gains_on(own: Series, other: Series) -> bool:
        return (_within({turn: own[turn] - other[turn] for turn in own.keys() & other.keys()}, chance) or 0) < 0

    falls = {case: change for case, own in times.items() if (change := _within(own, chance) or 0) < 0}
    return {case: fall for case, fall in falls.items() if any(gains_on(times[case], one) for one in times.values())}
