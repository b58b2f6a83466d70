"""The three answers that any check can give, and the one rule by which several answers make a single answer."""

from collections.abc import Iterable
from enum import StrEnum


class Conclusion(StrEnum):
    """Whether a check passed. The terminal, the exit status, the Markdown and the pages all show the same value."""

    PASSED = "passed"
    FAILED = "failed"
    UNKNOWN = "unknown"  # the evidence allows neither of the other answers

    @staticmethod
    def of_all(parts: Iterable["Conclusion"]) -> "Conclusion":
        """Return FAILED if any part failed, and otherwise UNKNOWN if any part is unknown, and otherwise PASSED."""
        distinct = set(parts)
        return next(
            (worst for worst in (Conclusion.FAILED, Conclusion.UNKNOWN) if worst in distinct), Conclusion.PASSED
        )

    @property
    def exit_status(self) -> int:
        return {Conclusion.PASSED: 0, Conclusion.FAILED: 1, Conclusion.UNKNOWN: 3}[self]
