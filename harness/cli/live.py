"""Show a run's progress on stderr, as a live table in a terminal and as plain lines in a file or a pipe."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from harness.core.rows import Row
from harness.core.tuning import Attempt
from harness.report import cells, terminal, tuning
from harness.runner.progress import Progress

_REDRAW_S = 1.0


def _duration(seconds: float) -> str:
    """Format an estimated duration, rounded to 5 seconds or to whole minutes."""
    return f"{seconds / 60:.0f} min" if seconds >= 90 else f"{max(5, 5 * round(seconds / 5))} s"


def _detail(row: Row) -> str:
    """Return the text that follows a row's status: its time, its reason, its build time or its numerical error."""
    if row.latency_ms is not None:
        return f"{cells.figure(row.latency_ms)} ms, {cells.speedup(row)}"
    if row.reason:
        return row.reason
    if row.status == "built":
        return f"in {cells.build(row)} s"
    return f"error {cells.error(row)}{', cached build' if row.cached else ''}"


@dataclass
class _Line:
    """A case's line in the live table."""

    label: str
    state: Text
    started_at: float | None = None  # when the case's current step began, by `time.monotonic`
    time: str = ""


class LiveProgress(Progress):
    """Prints the progress of a run. Use it as a context manager, which starts and stops the live table."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(stderr=True)
        # Automatic refresh is off, because its thread would compete with the calls that are being timed.
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._heading = ""
        self._drawn_at = time.monotonic()
        self._title = ""  # the title of the model that the table shows
        self._ends_at: float | None = None  # when the current stage is expected to end, by `time.monotonic`
        self._lines: dict[str, _Line] = {}  # by case
        self._ahead: dict[str, _Line] = {}  # the cases of later models, which are shown only while they are worked on

    def __enter__(self) -> Self:
        if self._console.is_interactive:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._live.stop()

    def _headline(self) -> Text:
        left_s = self._ends_at - time.monotonic() if self._ends_at else 0
        return terminal.plain(self._heading + (f" (about {_duration(left_s)} left)" if left_s > 0 else ""), "dim")

    def _table(self) -> Table:
        table = Table.grid(padding=(0, 2))
        for justify in ("left", "left", "right"):
            table.add_column(justify=justify, no_wrap=True)
        for line in [*self._lines.values(), *(line for line in list(self._ahead.values()) if line.started_at)]:
            spent_s = time.monotonic() - line.started_at if line.started_at else 0
            state = line.state + f", {spent_s:.0f} s" if spent_s >= 1 else line.state
            table.add_row(terminal.plain(f"  {line.label}"), state, line.time)
        return table

    def _draw(self) -> None:
        if self._live.is_started:
            self._drawn_at = time.monotonic()
            self._live.update(Group(self._headline(), self._table()), refresh=True)

    def _log(self, line: Text) -> None:
        """Print a plain line, unless the live table is being shown."""
        if not self._live.is_started:
            self._console.print(line, soft_wrap=True)

    def preparing(self, label: str) -> None:
        self._heading = label
        self._ends_at = None
        self._draw()

    def stage(self, label: str, seconds_left: float | None = None) -> None:
        self._heading = label
        self._ends_at = time.monotonic() + seconds_left if seconds_left else None
        self._draw()
        self._log(self._headline())

    def begin_model(self, label: str, rows: Sequence[Row]) -> None:
        if self._live.is_started and self._lines:
            # Keep the previous model's table on the screen, because the final summary may be hours away.
            self._console.print(terminal.plain(self._title), self._table())
        self._title = rows[0].title
        self._ahead = {}
        self._lines = {row.case: _Line(row.label, Text("waiting", "dim")) for row in rows}
        self.preparing(label)
        if label != rows[0].title:  # the title alone is not logged, because the next line starts with it
            self._log(self._headline())

    def step(self, row: Row, doing: str | None) -> None:
        line = _Line(row.label, Text(doing or "waiting", "" if doing else "dim"), time.monotonic() if doing else None)
        if row.title == self._title:
            self._lines[row.case] = line
        else:  # The case of a later model is being built ahead.
            self._ahead[row.case] = replace(line, label=f"{row.title} on {row.label}")
        if doing:
            self._log(terminal.plain(f"{row.title} on {row.label}: {doing}", "dim"))
        self._draw()

    def provisional(self, row: Row, latency_ms: float) -> None:
        self._lines[row.case].time = f"{cells.figure(latency_ms)} ms so far"

    def waiting(self, message: str) -> None:
        self._console.print(terminal.plain(message, "yellow"), soft_wrap=True)

    def tick(self) -> None:
        if time.monotonic() - self._drawn_at >= _REDRAW_S:
            self._draw()

    def attempted(self, number: int, attempt: Attempt) -> None:
        self._console.print(terminal.plain(tuning.progress_line(number, attempt)), soft_wrap=True)

    def result(self, row: Row) -> None:
        name = terminal.plain(f"{row.title} on {row.label}: ")
        line = Text.assemble(name, terminal.status(row), terminal.plain(f", {_detail(row)}"))
        if row.case not in self._lines:  # the case ran on a cluster, and such runs have no live table
            self._console.print(line, soft_wrap=True)
            return
        time_text = "" if row.latency_ms is None else _detail(row)
        self._lines[row.case] = _Line(row.label, terminal.status(row), time=time_text)
        self._draw()
        self._log(line)
