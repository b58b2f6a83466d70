"""Output that the commands share: JSON on stdout, and warnings on stderr."""

import json
from pathlib import Path
from typing import Any

from rich.console import Console

from harness.core.paths import path_from
from harness.report import terminal
from harness.results.run_index import RunIndex

_LOG_WIDTH = 200


def table_console(stderr: bool = False) -> Console:
    """In a file or a pipe, a row stays on one line."""
    console = Console(stderr=stderr)
    return console if console.is_terminal else Console(stderr=stderr, width=_LOG_WIDTH)


def print_json(**content: Any) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def warn(message: str) -> None:
    Console(stderr=True).print(terminal.plain(f"torchderby: {message}"), soft_wrap=True)


def stored_runs(results: str) -> RunIndex:
    """The runs in this folder. One that cannot be read gets a warning."""
    return RunIndex(path_from(results), warn)


def short_path(path: Path) -> Path:
    """Relative to the working directory, if it is inside that."""
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
