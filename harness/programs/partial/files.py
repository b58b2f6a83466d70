"""The files in which a search records its progress and its result. The parent reads them too, so no torch is used."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core import records
from harness.core.errors import Failure
from harness.core.notes import Note
from harness.core.parts import PartResult

PARTS = "parts.json"  # the `swapping.Part` of each compiled part
_REPORT = "report.json"
_CURRENT = "current.txt"  # While the backend's own code runs, this file names the candidate that it works on.
_ABANDONED = "abandoned.json"
_MAX_ABANDONED = 12  # A backend that crashes or hangs on this many modules has failed.


@dataclass(frozen=True)
class Report:
    parts: list[PartResult]
    compiled_share: float
    save_refusal: str | None

    def write(self, folder: Path) -> None:
        (folder / _REPORT).write_text(records.dumps(self))

    @staticmethod
    def read(folder: Path) -> "Report":
        return records.parse(Report, json.loads((folder / _REPORT).read_bytes()))


def row_fields(folder: Path) -> dict[str, Any]:
    report = Report.read(folder)
    return {"parts": report.parts, "compiled_share": report.compiled_share}


@contextmanager
def working_on(folder: Path, key: str) -> Iterator[None]:
    """Leave the candidate's key in the build's folder during the block, in case the worker does not survive it."""
    (folder / _CURRENT).write_text(key)
    try:
        yield
    finally:
        (folder / _CURRENT).unlink()


def abandoned(folder: Path) -> dict[str, Note]:
    """Return how each candidate that ended an earlier worker did so, by the candidate's key."""
    file = folder / _ABANDONED
    return {key: Note(**note) for key, note in json.loads(file.read_bytes()).items()} if file.exists() else {}


def abandon_current(folder: Path, failure: Failure) -> bool:
    """Blame the end of the worker on the candidate that it was working on. Return whether the search can go on."""
    earlier = abandoned(folder)
    if not (folder / _CURRENT).exists() or len(earlier) >= _MAX_ABANDONED:
        return False
    latest = {(folder / _CURRENT).read_text(): Note(failure.reason, failure.public_reason)}
    (folder / _ABANDONED).write_text(records.dumps(earlier | latest))
    (folder / _CURRENT).unlink()
    return True
