"""Summarises a case's history in words, from the verdicts that `compare` gave to successive runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from harness.report import cells, changes
from harness.results.compare.outcome import Change
from harness.results.history import HistoryStep

# The start of a headline, for each verdict that counts as a change.
_HEADLINES = {"slower": "Got slower", "faster": "Got faster", "broke": "Broke", "fixed": "Was fixed"}


class CaseChange(NamedTuple):
    """How a case changed since the previous run. The site caches it as JSON."""

    change: str  # the verdict, such as "slower"
    time: str | None  # the change in time with its interval, if the times were compared

    @staticmethod
    def of(change: Change) -> "CaseChange":
        return CaseChange(change.change, None if change.ratio is None else changes.interval(change))


class Statement(NamedTuple):
    """The summary at the top of a case's history page."""

    change: str  # the verdict, which sets the colour
    headline: str
    detail: str
    run: str | None = None  # the id of the run whose comparison page supports the statement


def _describe_change(step: HistoryStep, change: CaseChange, later_runs: int) -> Statement:
    detail = f"Its time changed by {change.time}." if change.time else f"Its status became {step.point.status}."
    if step.upgrades:
        detail += f" That run was the first with {cells.upgrades(step.upgrades)}."
    if later_runs:
        detail += f" No change was found in the {cells.count(later_runs, 'run')} since."
    headline = f"{_HEADLINES[change.change]} on {step.summary.started[:10]}"
    return Statement(change.change, headline, detail, step.summary.id)


def statement(steps: Sequence[HistoryStep], change_by_run: Mapping[str, CaseChange]) -> Statement:
    """Describe the case's most recent change, or say that it had none. `steps` are ordered oldest first."""
    latest = steps[-1]
    status = "" if latest.point.status == "ok" else f"Its status is {latest.point.status}. "
    if len(steps) == 1:
        return Statement("same", "One run so far", f"{status}This machine has no other run to compare it with.")
    for later_runs, step in enumerate(reversed(steps[1:])):
        if (change := change_by_run.get(step.summary.id)) and change.change in _HEADLINES:
            return _describe_change(step, change, later_runs)
    change = change_by_run.get(latest.summary.id)
    if change and change.time:
        detail = f"In the latest run its time changed by {change.time}, and the verdict is “{change.change}”."
    else:
        detail = status or "The latest run's time could not be compared."
    detail += " Each run is compared only with the previous run, so look at the chart for a slow drift."
    headline = f"No change found in {len(steps)} runs"
    return Statement("same", headline, detail, latest.summary.id if change else None)
