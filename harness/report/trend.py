"""Summarises a case's history in words, from the verdicts that `compare` gave to its runs."""

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import NamedTuple

from harness.core.conclusion import Conclusion
from harness.report import cells, changes
from harness.results.compare.outcome import Change, Comparison
from harness.results.history import HistoryStep


class CaseChange(NamedTuple):
    """How a case in one run compares with its last good time. The site caches it as JSON."""

    change: str = "added"  # the verdict, such as "slower"
    conclusion: str = Conclusion.UNKNOWN
    time: str | None = None  # the change in time with its interval, if the times were compared
    obstacle: str | None = None
    expected: bool = False
    is_above_threshold: bool = False

    @staticmethod
    def of(change: Change, comparison: Comparison) -> "CaseChange":
        time = None if change.ratio is None else changes.interval(change)
        is_above_threshold = comparison.is_above_threshold(change)
        return CaseChange(change.change, change.conclusion, time, change.obstacle, change.expected, is_above_threshold)


class Statement(NamedTuple):
    """The summary at the top of a case's history page."""

    change: str  # the verdict, which sets the colour
    headline: str
    detail: str
    run: str | None = None  # the id of the run whose comparison page supports the statement
    time: str | None = None  # for a case that is still slower, its last measured change in time


class _Run(NamedTuple):
    step: HistoryStep
    change: CaseChange

    @property
    def id(self) -> str:
        return self.step.summary.id

    @property
    def date(self) -> str:
        return cells.when(self.step.summary.started)

    @property
    def is_good(self) -> bool:
        """Return whether later runs are compared with this run's time."""
        return self.step.adjusted is not None and not self.change.is_above_threshold

    @property
    def upgrades(self) -> str:
        return f" That run was the first with {cells.upgrades(self.step.upgrades)}." if self.step.upgrades else ""


def _not_ok(runs: Sequence[_Run]) -> Statement:
    """Describe a case whose latest status is not ok."""
    status = runs[-1].step.point.status
    verdict = "broke" if runs[-1].change.conclusion == Conclusion.FAILED or status in ("wrong", "failed") else "unclear"
    since = list(takewhile(lambda run: run.step.point.status != "ok", reversed(runs)))
    if len(since) == len(runs):
        headline = f"Not ok in any of {len(runs)} runs" if runs[1:] else "Not ok in its only run"
        return Statement(verdict, headline, f"Its status is {status}, so it has no time to compare.")
    first = since[-1]
    return Statement(verdict, f"Broke on {first.date}", f"Its status is {status}.{first.upgrades}", first.id)


def _still_slower(runs: Sequence[_Run]) -> Statement | None:
    """Describe a slowdown after which no run had a good time, or return None if there is no such slowdown."""
    since_good = list(takewhile(lambda run: not run.is_good, reversed(runs)))[::-1]
    if not (slower := [run for run in since_good if run.change.change == "slower"]):
        return None
    first, last = slower[0], slower[-1]
    detail = f"Its time changed by {first.change.time}.{first.upgrades}"
    if last is not first:
        detail += f" On {last.date} it was {last.change.time} from its last good time."
    detail += " It stays slower until that is mended, or accepted with --expected."
    return Statement("slower", f"Got slower on {first.date}", detail, first.id, last.change.time)


def _last_event(runs: Sequence[_Run]) -> Statement | None:
    """Describe the last change in a case that now passes, or return None if it had no change."""
    for index in reversed(range(1, len(runs))):
        run = runs[index]
        if run.change.expected and run.change.time:
            headline = "A new time was accepted"
        elif run.change.change == "faster":
            headline = "Got faster"
        elif run.change.change == "fixed":
            headline = "Was fixed"
        elif run.is_good and _still_slower(runs[:index]):
            headline = "A slowdown ended"
        else:
            continue
        detail = f"Its time was {run.change.time} from its last good time." if run.change.time else "Its status was ok."
        later = " The latest run was no slower than its last good time." if run is not runs[-1] else ""
        return Statement("fixed", f"{headline} on {run.date}", detail + run.upgrades + later, run.id)
    return None


def _unchanged(runs: Sequence[_Run]) -> Statement:
    """Describe a case that passes, and in which no change was ever found."""
    latest = runs[-1]
    if not latest.change.time:
        return Statement("unclear", "Not judged", "It is the only measure of this machine's speed.", latest.id)
    unclear = sum(run.change.change != "same" for run in runs[1:])
    detail = f"In the latest run its time changed by {latest.change.time}."
    if not unclear:
        headline = f"No change found in {len(runs)} runs"
    else:
        headline = "No change in the latest run" if latest.change.change == "same" else "Not slower in the latest run"
        detail += f" {unclear} of its {cells.count(len(runs) - 1, 'comparison')} could not rule out a change."
    detail += " Each run is compared with the last good time, so look at the chart for a slow drift."
    return Statement("same", headline, detail, latest.id)


def statement(steps: Sequence[HistoryStep], change_by_run: Mapping[str, CaseChange]) -> Statement:
    """Say how the case stands after its latest run. `steps` are ordered oldest first."""
    runs = [_Run(step, change_by_run.get(step.summary.id, CaseChange())) for step in steps]
    latest = runs[-1]
    if latest.step.point.status != "ok":
        return _not_ok(runs)
    if len(runs) == 1:
        return Statement("unclear", "One run so far", "This machine has no other run to compare it with.")
    if slowdown := _still_slower(runs):
        return slowdown
    if latest.change.conclusion != Conclusion.PASSED:
        detail = f"The latest run has no verdict ({latest.change.obstacle or 'nothing to compare it with'})."
        if latest.change.time:
            detail += f" Its time changed by {latest.change.time}."
        if disturbed := sum(step.point.is_disturbed for step in steps):
            detail += f" The timing was disturbed in {disturbed} of its {len(steps)} runs."
        return Statement("unclear", "Could not tell", detail, latest.id if latest.id in change_by_run else None)
    return _last_event(runs) or _unchanged(runs)
