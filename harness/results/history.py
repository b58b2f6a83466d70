"""Each case's figures from run to run, on each machine. Only full runs count."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from harness.core.rows import Row
from harness.results.compare import differences
from harness.results.run_index import RunSummary
from harness.results.runs import Run

if TYPE_CHECKING:
    from harness.results.stats.controls import Series

_TAIL = 0.005  # asv holds 99% intervals


class Measurement(NamedTuple):
    """One row, with what its samples add. Half-widths are of the log of the time."""

    case: str
    model: str
    backend: str
    status: str
    build_s: float | None
    build_memory_mb: float | None
    run_memory_mb: float | None
    latency_ms: float | None = None
    half_width: float | None = None
    # The log of its nanoseconds less the yardstick's, by `weights`. None if the timing was disturbed.
    level: float | None = None
    level_half_width: float | None = None
    weights: dict[str, float] | None = None
    yardstick: dict[str, float] | None = None  # the log of each part's nanoseconds


@dataclass(frozen=True)
class RunRecord:
    """All that history needs of a run. It is small, and kept as JSON, so that old runs need not be read again."""

    summary: RunSummary
    compilers: dict[str, str]
    yardstick: str
    points: list[Measurement]

    def to_json(self) -> list[Any]:
        return [self.summary, self.compilers, self.yardstick, self.points]

    @staticmethod
    def from_json(stored: list[Any]) -> "RunRecord":
        summary, compilers, yardstick, points = stored
        return RunRecord(RunSummary(*summary), compilers, yardstick, [Measurement(*point) for point in points])


class Span(NamedTuple):
    """A value with its interval."""

    value: float
    low: float | None = None
    high: float | None = None


class HistoryStep(NamedTuple):
    """A case in one run. `adjusted` is its latency with the yardstick at its usual speed in this series."""

    summary: RunSummary
    point: Measurement
    latency: Span | None
    adjusted: Span | None
    upgrades: dict[str, str]  # compilers' new versions, since the step before


def _point(run: Run, row: Row, parts: "dict[str, Series]") -> Measurement:
    from harness.results.stats import controls  # SciPy is slow to import, and records that are kept do not need it

    costs = row.build_s, row.build_memory_mb, row.run_memory_mb
    point = Measurement(row.case, row.model, row.backend, row.status, *costs)
    if (backend := run.present_backend(row)) != row.backend:
        case_key = row.case.replace(f"{row.model}/{row.backend}/", f"{row.model}/{backend}/", 1)
        point = point._replace(case=case_key, backend=backend)
    if row.status != "ok" or not row.latency_ms:
        return point
    case = controls.series(run.samples.get(row.case, ()))
    point = point._replace(latency_ms=row.latency_ms)
    if case:
        raw, _ = controls.adjusted(controls.Timings(case, {}))
        if raw.variances:
            point = point._replace(half_width=raw.half_width(_TAIL))
    if row.time_withheld:
        return point
    timings = controls.Timings(case, parts)
    if parts and timings.turns():
        found, weights = controls.adjusted(timings)
        if found.variances:
            usual = {part: statistics.median(times.values()) for part, times in parts.items()}
            return point._replace(
                level=found.centre, level_half_width=found.half_width(_TAIL), weights=weights, yardstick=usual
            )
    return point._replace(level=math.log(1e6 * row.latency_ms), level_half_width=point.half_width)


def record(run: Run) -> RunRecord:
    summary, points = RunSummary.of(run.manifest), []
    if summary.full:
        from harness.results.compare.compare import control_series  # it imports SciPy

        timed = {row.title for row in run.rows if row.status == "ok" and row.latency_ms}
        yardsticks = {model: control_series(run, model) for model in timed}
        points = [_point(run, row, yardsticks.get(row.title, {})) for row in run.rows]
    return RunRecord(summary, differences.compilers(run), differences.control_of(run), points)


def upgrades(before: RunRecord | None, after: RunRecord) -> dict[str, str]:
    """A new commit of torch is named only if its version stayed."""
    found = {name: now for name, now in after.compilers.items() if before and before.compilers.get(name, now) != now}
    if commit := found.pop("torch commit", None):
        found.setdefault("torch", commit[:10])
    return found


def _span(value: float, half_width: float | None) -> Span:
    if half_width is None:
        return Span(value)
    return Span(value, value / math.exp(half_width), value * math.exp(half_width))


def _steps(seen: Sequence[tuple[RunRecord, Measurement]]) -> Iterator[HistoryStep]:
    # When the yardstick changes, the machine's median speed is assumed to be the same before and after.
    parts: dict[tuple[str, str], list[float]] = {}
    for one, point in seen:
        for part, level in (point.yardstick or {}).items():
            parts.setdefault((one.yardstick, part), []).append(level)
    usual = {key: statistics.median(levels) for key, levels in parts.items()}
    before = None
    for one, point in seen:
        latency = None if point.latency_ms is None else _span(point.latency_ms, point.half_width)
        machine = sum(weight * usual[one.yardstick, part] for part, weight in (point.weights or {}).items())
        adjusted = None if point.level is None else _span(math.exp(point.level + machine) / 1e6, point.level_half_width)
        yield HistoryStep(one.summary, point, latency, adjusted, upgrades(before, one))
        before = one


def series(records: Sequence[RunRecord]) -> dict[tuple[str, str], list[HistoryStep]]:
    """By machine and case, from records that are oldest first. A case that could never run there is left out."""
    seen: dict[tuple[str, str], list[tuple[RunRecord, Measurement]]] = {}
    for one in records:
        for point in one.points:
            seen.setdefault((one.summary.machine, point.case), []).append((one, point))
    return {
        key: list(_steps(pairs))
        for key, pairs in seen.items()
        if any(point.status != "unavailable" for _, point in pairs)
    }
