"""The callbacks through which a run reports its progress."""

import sys
from collections.abc import Sequence

from harness.core.rows import Row
from harness.core.tuning import Attempt
from harness.results.runs import Run


class Progress:
    """Receives a run's progress. This base class prints only the reasons for waiting; subclasses show the rest."""

    def opened(self, run: Run) -> None:
        """Report the stored run to which all further results are written."""

    def preparing(self, label: str) -> None:
        """Report the start of a short early step, in which the user's input may still be rejected."""

    def stage(self, label: str, seconds_left: float | None = None) -> None:
        """Report the start of a step. `seconds_left` is an estimate, given only if similar work has been timed."""

    def begin_model(self, label: str, rows: Sequence[Row]) -> None:
        """Report that work on a model begins. `label` is its heading, and `rows` are the rows of its cases."""

    def step(self, row: Row, doing: str | None) -> None:
        """Report what is being done for a case, or None if the case is waiting. Any thread may call this method."""

    def provisional(self, row: Row, latency_ms: float) -> None:
        """Report a case's median latency so far. This method is called between rounds of timing."""

    def waiting(self, message: str) -> None:
        """Report why the run is delayed, for example by a download or by another run that is using the machine."""
        print(f"torchderby: {message}", file=sys.stderr)

    def tick(self) -> None:
        """Let the display refresh. This method is called regularly, but never while a call is being timed."""

    def attempted(self, number: int, attempt: Attempt) -> None:
        """Report that `tune` has built and judged a candidate. The attempts are numbered from 1."""

    def result(self, row: Row) -> None:
        """Report that a row has received its status or its times."""
