"""What to deploy under --max-latency: the correct row with the most throughput among those whose p90 fits."""

from dataclasses import dataclass
from typing import Any

from harness.core.rows import Row
from harness.results.runs import Run

_CLOSE = 0.05  # rows of a sweep were timed at different moments, so a smaller lead may be the machine's


@dataclass(frozen=True)
class Candidate:
    """`tail_ms` is the row's p90. With too few calls for one, it is the slowest of `calls`."""

    row: Row
    tail_ms: float
    calls: int

    @property
    def throughput(self) -> float:
        return self.row.throughput or 0.0


@dataclass(frozen=True)
class Decision:
    """For one model at one size of input. `candidates` are its correct, timed rows, the most throughput first."""

    model: str
    size: str | None
    dims: str | None
    limit_ms: float
    candidates: list[Candidate]

    @property
    def fitting(self) -> list[Candidate]:
        return [one for one in self.candidates if one.tail_ms <= self.limit_ms]

    @property
    def best(self) -> Candidate | None:
        return next(iter(self.fitting), None)

    @property
    def close(self) -> list[Candidate]:
        """The others that fit, and have nearly as much throughput."""
        least = (1 - _CLOSE) * self.best.throughput if self.best else 0
        return [one for one in self.fitting[1:] if one.throughput >= least]

    def as_json(self) -> dict[str, Any]:
        found = {"model": self.model, "size": self.size, "dims": self.dims, "max_latency_ms": self.limit_ms}
        chosen = ("case", "backend", "precision", "batch", "threads")
        found |= {name: getattr(self.best.row, name) if self.best else None for name in chosen}
        figures = (self.best.tail_ms, self.best.throughput) if self.best else (None, None)
        return found | dict(zip(("p90_ms", "examples_per_s"), figures, strict=True))


def _candidate(run: Run, row: Row) -> Candidate:
    durations_ns = [call.duration_ns for call in run.samples.get(row.case, ())]
    return Candidate(row, row.p90_ms or max(durations_ns, default=0) / 1e6 or row.latency_ms or 0, len(durations_ns))


def of(run: Run) -> list[Decision]:
    """One for each model and size of input, since a smaller input is less work and not a better choice."""
    if (limit_ms := run.manifest.plan.max_latency_ms) is None or not run.manifest.finished:
        return []
    groups: dict[tuple[str, str | None, str | None], list[Candidate]] = {}
    for row in run.rows:
        own = groups.setdefault((row.model, row.size, row.dims), [])
        if row.status == "ok" and row.latency_ms:
            own.append(_candidate(run, row))
    return [Decision(*key, limit_ms, sorted(own, key=lambda one: -one.throughput)) for key, own in groups.items()]


def of_parts(run: Run) -> list[Decision]:
    """Those of every platform, if it ran on a cluster."""
    return [one for part in run.parts for one in of(part)]
