"""Search the candidates by bisection for the first bad version.

The candidates are ordered from the good end to the bad end, and are identified by their index. A step puts a candidate
on a *side*, which is "good", "bad" or "skipped". A *look* is a timed run of two candidates. A pair gets further looks
while its confidence interval is too wide to decide the side.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from harness.core.bisection import Bisection, BisectionStep
from harness.core.rows import Row, Sample
from harness.results.stats import intervals
from harness.results.stats.intervals import Speedup

LOOKS = 4  # the most looks that a pair of candidates gets
# A Bonferroni correction, so that the confidence intervals of all looks hold together with a probability of 95%.
_TAIL_PROBABILITY = 0.025 / LOOKS
_CORRECT = ("ok", "built")
_FAULTY = ("wrong", "failed")
# These causes mean that a release was built for another version of CUDA than this machine has. That is not its fault.
_OTHER_CUDA = ("ort-provider", "ort-provider-dll", "cuda-library-missing", "trt-library-missing", "cuda-driver-old")

Timed = tuple[Row, Sequence[Sample]]  # a row and its timed calls, which are empty if the timing is known to be bad


class Runs(ABC):
    """The interface through which the search runs candidates. Each call of a method is one run."""

    @abstractmethod
    def check(self, places: Sequence[int]) -> list[Row]:
        """Verify the candidates at these indices, and return their rows in the same order."""

    @abstractmethod
    def race(self, first: int, second: int, look: int) -> list[Timed]:
        """Time the candidates at these two indices in the same rounds. Later looks are longer; the first is 0."""


def _step(name: str, row: Row, side: str, slowdown: Speedup | None = None, looks: int = 0) -> BisectionStep:
    step = BisectionStep(
        candidate=name, version=row.version, side=side, status=row.status, reason=row.reason, looks=looks
    )
    return step if slowdown is None else replace(step, ratio=slowdown.ratio, low=slowdown.low, high=slowdown.high)


def _side_by_verdict(low: float, high: float) -> str | None:
    """Return the side for this confidence interval of a ratio of times, by the verdict that a run would give.

    The side is "bad" if the verdict is `slower`, None if it is `unclear`, and otherwise "good".
    """
    verdict = Speedup(1 / high, 1 / high, 1 / low).verdict
    return {"slower": "bad", "unclear": None}.get(verdict, "good")


def _is_faulty(row: Row) -> bool:
    return row.status in _FAULTY and row.cause not in _OTHER_CUDA


class Search:
    """A bisection over the named candidates. It assumes that they change from good to bad only once."""

    def __init__(self, names: Sequence[str], runs: Runs) -> None:
        self._names = names
        self._runs = runs
        self._steps: dict[
            int, BisectionStep
        ] = {}  # by the candidate's index, in the order in which the steps were taken

    def _timed(self, first: int, second: int, side_of: Callable[[float, float], str | None]) -> BisectionStep:
        """Time two candidates against each other, and return the step of the second candidate.

        `side_of` gets the confidence interval of the second candidate's time over the first's, from the trials of all
        looks so far. It returns a side, or None to ask for another look. If no look decides, the candidate is skipped.
        """
        pooled: tuple[list[Sample], list[Sample]] = [], []
        for look in range(LOOKS):
            timings = self._runs.race(first, second, look)
            if faulty := next((row for row, _ in timings if row.status != "ok"), None):
                return _step(self._names[second], faulty, "skipped")
            # Number the new trials after those of the earlier looks.
            earlier_trials = 1 + max((sample.process for sample in itertools.chain(*pooled)), default=-1)
            for samples, (_, new_samples) in zip(pooled, timings, strict=True):
                samples += [sample._replace(process=earlier_trials + sample.process) for sample in new_samples]
            slowdown = intervals.speedup(pooled[1], pooled[0], _TAIL_PROBABILITY)
            if side := side_of(slowdown.low, slowdown.high) if slowdown and slowdown.low and slowdown.high else None:
                break
        return _step(self._names[second], timings[1][0], side or "skipped", slowdown, look + 1)

    def _by_time(self, index: int, bad_end: BisectionStep) -> BisectionStep:
        """Time a candidate against the good end, and return its step.

        The candidate is good if it shows less than half of the slowdown between the ends, on a log scale. Failing that,
        it is bad if it shows more than a quarter of the slowdown.
        """
        total_slowdown = bad_end.ratio or 1.0

        def side_of(low: float, high: float) -> str | None:
            if high < total_slowdown**0.5:
                return "good"
            return "bad" if low > total_slowdown**0.25 else None

        return self._timed(0, index, side_of)

    def _by_status(self, index: int, bad_end: BisectionStep) -> BisectionStep:
        """Verify a candidate, and return its step.

        A candidate that fails while the bad end is wrong, or the reverse, has a different fault and is skipped.
        """
        (row,) = self._runs.check([index])
        has_same_fault = _is_faulty(row) and row.status == bad_end.status
        side = "good" if row.status in _CORRECT else "bad" if has_same_fault else "skipped"
        return _step(self._names[index], row, side)

    def _compare_ends(self) -> BisectionStep:
        """Record the steps of both ends, and return the bad end's. Its side is "bad" only if it is really worse."""
        last = len(self._names) - 1
        good, bad = self._runs.check([0, last])
        self._steps[0] = _step(self._names[0], good, "good" if good.status in _CORRECT else "skipped")
        if good.status == bad.status == "ok":
            self._steps[last] = self._timed(0, last, _side_by_verdict)
        elif good.status in _CORRECT and _is_faulty(bad):
            self._steps[last] = _step(self._names[last], bad, "bad")
        else:
            self._steps[last] = _step(self._names[last], bad, "good" if bad.status in _CORRECT else "skipped")
        return self._steps[last]

    def run(self) -> Bisection:
        """Narrow the range until no untried candidate lies between a good and a bad candidate."""
        bad_end = self._compare_ends()
        good, bad = 0, len(self._names) - 1
        if bad_end.side != "bad":
            return Bisection(candidates=list(self._names), steps=list(self._steps.values()))
        judge = self._by_time if bad_end.status == "ok" else self._by_status
        while untried := [index for index in range(good + 1, bad) if index not in self._steps]:
            index = untried[(len(untried) - 1) // 2]
            self._steps[index] = step = judge(index, bad_end)
            if step.side == "good":
                good = index
            elif step.side == "bad":
                bad = index
        change = self._steps[bad]
        if bad_end.status == "ok" and len(self._names) > 2:
            # Time the final pair again. The timings that selected this pair would give a biased size of the change.
            change = self._timed(good, bad, _side_by_verdict)
        return Bisection(
            candidates=list(self._names),
            steps=list(self._steps.values()),
            last_good=self._names[good],
            first_bad=self._names[bad],
            change=change,
        )
