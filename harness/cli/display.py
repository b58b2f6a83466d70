"""Output functions that the commands share. JSON goes to stdout, and warnings go to stderr."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console

from harness.core.paths import path_from
from harness.report import terminal
from harness.results.run_index import RunIndex

_LOG_WIDTH = 200  # characters in a line, when the output is not a terminal


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Leave a closed pipe to `main`. rich itself would exit with 1, which means that a check failed."""
        raise BrokenPipeError


def table_console(stderr: bool = False) -> Console:
    """Return a console for tables. For a file or a pipe, the console is wide enough that table rows do not wrap."""
    console = _Console(stderr=stderr)
    return console if console.is_terminal else _Console(stderr=stderr, width=_LOG_WIDTH)


def print_json(**content: Any) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def warn(message: str) -> None:
    Console(stderr=True).print(terminal.plain(f"torchderby: {message}"), soft_wrap=True)


def stored_runs(results: str) -> RunIndex:
    """Return an index of the runs in the folder `results`. The index warns about each run that it cannot read."""
    return RunIndex(path_from(results), warn)


def short_path(path: Path) -> Path:
    """Return the path relative to the working directory, or unchanged if it lies outside that directory."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
