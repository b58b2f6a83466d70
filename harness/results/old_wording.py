"""Recovers the facts that runs before format 12 stored only in their sentences and their command line.

The patterns here match the wording of the releases that wrote those runs, so the patterns must not change. Only
`migrations` uses this module.
"""

import re
from collections.abc import Sequence
from typing import Any

from harness.core.arguments import Arguments
from harness.core.notes import Note

_SWITCHES = ("--quick", "--dynamic", "--end-to-end")  # the flags that took no value, apart from --json
_WORKER_FAILURES = ("The worker ", "It did not finish within ")  # a crash, a lack of memory or a time-out
_TIMING_WARNINGS = ("was busy", "still warming up")  # A colon after these words leads to figures, not to file names.
_BRACKETED = re.compile(r" ?\(.*\)", re.DOTALL)  # Notes quoted errors in brackets.
_EXCEPTION = re.compile(r"[A-Za-z_]\w*(?=: |$)")
_NAMED_INPUT = re.compile(r"^On (?!the example|(?:fresh|generated) input).*?(?=, (?:output|eager itself)|$)", re.DOTALL)


def arguments(command: Sequence[str]) -> Arguments:
    """Split a stored command line, which starts with the program and the verb, into its models and flags."""
    parsed = Arguments([], [])
    words = iter(command[2:])
    for word in words:
        flag, equals, value = word.partition("=")
        if not word.startswith("--"):
            parsed.models.append(word)
        elif equals:
            parsed.flags.append((flag, value))
        elif flag != "--json":
            parsed.flags.append((flag, None if flag in _SWITCHES else next(words, "")))
    return parsed


def public_reason(status: str, reason: str) -> str:
    """Return a row's reason without the errors that it quotes and without the names of the user's examples."""
    if status == "unavailable":
        return _BRACKETED.sub("", reason).partition(": ")[0]
    if status != "failed" or reason.startswith(_WORKER_FAILURES):
        return _NAMED_INPUT.sub("On your data", reason)
    exception = _EXCEPTION.match(reason)
    return f"It raised {exception[0]}." if exception else "The log has the error."


def public_note(note: str) -> str:
    """Return a row's note without the error that it quotes."""
    return _BRACKETED.sub("", note)


def warning(text: str, models: Sequence[dict[str, Any]]) -> Note:
    """Convert a stored warning to a note whose redacted form omits file names and quoted errors.

    A warning about a model could end with a list of file names, and a warning about a cluster could quote an error.
    `models` holds the entries of the run's plan, as run.json stores them.
    """
    for model in models:
        has_files = (model.get("pictures") or model["weights"]) != "synthetic" or model["weights"] == "own"
        start, colon, _ = text.removeprefix(f"{model['name']}: ").partition(": ")
        names_files = colon and (has_files or model.get("file")) and not start.endswith(_TIMING_WARNINGS)
        if text.startswith(f"{model['name']}: ") and names_files:
            return Note(text, redacted=f"{model['name']}: {start}.")
    return Note(text, _BRACKETED.sub("", text) if re.search(r"was lost \(|\) was left out", text) else None)


def has_stock_kernels(note: str | None) -> bool:
    """Return whether a TVM row from before format 11, which has no `recipe`, ran TVM's own kernels."""
    return "it has TVM's own scalar loops" in (note or "")
