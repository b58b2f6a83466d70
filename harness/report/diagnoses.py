"""What a row's stored files say went wrong or was slow: its diagnosis, and the place of the error in its log."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.causes import reading
from harness.core import records
from harness.core.diagnosis import Diagnosis
from harness.core.rows import Row
from harness.report import cells
from harness.results.privacy import Scrubber
from harness.results.runs import Run

_LINES_BEFORE, _LINES_AFTER, _LONGEST_LINE = 6, 100, 2000
_SHOWN_PARTS = 8
HEADINGS = ("module", "operators", "ms", "baseline ms")


@dataclass(frozen=True)
class DiagnosisText:
    """`lines` are a label and its text. `profile` has the cells under `HEADINGS`, the slowest first."""

    lines: list[tuple[str, str]]
    profile: list[tuple[str, str, str, str]]
    total: tuple[str, str, str, str] | None = None


def _module(path: str | None) -> str:
    return cells.MISSING if path is None else path or "(the model itself)"


def _fault(row: Row, stored: Diagnosis) -> Iterator[tuple[str, str | None]]:
    if row.blame:
        yield "Fault", f"in the {row.blame}"
    if row.operator:
        yield "Where", row.operator if row.culprit is None else f"{row.operator} in {_module(row.culprit)}"
    if row.source_line:
        yield "Line", ": ".join(filter(None, [row.source_line, stored.code]))
    if row.why:
        repeats_reason = row.reason and row.why.endswith(row.reason)
        yield "Why", "This failure is unknown." if repeats_reason else f"{row.why} [{row.cause}]"
    yield "Fix", row.fix
    if parts := stored.parts:
        details = [part.detail for part in parts[:_SHOWN_PARTS]]
        if len(parts) > _SHOWN_PARTS:
            details.append(f"and {len(parts) - _SHOWN_PARTS} more")
        yield "Graph", f"{'; '.join(details)}, found in {cells.count(stored.builds, 'build')}"
    yield "Repro", row.repro


def _slowness(row: Row, stored: Diagnosis) -> Iterator[tuple[str, str | None]]:
    for one in stored.slowdowns or ():
        advice = " ".join(filter(None, [one.summary, one.fix]))
        yield "Slow", f"{one.place}: {advice}" if one.place else advice
    if row.graph_breaks == 0 and row.recompilations == 0 and stored.slowdowns is not None:
        yield "Graph", "No graph breaks, and no recompilations."
    yield "On CPU", "; ".join(dict.fromkeys(f"{one.operator} in {_module(one.module)}" for one in stored.on_the_cpu))


def _stored(run: Run, row: Row) -> Diagnosis:
    if row.diagnosis is None:
        return Diagnosis()
    try:
        return records.parse(Diagnosis, Scrubber().within(json.loads(run.read_file(row.diagnosis) or "{}")))
    except (ValueError, TypeError):
        return Diagnosis(remark=f"{row.diagnosis} is damaged.")


def _public(stored: Diagnosis) -> Diagnosis:
    """It names what may be published, so that a new field is withheld until it is added here."""
    return Diagnosis(
        parts=stored.parts,
        builds=stored.builds,
        profile=stored.profile,
        total_ms=stored.total_ms,
        baseline_ms=stored.baseline_ms,
        on_the_cpu=stored.on_the_cpu,
    )


def of(run: Run, row: Row, withhold: bool = False) -> DiagnosisText:
    """With `withhold`, it leaves out what comes from the user's source or from a log."""
    stored = _stored(run, row)
    if withhold:
        stored = _public(stored)
    lines = [*_fault(row, stored), *_slowness(row, stored), ("Note", stored.remark)]
    profile = [
        (_module(one.module), one.operators, cells.figure(one.ms), cells.figure(one.baseline_ms))
        for one in stored.profile
    ]
    total = ("all", "", cells.figure(stored.total_ms), cells.figure(stored.baseline_ms)) if profile else None
    return DiagnosisText([(label, text) for label, text in lines if text], profile, total)


class LogExcerpt(NamedTuple):
    """`error` is one line, whose `number` counts from 1."""

    number: int
    before: list[str]
    error: str
    after: list[str]


def log_excerpt(row: Row, log: str) -> LogExcerpt:
    """Around the error of a failed row. Otherwise it is the end, where the row's reason stands."""
    lines = log.rstrip("\n").split("\n")
    findings = reading.read([log]).findings if row.status == "failed" else []
    failures = [one for one in findings if one.kind == "failure"]
    failures = [one for one in failures if one.cause == row.cause] or failures
    index = min(failures[0].line, len(lines)) - 1 if failures else len(lines) - 1
    lines = [line[:_LONGEST_LINE] for line in lines[: index + 1 + _LINES_AFTER]]
    return LogExcerpt(index + 1, lines[max(index - _LINES_BEFORE, 0) : index], lines[index], lines[index + 1 :])
