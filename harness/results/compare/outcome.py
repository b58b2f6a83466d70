"""The result of comparing two runs."""

from dataclasses import dataclass

from harness.core.rows import UNSUPPORTED_VERSION, Row
from harness.results.compare.differences import VersionChange
from harness.results.runs import Run

FALSE_ALARMS = 0.01  # for a whole comparison, however many cases it has
OTHER_HARDWARE, OTHER_INPUTS, DISTURBED = UNLIKE_TIMES = ("other hardware", "other inputs", "disturbed timing")
KINDS = ("broke", "slower", "fixed", "faster", "added", "removed", "unclear", "same")  # the most urgent first


def is_unsupported(row: Row) -> bool:
    """Whether the row was not run because torchderby lacks support for a version. That says nothing of its compiler."""
    return row.status == "unavailable" and row.cause == UNSUPPORTED_VERSION


@dataclass(frozen=True)
class Origin:
    """The two successive runs between which a change came, and the versions that differ between those."""

    before: str
    after: str
    versions: dict[str, VersionChange]
    torch_commits: VersionChange


@dataclass(frozen=True)
class Change:
    """The ratios are the new time over the old. `raw_ratio` is as measured; the rest are adjusted by `control`."""

    old: Row | None
    new: Row | None
    change: str
    reason: str | None = None
    expected: bool = False
    ratio: float | None = None
    ratio_low: float | None = None
    ratio_high: float | None = None
    raw_ratio: float | None = None
    control: str | None = None
    origin: Origin | None = None
    old_run: str | None = None  # the id of the run that `old` is from
    recipe_changed: bool = False  # the backend's recipe or the exporter's

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row is not None
        return row

    @property
    def unsupported(self) -> Row | None:
        """The row whose unsupported version keeps this case from being judged, if any."""
        if self.new and is_unsupported(self.new):
            return self.new
        if self.new and self.new.status == "ok" and self.old and is_unsupported(self.old):
            return self.old
        return None

    @property
    def regression(self) -> bool:
        return self.change in ("slower", "broke") and not self.expected

    @property
    def faulty(self) -> bool:
        """Whether the new row is wrong or failed and is not listed as known, whatever the old one was."""
        return self.new is not None and self.new.status in ("wrong", "failed") and not self.expected

    @property
    def finding(self) -> bool:
        return self.regression or self.faulty


@dataclass(frozen=True)
class Comparison:
    """`obstacles` say why something that the gate must judge could not be."""

    old: Run
    new: Run
    threshold: float
    status_only: bool
    changes: list[Change]
    versions: dict[str, VersionChange]
    warnings: list[str]
    notes: list[str]
    obstacles: list[str]

    @property
    def failed(self) -> bool:
        return any(change.finding for change in self.changes)

    @property
    def exit_status(self) -> int:
        if self.failed:
            return 1
        return 3 if self.obstacles else 0
