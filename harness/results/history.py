"""Follows each case's measurements from run to run on each machine.

Only full runs count, which are those of the verb `run` that finished and were made without --quick.
"""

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

_TAIL = 0.005  # the probability beyond each end of an interval, since asv stores 99% intervals


class Measurement(NamedTuple):
    """The figures of one row that the history needs, including those computed from the row's samples."""

    case: str
    model: str
    backend: str
    status: str
    build_s: float | None
    build_memory_mb: float | None
    run_memory_mb: float | None
    latency_ms: float | None = None
    is_disturbed: bool = False  # whether the timing was disturbed, so that no conclusion may rest on the latency
    half_width: float | None = None  # the half-width of the interval of the log of the latency
    # The log of the case's time in nanoseconds, minus the weighted sum of the logs of the control workload's times.
    # The level is None if the timing was disturbed.
    level: float | None = None
    level_half_width: float | None = None  # the half-width of the interval of `level`
    weights: dict[str, float] | None = None  # the weight in `level` of each part of the control workload
    control_levels: dict[str, float] | None = None  # the median log of each part's time in nanoseconds


@dataclass(frozen=True)
class RunRecord:
    """Everything that the history needs from a run. Records are cached as JSON, so that each run is read once."""

    summary: RunSummary
    compilers: dict[str, str]  # each compiler's version
    control_version: str  # identifies the control workload, as `differences.control_of` does
    points: list[Measurement]

    def to_json(self) -> list[Any]:
        return [self.summary, self.compilers, self.control_version, self.points]

    @staticmethod
    def from_json(stored: list[Any]) -> "RunRecord":
        summary, compilers, control_version, points = stored
        return RunRecord(RunSummary(*summary), compilers, control_version, [Measurement(*point) for point in points])


class Span(NamedTuple):
    """A value with the ends of its confidence interval, if it has an interval."""

    value: float
    low: float | None = None
    high: float | None = None


class HistoryStep(NamedTuple):
    """The result of a case in one run of its history."""

    summary: RunSummary
    point: Measurement
    latency: Span | None
    adjusted: Span | None  # the latency if the control workload had run at its median speed over this history
    upgrades: dict[str, str]  # the new version of each compiler that changed since the previous step


def _measurement(run: Run, row: Row, parts: "dict[str, Series]") -> Measurement:
    """Return the row's measurement. `parts` holds the timings of each part of the control workload."""
    from harness.results.stats import controls  # SciPy is slow to import, and cached records do not need it.

    costs = row.build_s, row.build_memory_mb, row.run_memory_mb
    point = Measurement(row.case, row.model, row.backend, row.status, *costs)
    if (backend := run.present_backend(row)) != row.backend:
        case_key = row.case.replace(f"{row.model}/{row.backend}/", f"{row.model}/{backend}/", 1)
        point = point._replace(case=case_key, backend=backend)
    if row.status != "ok" or not row.latency_ms:
        return point
    samples = run.samples.get(row.case, ())
    case_series = controls.series(samples)
    point = point._replace(latency_ms=row.latency_ms, is_disturbed=row.time_withheld)
    if case_series:
        raw, _ = controls.adjusted(controls.Timings(case_series, {}))
        if raw.variances:
            point = point._replace(half_width=raw.with_shared_workers(samples).half_width(_TAIL))
    if row.time_withheld:
        return point
    timings = controls.Timings(case_series, parts)
    if parts and timings.turns():
        estimate, weights = controls.adjusted(timings)
        if estimate.variances:
            medians = {part: statistics.median(times.values()) for part, times in parts.items()}
            return point._replace(
                level=estimate.centre,
                level_half_width=estimate.with_shared_workers(samples).half_width(_TAIL),
                weights=weights,
                control_levels=medians,
            )
    return point._replace(level=math.log(1e6 * row.latency_ms), level_half_width=point.half_width)


def record(run: Run) -> RunRecord:
    """Return the run's record. The record has no measurements unless the run is full."""
    summary = RunSummary.of(run.manifest)
    points = []
    if summary.full:
        from harness.results.compare.compare import control_series  # That module imports SciPy, which is slow.

        timed_titles = {row.title for row in run.rows if row.status == "ok" and row.latency_ms}
        controls_by_title = {title: control_series(run, title) for title in timed_titles}
        points = [_measurement(run, row, controls_by_title.get(row.title, {})) for row in run.rows]
    return RunRecord(summary, differences.compilers(run), differences.control_of(run), points)


def upgrades(before: RunRecord | None, after: RunRecord) -> dict[str, str]:
    """Return the new version of each compiler whose version differs between the two records.

    If torch has a new commit but the same version, the commit is given as its version.
    """
    new_versions = {
        name: version
        for name, version in after.compilers.items()
        if before and before.compilers.get(name, version) != version
    }
    if commit := new_versions.pop("torch commit", None):
        new_versions.setdefault("torch", commit[:10])
    return new_versions


def _span(value: float, half_width: float | None) -> Span:
    """Return the value with its interval, given the interval's half-width on a log scale."""
    if half_width is None:
        return Span(value)
    return Span(value, value / math.exp(half_width), value * math.exp(half_width))


def _steps(measurements: Sequence[tuple[RunRecord, Measurement]]) -> Iterator[HistoryStep]:
    """Yield a step for each measurement of a case on one machine, with its latency adjusted for the machine's speed."""
    # Each version of the control workload has its own medians. This assumes that the machine's median speed is the same
    # before and after the version changes.
    levels_by_part: dict[tuple[str, str], list[float]] = {}
    for run_record, point in measurements:
        for part, level in (point.control_levels or {}).items():
            levels_by_part.setdefault((run_record.control_version, part), []).append(level)
    medians = {key: statistics.median(levels) for key, levels in levels_by_part.items()}
    previous_record = None
    for run_record, point in measurements:
        latency = None if point.latency_ms is None else _span(point.latency_ms, point.half_width)
        control_level = sum(
            weight * medians[run_record.control_version, part] for part, weight in (point.weights or {}).items()
        )
        adjusted = (
            None if point.level is None else _span(math.exp(point.level + control_level) / 1e6, point.level_half_width)
        )
        yield HistoryStep(run_record.summary, point, latency, adjusted, upgrades(previous_record, run_record))
        previous_record = run_record


def series(records: Sequence[RunRecord]) -> dict[tuple[str, str], list[HistoryStep]]:
    """Return the history of each case, keyed by machine and case. `records` must be sorted oldest first.

    A case is omitted if it was unavailable in every run on the machine.
    """
    measurements: dict[tuple[str, str], list[tuple[RunRecord, Measurement]]] = {}
    for run_record in records:
        for point in run_record.points:
            measurements.setdefault((run_record.summary.machine, point.case), []).append((run_record, point))
    return {
        key: list(_steps(pairs))
        for key, pairs in measurements.items()
        if any(point.status != "unavailable" for _, point in pairs)
    }
