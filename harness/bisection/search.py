"""Which version to try next, and what its step shows. The candidates are in order, from the good end to the bad."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.core.bisection import Bisection, Step
from harness.core.rows import Row, Sample
from harness.results.stats import intervals
from harness.results.stats.intervals import Speedup

LOOKS = 4  # at most, for one pair. Each gets an equal share of the 5% chance of an interval that misses
_TAIL = 0.025 / LOOKS
_RIGHT = ("ok", "built")
_FAULTY = ("wrong", "failed")
# Causes of a failure that show a release built for another CUDA than this machine has, and not a fault of the release.
_OTHER_CUDA = ("ort-provider", "ort-provider-dll", "cuda-library-missing", "trt-library-missing", "cuda-driver-old")

Timed = tuple[Row, Sequence[Sample]]  # without samples if its timing is known to be bad


class Runs(ABC):
    """Each call is one run of the candidates at these places."""

    @abstractmethod
    def check(self, places: Sequence[int]) -> list[Row]: ...

    @abstractmethod
    def race(self, first: int, second: int, look: int) -> list[Timed]:
        """In the same rounds. A later look times for longer."""


def _step(name: str, row: Row, side: str, found: Speedup | None = None, looks: int = 0) -> Step:
    step = Step(candidate=name, version=row.version, side=side, status=row.status, reason=row.reason, looks=looks)
    return step if found is None else replace(step, ratio=found.ratio, low=found.low, high=found.high)


def _slower(low: float, high: float) -> str | None:
    """By the verdict that a run would give."""
    verdict = Speedup(1 / high, 1 / high, 1 / low).verdict
    return {"slower": "bad", "unclear": None}.get(verdict, "good")


def _is_faulty(row: Row) -> bool:
    return row.status in _FAULTY and row.cause not in _OTHER_CUDA


class Search:
    def __init__(self, names: Sequence[str], runs: Runs) -> None:
        self._names, self._runs = names, runs
        self._steps: dict[int, Step] = {}  # by place, in the order in which they were taken

    def _timed(self, first: int, second: int, side_of: Callable[[float, float], str | None]) -> Step:
        """Looks until `side_of` can tell from the interval of the second's time over the first's, on all trials."""
        pooled: tuple[list[Sample], list[Sample]] = [], []
        for look in range(LOOKS):
            sides = self._runs.race(first, second, look)
            if faulty := next((row for row, _ in sides if row.status != "ok"), None):
                return _step(self._names[second], faulty, "skipped")
            trials = 1 + max((sample.process for sample in itertools.chain(*pooled)), default=-1)
            for samples, (_, new) in zip(pooled, sides, strict=True):
                samples += [sample._replace(process=trials + sample.process) for sample in new]
            found = intervals.speedup(pooled[1], pooled[0], _TAIL)
            if side := side_of(found.low, found.high) if found and found.low and found.high else None:
                break
        return _step(self._names[second], sides[1][0], side or "skipped", found, look + 1)

    def _by_time(self, place: int, ends: Step) -> Step:
        """It is good if it has less than half of the change between the ends, or else bad if it has over a quarter."""
        change = ends.ratio or 1.0

        def side_of(low: float, high: float) -> str | None:
            if high < change**0.5:
                return "good"
            return "bad" if low > change**0.25 else None

        return self._timed(0, place, side_of)

    def _by_status(self, place: int, ends: Step) -> Step:
        """One that fails where the bad end is wrong, or the reverse, tells nothing about that fault."""
        (row,) = self._runs.check([place])
        side = "good" if row.status in _RIGHT else "bad" if _is_faulty(row) and row.status == ends.status else "skipped"
        return _step(self._names[place], row, side)

    def _ends(self) -> Step:
        """The bad end's step, whose side is not bad if the ends do not differ in that direction."""
        last = len(self._names) - 1
        good, bad = self._runs.check([0, last])
        self._steps[0] = _step(self._names[0], good, "good" if good.status in _RIGHT else "skipped")
        if good.status == bad.status == "ok":
            self._steps[last] = self._timed(0, last, _slower)
        elif good.status in _RIGHT and _is_faulty(bad):
            self._steps[last] = _step(self._names[last], bad, "bad")
        else:
            self._steps[last] = _step(self._names[last], bad, "good" if bad.status in _RIGHT else "skipped")
        return self._steps[last]

    def run(self) -> Bisection:
        ends, good, bad = self._ends(), 0, len(self._names) - 1
        if ends.side != "bad":
            return Bisection(candidates=list(self._names), steps=list(self._steps.values()))
        judge = self._by_time if ends.status == "ok" else self._by_status
        while untried := [place for place in range(good + 1, bad) if place not in self._steps]:
            place = untried[(len(untried) - 1) // 2]
            self._steps[place] = step = judge(place, ends)
            if step.side == "good":
                good = place
            elif step.side == "bad":
                bad = place
        change = self._steps[bad]
        if ends.status == "ok" and len(self._names) > 2:  # anew, since the steps that chose these two may be lucky
            change = self._timed(good, bad, _slower)
        return Bisection(
            candidates=list(self._names),
            steps=list(self._steps.values()),
            last_good=self._names[good],
            first_bad=self._names[bad],
            change=change,
        )
