"""What can go wrong, and how to say it in one line."""

import difflib
import re
import traceback
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

Stage = Literal["export", "compile", "load", "run", "verify"]
Symptom = Literal["error", "crash", "timeout", "out_of_memory"]

_LONGEST_REASON = 400
_LONGEST_TRACE = 200_000
_MOST_NAMED = 5
_NO_MEMORY = re.compile(r"out of memory|(can't|cannot|failed to) allocate memory|bad_alloc|OutOfMemory", re.IGNORECASE)


class BadInput(ValueError):
    """An argument, model or weights file that cannot be used. The message names the cause."""


class CheckFailed(AssertionError):
    """`harness.check` found a backend that fails, is wrong or cannot be verified. `rows` has all the results."""

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows


class HarnessError(RuntimeError):
    """The machine or the cluster keeps a run from finishing. The message says what to do."""


class CannotRun(Exception):
    """A build has shown that the backend does not offer what was asked for. The row is `unavailable`, not `failed`."""


class UnsupportedVersion(CannotRun):
    """A library lacks a private interface that we use."""


@dataclass(frozen=True)
class ErrorReport:
    """An exception, as it travels from a worker. `unavailable` marks a `CannotRun`, and `unsupported` its subclass."""

    symptom: Symptom
    reason: str
    trace: str
    unavailable: bool = False
    unsupported: bool = False

    @staticmethod
    def of(error: BaseException) -> "ErrorReport":
        trace = "".join(traceback.format_exception(error))[:_LONGEST_TRACE]
        cause: BaseException | None = error
        while cause is not None:  # a compiler may have wrapped it
            if isinstance(cause, CannotRun):
                unsupported = isinstance(cause, UnsupportedVersion)
                return ErrorReport("error", one_line(cause), trace, unavailable=True, unsupported=unsupported)
            cause = cause.__context__
        exhausted = isinstance(error, MemoryError) or _NO_MEMORY.search(f"{type(error).__name__} {error}")
        return ErrorReport("out_of_memory" if exhausted else "error", one_line(error), trace)

    def at(self, stage: Stage) -> "Failure":
        failure = Failure(stage, self.symptom, self.reason, self.trace)
        failure.unavailable = self.unavailable
        failure.unsupported = self.unsupported
        return failure


class Failure(Exception):
    """A stage that did not finish. For a backend this is a result, and costs one row."""

    def __init__(self, stage: Stage, symptom: Symptom, reason: str, trace: str | None = None) -> None:
        super().__init__(reason)
        self.stage = stage
        self.symptom = symptom
        self.reason = reason
        self.trace = trace or reason  # the whole traceback, if there is one
        self.unavailable = False  # it is a `CannotRun`
        self.unsupported = False  # it is an `UnsupportedVersion`
        self.log: Path | None = None  # of the worker that failed


def did_you_mean(name: str, known: Iterable[str]) -> str | None:
    """The question to ask about a misspelt name, if one of `known` is close to it."""
    close = difflib.get_close_matches(name.lower(), list(known), n=1, cutoff=0.5)
    return f"did you mean {close[0]!r}?" if close else None


def first_few(names: Sequence[str]) -> str:
    """A list for a message: the first names, and how many more there are."""
    listed, more = ", ".join(names[:_MOST_NAMED]), len(names) - _MOST_NAMED
    return f"{listed} and {more} more" if more > 0 else listed


def strip_colour(text: str) -> str:
    """Remove terminal escape sequences, such as colours, cursor movements and links."""
    if "\x1b" not in text:
        return text
    import wcwidth  # Every process imports this module, and few need wcwidth's large tables.

    return wcwidth.strip_sequences(text)


def unknown(kind: str, name: str, known: Iterable[str]) -> BadInput:
    """The error for a name that is not among `known`, with the nearest one that is."""
    question = did_you_mean(name, known)
    hint = f": {question}" if question else "."
    return BadInput(f"unknown {kind} {name!r}{hint} 'torchderby list' shows all.")


def one_line(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    lines = [line.strip() for line in strip_colour(str(error)).splitlines() if line.strip()]
    # A line that ends in a colon only introduces the next.
    message = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    if isinstance(error, BadInput | HarnessError | CannotRun):
        return message
    if len(message) > _LONGEST_REASON:
        message = message[:_LONGEST_REASON] + "..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
