"""What a run tells whoever is watching."""

import sys
from collections.abc import Sequence

from harness.core.rows import Row
from harness.results.runs import Run


class Progress:
    """Shows nothing but a wait. The command line overrides these."""

    def opened(self, run: Run) -> None:
        """From now on, results go into this run."""

    def preparing(self, label: str) -> None:
        """A short step begins, in which the input may still prove bad."""

    def stage(self, label: str, seconds_left: float | None = None) -> None:
        """A step begins. `seconds_left` is given only if such work has been timed already."""

    def begin_model(self, label: str, rows: Sequence[Row]) -> None:
        """These cases come next."""

    def step(self, row: Row, doing: str | None) -> None:
        """What is being done for one of them, or None if it waits. Any thread may call this."""

    def provisional(self, row: Row, latency_ms: float) -> None:
        """Its median call so far. This comes between rounds."""

    def waiting(self, message: str) -> None:
        """Why it must wait: another run has the machine, or something is being downloaded."""
        print(f"torchderby: {message}", file=sys.stderr)

    def tick(self) -> None:
        """Time has passed, and nothing is being timed."""

    def result(self, row: Row) -> None:
        """A row has its status or its time."""
