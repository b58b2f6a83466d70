"""What `bisect` found. It is stored as bisection.json."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BisectionStep:
    """One candidate, whose `side` is good, bad or skipped. `version` is what its worker reported.

    If it was timed, in that many `looks`, `ratio` is its time over the good end's.
    """

    candidate: str
    version: str | None
    side: str
    status: str
    reason: str | None
    looks: int = 0
    ratio: float | None = None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, kw_only=True)
class Bisection:
    """`candidates` run from the good end to the bad, and `steps` begin with those two.

    The rest is None unless the ends differ. `change` is the step of `first_bad`, with its time over `last_good`'s.
    """

    candidates: list[str]
    steps: list[BisectionStep]
    last_good: str | None = None
    first_bad: str | None = None
    change: BisectionStep | None = None

    @property
    def skipped(self) -> list[str]:
        """The candidates between the two that were found, any of which may be the first bad one."""
        if self.last_good is None or self.first_bad is None:
            return []
        return self.candidates[self.candidates.index(self.last_good) + 1 : self.candidates.index(self.first_bad)]
