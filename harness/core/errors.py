"""The project's exceptions, and helpers that word their messages."""

import difflib
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from harness.core.notes import Note

Stage = Literal["export", "compile", "load", "run", "verify"]
Symptom = Literal["error", "crash", "timeout", "out_of_memory"]

_CALL = "torchderby_call"  # the attribute of an exception that `in_call` sets
_MAX_REASON_CHARACTERS = 400
_MAX_TRACE_CHARACTERS = 200_000
_MAX_LISTED_NAMES = 5
_NO_MEMORY = re.compile(r"out of memory|(can't|cannot|failed to) allocate memory|bad_alloc|OutOfMemory", re.IGNORECASE)


class BadInput(ValueError):
    """An argument, model or weights file that cannot be used. The message names the cause."""


class CheckFailed(AssertionError):
    """Raised by `harness.check` when a backend fails, is wrong or cannot be verified.

    `rows` holds the results of all backends.
    """

    def __init__(self, message: str, rows: Any = None) -> None:
        super().__init__(message)
        self.rows = rows


class HarnessError(RuntimeError):
    """The machine or the cluster keeps a run from finishing. The message says what to do."""


class CannotRun(Exception):
    """Raised when a build shows that the backend does not support the request.

    The row's status is then `unavailable`, not `failed`.
    """

    def __init__(self, message: str, redacted: str | None = None) -> None:
        """Give `redacted` as well if the message quotes an error, as for a `Note`."""
        super().__init__(message)
        self.public_reason = redacted or message


class UnsupportedVersion(CannotRun):
    """A library lacks a private interface that we use."""


@dataclass(frozen=True)
class ErrorReport:
    """An exception in a form that a worker can send to the parent."""

    symptom: Symptom
    reason: str
    public_reason: str  # the reason without the exception's message, which may hold anything of the user's
    trace: str
    unavailable: bool = False  # whether the exception was a `CannotRun`
    unsupported: bool = False  # whether the exception was an `UnsupportedVersion`

    @staticmethod
    def of(error: BaseException) -> "ErrorReport":
        trace = "".join(traceback.format_exception(error))[:_MAX_TRACE_CHARACTERS]
        cause: BaseException | None = error
        while cause is not None:  # A compiler may have wrapped our exception in its own.
            if isinstance(cause, CannotRun):
                unsupported = isinstance(cause, UnsupportedVersion)
                return ErrorReport(
                    "error", one_line(cause), cause.public_reason, trace, unavailable=True, unsupported=unsupported
                )
            cause = cause.__context__
        out_of_memory = isinstance(error, MemoryError) or _NO_MEMORY.search(f"{type(error).__name__} {error}")
        symptom: Symptom = "out_of_memory" if out_of_memory else "error"
        name = type(error).__name__
        if isinstance(call := getattr(error, _CALL, None), Note):
            reason, public_reason = f"{call.text}, it raised {one_line(error)}", f"{call.public}, it raised {name}."
            return ErrorReport(symptom, reason, public_reason, trace)
        return ErrorReport(symptom, one_line(error), f"It raised {name}.", trace)

    def at(self, stage: Stage) -> "Failure":
        """Return this error as a `Failure` of the given stage."""
        failure = Failure(stage, self.symptom, self.reason, self.trace, self.public_reason)
        failure.unavailable = self.unavailable
        failure.unsupported = self.unsupported
        return failure


class Failure(Exception):
    """A stage that did not finish. When a backend fails, only its row is marked as failed, and the run continues."""

    def __init__(
        self, stage: Stage, symptom: Symptom, reason: str, trace: str | None = None, public_reason: str | None = None
    ) -> None:
        super().__init__(reason)
        self.stage = stage
        self.symptom = symptom
        self.reason = reason
        self.public_reason = public_reason or reason  # what a published page may show of the reason
        self.raised = trace is not None  # False if the worker died, hung or was stopped, and so left no traceback
        self.trace = trace or reason  # the whole traceback, or the reason if there is no traceback
        self.unavailable = False  # whether the cause was a `CannotRun`
        self.unsupported = False  # whether the cause was an `UnsupportedVersion`
        self.log: Path | None = None  # the log file of the worker that failed


def did_you_mean(name: str, valid_names: Iterable[str]) -> str | None:
    """Return "did you mean ...?" with the valid name closest to a misspelt `name`, or None if no name is close."""
    closest = difflib.get_close_matches(name.lower(), list(valid_names), n=1, cutoff=0.5)
    return f"did you mean {closest[0]!r}?" if closest else None


def first_few(names: Sequence[str]) -> str:
    """Join the first few names for a message, and say how many more there are."""
    listed = ", ".join(names[:_MAX_LISTED_NAMES])
    more = len(names) - _MAX_LISTED_NAMES
    return f"{listed} and {more} more" if more > 0 else listed


def strip_escapes(text: str) -> str:
    """Remove terminal escape sequences, such as colours, cursor movements and links."""
    if "\x1b" not in text:
        return text
    import wcwidth  # Every process imports this module, and few need wcwidth's large tables.

    return wcwidth.strip_sequences(text)


def unknown(noun: str, name: str, valid_names: Iterable[str]) -> BadInput:
    """Return the error for an unknown name, with the closest valid name as a hint.

    `noun` says what the name was meant to identify, such as "model".
    """
    question = did_you_mean(name, valid_names)
    hint = f": {question}" if question else "."
    return BadInput(f"unknown {noun} {name!r}{hint} 'torchderby list' shows all.")


@contextmanager
def in_call(description: Note) -> Iterator[None]:
    """Make the report of any error from this block begin with the description of an input, as in "On a.jpg"."""
    try:
        yield
    except Exception as error:
        setattr(error, _CALL, description)
        raise


def one_line(error: BaseException) -> str:
    """Return the first line of an exception's message, preceded by its type unless the exception is ours."""
    lines = [line.strip() for line in strip_escapes(str(error)).splitlines() if line.strip()]
    # A line that ends in a colon only introduces the next line, so both are kept.
    message = " ".join(lines[:2] if lines and lines[0].endswith(":") else lines[:1])
    if isinstance(error, BadInput | HarnessError | CannotRun):
        return message
    if len(message) > _MAX_REASON_CHARACTERS:
        message = message[:_MAX_REASON_CHARACTERS] + "..."
    return f"{type(error).__name__}: {message}" if message else type(error).__name__
