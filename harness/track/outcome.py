"""The nouns of a comparison."""

from dataclasses import dataclass

from harness.core.rows import Row
from harness.store.runs import Run
from harness.track.differences import Pair

FALSE_ALARMS = 0.01  # for a whole comparison, however many cases it has
KINDS = ("broke", "slower", "fixed", "faster", "added", "removed", "unclear", "same")  # the most urgent first


@dataclass(frozen=True)
class Origin:
    """The two successive runs between which a change came, and the versions that differ between those."""

    before: str
    after: str
    versions: dict[str, Pair]
    torch_commits: Pair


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

    @property
    def row(self) -> Row:
        row = self.new or self.old
        assert row is not None
        return row

    @property
    def finding(self) -> bool:
        return self.change in ("slower", "broke") and not self.expected


@dataclass(frozen=True)
class Comparison:
    old: Run
    new: Run
    threshold: float
    status_only: bool
    changes: list[Change]
    versions: dict[str, Pair]
    warnings: list[str]
    notes: list[str]

    @property
    def failed(self) -> bool:
        return any(change.finding for change in self.changes)
