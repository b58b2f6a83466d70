"""What happened to a case over its history, in words. The verdicts are those of `compare`."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.report import cells, changes
from harness.results.compare.outcome import Change
from harness.results.history import HistoryStep


class CaseChange(NamedTuple):
    """A case against the run before. It is kept as JSON. `time` is the change with its interval, if it has one."""

    change: str
    time: str | None

    @staticmethod
    def of(change: Change) -> "CaseChange":
        return CaseChange(change.change, None if change.ratio is None else changes.interval(change))


class Statement(NamedTuple):
    """`run` is the id of the run whose comparison with the one before shows it."""

    kind: str
    headline: str
    detail: str
    run: str | None = None


def _last_change(step: HistoryStep, found: CaseChange, later: int) -> Statement:
    words = {"slower": "Got slower", "faster": "Got faster", "broke": "Broke", "fixed": "Was fixed"}
    detail = f"Its time changed by {found.time}." if found.time else f"Its status became {step.point.status}."
    if step.upgrades:
        detail += f" New in that run: {cells.upgrades(step.upgrades)}."
    if later:
        detail += f" No change was found in the {cells.count(later, 'run')} since."
    return Statement(found.change, f"{words[found.change]} on {step.summary.started[:10]}", detail, step.summary.id)


def statement(steps: Sequence[HistoryStep], by_run: Mapping[str, CaseChange]) -> Statement:
    """`steps` are oldest first."""
    last = steps[-1]
    status = "" if last.point.status == "ok" else f"Its status is {last.point.status}. "
    if len(steps) == 1:
        return Statement("same", "One run so far", f"{status}There is nothing to compare it with on this machine.")
    for later, step in enumerate(reversed(steps[1:])):
        if (found := by_run.get(step.summary.id)) and found.change in ("slower", "faster", "broke", "fixed"):
            return _last_change(step, found, later)
    found = by_run.get(last.summary.id)
    if found and found.time:
        detail = f"In the latest run its time changed by {found.time}: {found.change}."
    else:
        detail = status or "The latest run's time could not be compared."
    detail += " Each run is compared with the one before, so a slow drift shows only in the chart."
    headline = f"No change found in {len(steps)} runs"
    return Statement("same", headline, detail, last.summary.id if found else None)
