"""Choose what to deploy under --max-latency: the correct row with the most throughput whose p90 is within the limit."""

from dataclasses import dataclass
from typing import Any

from harness.core.conclusion import Conclusion
from harness.core.rows import Row
from harness.results.runs import Run

# The rows of a sweep are timed at different moments, so a smaller lead in throughput may be due to the machine.
_MIN_CLEAR_LEAD = 0.05


@dataclass(frozen=True)
class Candidate:
    """A correct, timed row that could be deployed."""

    row: Row
    tail_ms: float  # the row's p90, or its slowest call if there are too few calls for a p90
    calls: int  # the number of timed calls

    @property
    def throughput(self) -> float:
        return self.row.throughput or 0.0


@dataclass(frozen=True)
class Decision:
    """The choice for one model at one input size. `candidates` is sorted by throughput, highest first."""

    model: str
    size: str | None
    dims: str | None
    limit_ms: float
    candidates: list[Candidate]

    @property
    def disturbed(self) -> list[Candidate]:
        """Return the candidates whose timing was disturbed. Any of them may be the best, so they prevent a choice."""
        return [candidate for candidate in self.candidates if candidate.row.time_withheld]

    @property
    def fitting(self) -> list[Candidate]:
        """Return the candidates whose tail latency is within the limit, or none if any timing was disturbed."""
        return (
            [] if self.disturbed else [candidate for candidate in self.candidates if candidate.tail_ms <= self.limit_ms]
        )

    @property
    def conclusion(self) -> Conclusion:
        """Return whether a setting was shown to be the best within the limit."""
        if self.disturbed:
            return Conclusion.UNKNOWN
        return Conclusion.PASSED if self.fitting else Conclusion.FAILED

    @property
    def best(self) -> Candidate | None:
        return next(iter(self.fitting), None)

    @property
    def close(self) -> list[Candidate]:
        """Return the other candidates within the limit that have nearly as much throughput as the best."""
        min_throughput = (1 - _MIN_CLEAR_LEAD) * self.best.throughput if self.best else 0
        return [candidate for candidate in self.fitting[1:] if candidate.throughput >= min_throughput]

    def as_json(self) -> dict[str, Any]:
        fields = {"model": self.model, "size": self.size, "dims": self.dims, "max_latency_ms": self.limit_ms}
        fields |= {"conclusion": self.conclusion.value}
        row_fields = ("case", "backend", "precision", "batch", "threads")
        fields |= {name: getattr(self.best.row, name) if self.best else None for name in row_fields}
        figures = (self.best.tail_ms, self.best.throughput) if self.best else (None, None)
        return fields | dict(zip(("p90_ms", "examples_per_s"), figures, strict=True))


def _candidate(run: Run, row: Row) -> Candidate:
    durations_ns = [call.duration_ns for call in run.samples.get(row.case, ())]
    return Candidate(row, row.p90_ms or max(durations_ns, default=0) / 1e6 or row.latency_ms or 0, len(durations_ns))


def of(run: Run) -> list[Decision]:
    """Return a decision for each model and input size, or none if the run is unfinished or has no --max-latency.

    Input sizes do not compete with each other, since a smaller input is less work and not a better choice.
    """
    if (limit_ms := run.manifest.plan.max_latency_ms) is None or not run.manifest.finished:
        return []
    groups: dict[tuple[str, str | None, str | None], list[Candidate]] = {}
    for row in run.rows:
        candidates = groups.setdefault((row.model, row.size, row.dims), [])
        if row.status == "ok" and row.latency_ms:
            candidates.append(_candidate(run, row))
    return [
        Decision(*key, limit_ms, sorted(candidates, key=lambda candidate: -candidate.throughput))
        for key, candidates in groups.items()
    ]


def of_parts(run: Run) -> list[Decision]:
    """Return the decisions of every part of the run. A run on a cluster has a part for each platform."""
    return [decision for part in run.parts for decision in of(part)]
