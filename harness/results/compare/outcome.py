"""Defines what a comparison of two runs takes, and what it concludes."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from harness.core.conclusion import Conclusion
from harness.core.rows import UNSUPPORTED_VERSION, Row
from harness.results.compare.differences import VersionChange
from harness.results.compare.expected import Expected
from harness.results.runs import Run

FALSE_ALARMS = 0.01  # the chance of any false alarm in a whole comparison, however many cases it has
CHANGES_BY_URGENCY = ("broke", "slower", "fixed", "faster", "added", "removed", "unclear", "same")
# The obstacles that can keep a single case from passing, although it was not shown to be worse.
OTHER_HARDWARE = "other hardware"
OTHER_INPUTS = "other inputs"
OTHER_BACKEND = "another definition of eager"
DISTURBED = "disturbed timing"
TOO_WIDE = "intervals too wide"
MISSING = "a case is missing"
UNSUPPORTED = "a version that torchderby does not support"

Key = tuple[str, str]  # a row's case and machine


@dataclass(frozen=True)
class Rules:
    """What the user asks of a comparison."""

    threshold: float = 0.05  # the fraction by which a time must change to count as slower or faster
    expected: Expected = field(default_factory=Expected)
    statuses_only: bool = False


@dataclass(frozen=True)
class OldRuns:
    """The runs that a new run is compared with. Each case is compared with `main`, unless `by_case` has it."""

    main: Run
    by_case: Mapping[Key, Run] = field(default_factory=dict)
    # The cases that the new run should have and lacks. None stands for all those of `main` that it lacks.
    absent: Mapping[Key, Run] | None = None
    mended: Collection[Key] = ()  # the cases that were not ok in a run after their old run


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
    obstacle: str | None = None  # a short form of the reason, if the case must not pass without a verdict
    expected: bool = False  # whether the --expected file lists the new status, or accepts the new time or the removal
    ratio: float | None = None  # the ratio after adjusting for the machine's speed
    ratio_low: float | None = None  # the ends of the ratio's 95% confidence interval
    ratio_high: float | None = None
    raw_ratio: float | None = None  # the ratio as it was measured
    # The controls that adjusted `ratio`: "eager", "yardstick" (the control workload) or "eager and yardstick".
    control: str | None = None
    origin: Origin | None = None
    old_run: str | None = None  # the id of the run that `old` is from
    recipe_changed: bool = False  # whether the backend's recipe or the exporter's recipe changed
    is_control: bool = False  # whether this is eager, and its time is the only measure of the machine's speed

    @property
    def row(self) -> Row:
        """Return the new row, or the old row if the case was removed."""
        row = self.new or self.old
        assert row is not None
        return row

    @property
    def key(self) -> Key:
        return self.row.case, self.row.machine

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
    def conclusion(self) -> Conclusion:
        """Return whether the case was shown to be no worse than before."""
        if self.regression or self.faulty:
            return Conclusion.FAILED
        return Conclusion.UNKNOWN if self.obstacle and not self.expected else Conclusion.PASSED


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
    run_obstacles: list[str]  # a short phrase for each reason why the runs as a whole could not be judged

    @property
    def conclusion(self) -> Conclusion:
        """Return whether every case was shown to be no worse than before."""
        of_runs = Conclusion.UNKNOWN if self.run_obstacles else Conclusion.PASSED
        return Conclusion.of_all([of_runs, *(change.conclusion for change in self.changes)])

    @property
    def obstacles(self) -> list[str]:
        """Return a short phrase for each reason why a status or a time could not be judged."""
        of_cases = (change.obstacle for change in self.changes if change.conclusion is Conclusion.UNKNOWN)
        return list(dict.fromkeys([*self.run_obstacles, *filter(None, of_cases)]))

    def is_above_threshold(self, change: Change) -> bool:
        """Return whether the case's time seems to have risen too far, however unsure that is, and is not accepted."""
        return change.ratio is not None and change.ratio > 1 + self.threshold and not change.expected
