"""Formats a row's stored diagnosis, which says what went wrong or was slow, and finds the error in the row's log."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from harness.causes import known, reading
from harness.core import records
from harness.core.diagnosis import BreakPrice, Diagnosis, WayOut
from harness.core.errors import first_few
from harness.core.rows import Row
from harness.report import answers, cells, tuning
from harness.results.privacy import Scrubber
from harness.results.runs import Run

_LINES_BEFORE, _LINES_AFTER = 6, 100  # how many lines of a log are shown around its error
_MAX_LINE_LENGTH = 2000  # the number of characters after which a line of a log is cut off
_SHOWN_PARTS = 8  # the most operators and modules of a faulty subgraph that are listed
HEADINGS = ("module", "operators", "ms", "baseline ms")


@dataclass(frozen=True)
class DiagnosisText:
    """A row's diagnosis, formatted for the terminal or a page."""

    lines: list[tuple[str, str]]  # each line's label and text
    profile: list[tuple[str, str, str, str]]  # the cells under `HEADINGS` for each module, slowest first
    total: tuple[str, str, str, str] | None = None  # the cells for the whole model, if there is a profile


def _module_name(path: str | None) -> str:
    """Format the path of a module. An empty path means the whole model, and None means an unknown module."""
    return cells.MISSING if path is None else path or "(the model itself)"


def _way_out(way_out: WayOut) -> str:
    """Return a sentence on how the case fared with --partial."""
    if not way_out.works:
        return f"With --partial it is {way_out.status}, so that is no way out."
    left = first_few([f"module {path}" if path else "the model's own forward" for path in way_out.left_in_pytorch])
    speed = f", at {answers.ratio(way_out.speedup)}× eager in a brief timing" if way_out.speedup else ""
    return (
        f"With --partial{f', which leaves {left} in PyTorch,' if left else ''} it is {way_out.status}{speed}. "
        f"The compiled parts have {way_out.compiled_share:.0%} of eager's time."
    )


def _fault_lines(row: Row, diagnosis: Diagnosis) -> Iterator[tuple[str, str | None]]:
    """Yield the labelled lines that explain a failed or wrong row. The caller drops the lines without text."""
    if row.blame:
        yield "Fault", f"in the {row.blame}"
    if row.operator:
        yield "Where", row.operator if row.culprit is None else f"{row.operator} in {_module_name(row.culprit)}"
    elif row.culprit:
        yield "Where", f"in {row.culprit}"
    if row.source_line:
        yield "Line", ": ".join(filter(None, [row.source_line, diagnosis.code]))
    if row.why:
        # For an unknown cause, `why` may just quote the error, which is already shown as the row's reason.
        repeats_reason = row.cause == known.UNKNOWN and row.reason and row.reason in row.why
        yield "Why", "This failure is unknown." if repeats_reason else f"{row.why} [{row.cause}]"
    yield "Fix", row.fix
    if parts := diagnosis.parts:
        details = [part.detail for part in parts[:_SHOWN_PARTS]]
        if len(parts) > _SHOWN_PARTS:
            details.append(f"and {len(parts) - _SHOWN_PARTS} more")
        yield "Graph", f"{'; '.join(details)}, found in {cells.count(diagnosis.builds, 'build')}"
    yield "Repro", row.repro
    yield "Layers", tuning.harmful_layers(diagnosis.harmful_layers, row.precision)
    yield "Tried", _way_out(diagnosis.way_out) if diagnosis.way_out else None


def _price(price: BreakPrice) -> str:
    ms, low, high = map(cells.figure, (price.ms, price.low_ms, price.high_ms))
    return f"This graph break costs {ms} ms a call ({low}–{high})."


