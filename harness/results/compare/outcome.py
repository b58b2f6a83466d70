"""Defines the result of comparing two runs."""

from dataclasses import dataclass

from harness.core.rows import UNSUPPORTED_VERSION, Row
from harness.results.compare.differences import VersionChange
from harness.results.runs import Run

FALSE_ALARMS = 0.01  # the chance of any false alarm in a whole comparison, however many cases it has
# The obstacles that prevent two measured times from being compared.
OTHER_HARDWARE, OTHER_INPUTS, DISTURBED = UNLIKE_TIMES = ("other hardware", "other inputs", "disturbed timing")
CHANGES_BY_URGENCY = ("broke", "slower", "fixed", "faster", "added", "removed", "unclear", "same")


def is_unsupported(row: Row) -> bool:
    """Return whether the row was not run because torchderby does not support an installed version.

    Such a row says nothing about whether its compiler works.
    """
    return row.status == "unavailable" and row.cause == UNSUPPORTED_VERSION


@dataclass(frozen=True)
class Origin:
    """The ids of the two successive runs between which a change came, and the versions that differ between the runs."""

    before: str
    after: str
    versions: dict[str, VersionChange]
    torch_commits: VersionChange


@dataclass(frozen=True)
class Change:
    """How a case differs between two runs. Each ratio is the new time divided by the old time."""

    old: Row | None
    new: Row | None
    change: str  # a value from `CHANGES_BY_URGENCY`
    reason: str | None = None  # the new row's reason, or why the case has no verdict
    expected: bool = False  # whether the --expected file lists the new row's status as a known failure
    ratio: float | None = None  # the ratio after adjusting for the machine's speed
    ratio_low: float | None = None
    ratio_high: float | None = None
    raw_ratio: float | None = None  # the ratio as it was measured
    # The controls that adjusted `ratio`: "eager", "yardstick" (the control workload) or "eager and yardstick".
    control: str | None = None
    origin: Origin | None = None
    old_run: str | None = None  # the id of the run that `old` is from
    recipe_changed: bool = False  # whether the backend's recipe or the exporter's recipe changed

    @property
    def row(self) -> Row:
        """Return the new row, or the old row if the case was removed."""
        row = self.new or self.old
        assert row is not None
        return row

    @property
    def unsupported(self) -> Row | None:
        """Return the row whose unsupported version prevents a verdict on this case, or None if there is no such row."""
        if self.new and is_unsupported(self.new):
            return self.new
        if self.new and self.new.status == "ok" and self.old and is_unsupported(self.old):
            return self.old
        return None

    @property
    def regression(self) -> bool:
        """Return whether the case broke or became slower, and is not listed as a known failure."""
        return self.change in ("slower", "broke") and not self.expected

    @property
    def faulty(self) -> bool:
        """Return whether the new row is wrong or failed and is not a known failure, whatever the old row's status."""
        return self.new is not None and self.new.status in ("wrong", "failed") and not self.expected

    @property
    def finding(self) -> bool:
        """Return whether this change makes the comparison fail."""
        return self.regression or self.faulty


@dataclass(frozen=True)
class Comparison:
    """The changes in all cases between two runs, with what the reader needs to interpret them."""

    old: Run
    new: Run
    threshold: float  # the fraction by which a time must change to count as slower or faster
    status_only: bool  # whether only the statuses were compared, and not the times
    changes: list[Change]
    versions: dict[str, VersionChange]
    warnings: list[str]
    notes: list[str]
    obstacles: list[str]  # a short phrase for each reason why a status or a time could not be judged

    @property
    def failed(self) -> bool:
        return any(change.finding for change in self.changes)

    @property
    def exit_status(self) -> int:
        """Return 1 if the comparison failed, 3 if an obstacle kept it from judging something, and otherwise 0."""
        if self.failed:
            return 1
        return 3 if self.obstacles else 0
