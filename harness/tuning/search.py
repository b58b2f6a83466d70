"""Decide which candidates `tune` tries, and in which order.

1. Each backend is built in fp32, which gives the time to beat.
2. Backend by backend, each precision and each method of int8 is built whole. One that is faster than the best so far
   and is not right is tried with the other calibration, and then with its most harmful layers in fp32.
3. A few of the candidates that are right on the search's examples are judged on the verdict's examples.

Step 3 goes from the smallest error to the fastest candidate, and stops at the first that is not `ok`. A candidate whose
true error is too large can then be chosen only if the first such candidate passes its own test. So the chance of a
false `ok` is that of a single test, however many are judged (fixed-sequence testing).

The search depends only on the results of its attempts, so that it is resumed by running it again on the stored results.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from harness.core.job import TuningStep
from harness.core.mix import DYNAMIC, LAYERS, MEAN, MIXED_PRECISIONS, WEIGHTS, Mix
from harness.core.tuning import Attempt, Candidate, LayerHarm
from harness.tuning.float_layers import Ranking

_WORTHWHILE = 0.95  # A candidate is pursued only if it may take less than this share of the best time so far.
_MARGINAL = 0.85  # If the error's upper end is above this share of the budget, the verdict could go either way.
_MOST_FINALISTS = 3


class OutOfTime(Exception):
    """Raised instead of a further step of the search, once its time budget is spent."""


class Builder(Protocol):
    """Builds and measures candidates. A step of the search raises `OutOfTime` when the time budget is spent."""

    def can_build(self, candidate: Candidate) -> bool: ...

    def attempt(self, candidate: Candidate, step: TuningStep = "search") -> Attempt: ...

    def layers(self, precision: str) -> list[LayerHarm]: ...


def _ms(attempt: Attempt) -> float:
    return attempt.ms or math.inf


def _risk(attempt: Attempt) -> float:
    """Return the upper end of the error as a share of the error budget."""
    return (attempt.error_high or attempt.error or 0) / attempt.error_budget if attempt.error_budget else 0.0


class Search:
    """The search over these backends and reduced precisions. Whatever the user set in `mix` is not searched."""

    def __init__(
        self, builder: Builder, backends: Sequence[str], precisions: Sequence[str], mix: Mix, max_ms: float | None
    ) -> None:
        self._builder = builder
        self._backends = backends
        self._precisions = precisions
        self._mix = mix
        self._max_ms = max_ms or math.inf
        self._tried: dict[Candidate, Attempt] = {}

    def _attempt(self, candidate: Candidate) -> Attempt:
        if candidate not in self._tried:
            self._tried[candidate] = self._builder.attempt(candidate)
        return self._tried[candidate]

    @property
    def _in_fp32(self) -> list[Attempt]:
        return [attempt for candidate, attempt in self._tried.items() if candidate.precision == "fp32"]

    @property
    def fastest_in_fp32(self) -> Attempt | None:
        timed = (attempt for attempt in self._in_fp32 if attempt.status in ("ok", "unverified"))
        return min(timed, key=_ms, default=None)

    @property
    def _limit_ms(self) -> float:
        """Return the time that a candidate must be under to be worth pursuing."""
        best_ms = min((_ms(attempt) for attempt in self._tried.values() if attempt.is_ok), default=math.inf)
        return min(_WORTHWHILE * best_ms, self._max_ms)

    def _whole_candidates(self, backend: str) -> Iterator[Candidate]:
        """Yield each precision and method that the backend has, with only the user's own choice of kept layers."""
        for precision in self._precisions:
            mixes = [self._mix.at(precision)]
            if precision == "int8" and not self._mix.int8_method:
                methods = [LAYERS] if self._mix.calibration else [LAYERS, DYNAMIC, WEIGHTS]
                mixes += [replace(self._mix, int8_method=method) for method in methods]
            yield from filter(self._builder.can_build, (Candidate(backend, precision, mix) for mix in mixes))

    def _is_promising(self, attempt: Attempt) -> bool:
        return attempt.status in ("wrong", "unverified") and _ms(attempt) < self._limit_ms

    def _best_calibrated(self, attempt: Attempt) -> Attempt:
        """Try the other calibration, if the candidate has one, and return the attempt with the smaller error."""
        candidate = attempt.candidate
        has_ranges = candidate.precision == "int8" and candidate.mix.int8_method not in (DYNAMIC, WEIGHTS)
        other = replace(candidate, mix=replace(candidate.mix, calibration=MEAN))
        if not has_ranges or candidate.mix.calibration or not self._builder.can_build(other):
            return attempt
        calibrated = self._attempt(other)
        return calibrated if calibrated.error is not None and _risk(calibrated) < _risk(attempt) else attempt

    def _ranking(self, whole: Attempt) -> Ranking:
        candidate = whole.candidate
        in_fp32 = self._tried.get(Candidate(candidate.backend, "fp32"))
        fp32_ms = (in_fp32.ms if in_fp32 else None) or max(attempt.ms or 0 for attempt in self._tried.values())
        layers = self._builder.layers(candidate.precision) if candidate.precision in MIXED_PRECISIONS else []
        return Ranking(layers, whole, fp32_ms)

    def _search_backend(self, backend: str) -> None:
        wholes = [self._attempt(candidate) for candidate in self._whole_candidates(backend)]
        rankings = [self._ranking(whole) for whole in wholes if self._is_promising(whole)]
        for ranking in sorted(rankings, key=lambda ranking: ranking.expected_ms(ranking.next_count())):
            # After a success, another method must promise more with the layers that it is expected to need.
            if ranking.expected_ms(ranking.next_count() if self._front() else 0) >= self._limit_ms:
                continue
            if self._is_promising(whole := self._best_calibrated(ranking.plain)):
                self._ranking(whole).search(self._attempt, self._limit_ms)

    def _front(self) -> list[Attempt]:
        """Return the right candidates that beat fp32, each faster than all that have a smaller error, safest first."""
        limit_ms = _WORTHWHILE * _ms(self.fastest_in_fp32) if self.fastest_in_fp32 else math.inf
        front = []
        for attempt in sorted(self._tried.values(), key=lambda attempt: (_risk(attempt), _ms(attempt))):
            if attempt.is_ok and attempt.candidate.precision != "fp32" and _ms(attempt) < limit_ms:
                front.append(attempt)
                limit_ms = _ms(attempt)
        return front

    def _add_safer_candidate(self) -> None:
        """If even the safest candidate may fail its verdict, try one that keeps more layers."""
        if (front := self._front()) and _risk(front[0]) > _MARGINAL:
            candidate = front[0].candidate
            whole = self._tried[replace(candidate, mix=replace(candidate.mix, keep_float=self._mix.keep_float))]
            if candidate.precision in MIXED_PRECISIONS and (safer := self._ranking(whole).safer_than(front[0])):
                self._attempt(safer)

    def _search(self) -> None:
        for candidate in filter(self._builder.can_build, (Candidate(backend, "fp32") for backend in self._backends)):
            attempt = self._attempt(candidate)
            if attempt.status == "unverified" and not any(other.is_ok for other in self._in_fp32):
                return  # The examples cannot show even fp32 to be right.
        for backend in self._backends:
            self._search_backend(backend)
        self._add_safer_candidate()

    def run(self) -> Candidate | None:
        """Return the fastest reduced candidate whose verdict is `ok`, or None if no such candidate may beat fp32."""
        with suppress(OutOfTime):
            self._search()
        front = self._front()
        chosen = None
        for finalist in front if len(front) <= _MOST_FINALISTS else [front[0], *front[1 - _MOST_FINALISTS :]]:
            if not self._builder.attempt(finalist.candidate, "verdict").is_ok:
                break
            chosen = finalist.candidate
        return chosen