def _slowness_lines(row: Row, diagnosis: Diagnosis) -> Iterator[tuple[str, str | None]]:
    """Yield the labelled lines that say what slows a correct row down. The caller drops the lines without text."""
    prices = {price.place: price for price in diagnosis.break_prices}
    priced = [(slowdown, prices.pop(slowdown.place or "", None)) for slowdown in diagnosis.slowdowns or ()]
    for slowdown, price in sorted(priced, key=lambda pair: -pair[1].ms if pair[1] else 0):
        advice = " ".join(filter(None, [_price(price) if price else None, slowdown.summary, slowdown.fix]))
        yield "Slow", f"{slowdown.place}: {advice}" if slowdown.place else advice
    if row.graph_breaks == 0 and row.recompilations == 0 and diagnosis.slowdowns is not None:
        yield "Graph", "No graph breaks, and no recompilations."
    fallbacks = (f"{fallback.operator} in {_module_name(fallback.module)}" for fallback in diagnosis.on_the_cpu)
    yield "On CPU", "; ".join(dict.fromkeys(fallbacks))


def _read_diagnosis(run: Run, row: Row) -> Diagnosis:
    """Read and scrub the row's diagnosis. The result is empty if the file is absent, and only a remark if damaged."""
    if row.diagnosis is None:
        return Diagnosis()
    try:
        return records.parse(
            Diagnosis, Scrubber(published=True).within(json.loads(run.read_file(row.diagnosis) or "{}"))
        )
    except (ValueError, TypeError):
        return Diagnosis(remark=f"{row.diagnosis} is damaged.")


def has_way_out(run: Run, row: Row) -> bool:
    """Return whether `explain` found that the row works with --partial."""
    way_out = _read_diagnosis(run, row).way_out
    return way_out is not None and way_out.works


def _public_fields(diagnosis: Diagnosis) -> Diagnosis:
    """Return a copy with only the fields that may be published. A new field is withheld until it is added here."""
    return Diagnosis(
        parts=diagnosis.parts,
        builds=diagnosis.builds,
        way_out=diagnosis.way_out,
        harmful_layers=diagnosis.harmful_layers,
        profile=diagnosis.profile,
        total_ms=diagnosis.total_ms,
        baseline_ms=diagnosis.baseline_ms,
        on_the_cpu=diagnosis.on_the_cpu,
    )


def of(run: Run, row: Row, withhold: bool = False) -> DiagnosisText:
    """Format the row's diagnosis. With `withhold`, omit the stored text that comes from the user's source or a log."""
    diagnosis = _read_diagnosis(run, row)
    if withhold:
        diagnosis = _public_fields(diagnosis)
    lines = [*_fault_lines(row, diagnosis), *_slowness_lines(row, diagnosis), ("Note", diagnosis.remark)]
    profile = [
        (_module_name(entry.module), entry.operators, cells.figure(entry.ms), cells.figure(entry.baseline_ms))
        for entry in diagnosis.profile
    ]
    total = ("all", "", cells.figure(diagnosis.total_ms), cells.figure(diagnosis.baseline_ms)) if profile else None
    return DiagnosisText([(label, text) for label, text in lines if text], profile, total)


class LogExcerpt(NamedTuple):
    """The line of a log that holds the error, with the lines around it."""

    number: int  # the line number of `error`, counted from 1
    before: list[str]
    error: str
    after: list[str]


def log_excerpt(row: Row, log: str) -> LogExcerpt:
    """Return the lines around the error in a failed row's log.

    If the row did not fail, or no error is recognised, return the end of the log, where the row's reason is written.
    """
    lines = log.rstrip("\n").split("\n")
    findings = reading.read([log]).findings if row.status == "failed" else []
    failures = [finding for finding in findings if finding.kind == "failure"]
    failures = [finding for finding in failures if finding.cause == row.cause] or failures
    index = min(failures[0].line, len(lines)) - 1 if failures else len(lines) - 1
    lines = [line[:_MAX_LINE_LENGTH] for line in lines[: index + 1 + _LINES_AFTER]]
    return LogExcerpt(index + 1, lines[max(index - _LINES_BEFORE, 0) : index], lines[index], lines[index + 1 :])
