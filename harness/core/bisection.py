"""The result of `bisect`, as it is stored in bisection.json."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class BisectionStep:
    """The result of testing a candidate.

    `side` is "good", "bad" or "skipped", and `version` is the version that the candidate's worker reported. If the
    candidate was timed, `looks` counts how often, and `ratio` is its time divided by that of the good end, with the
    confidence interval from `low` to `high`.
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
    """A search for the first bad candidate.

    `candidates` are in order from the good end to the bad end, and the first two `steps` test those ends. The other
    fields are None unless the ends differ. `change` is the step of `first_bad`, with its time divided by that of
    `last_good`.
    """

    candidates: list[str]
    steps: list[BisectionStep]
    last_good: str | None = None
    first_bad: str | None = None
    change: BisectionStep | None = None

    @property
    def skipped(self) -> list[str]:
        """Return the skipped candidates between `last_good` and `first_bad`. Any of them may be to blame."""
        if self.last_good is None or self.first_bad is None:
            return []
        return self.candidates[self.candidates.index(self.last_good) + 1 : self.candidates.index(self.first_bad)]
