"""Texts and labels from .txt, CSV and JSONL files, as people save them."""

import csv
import io
import json
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core import text_files
from harness.core.errors import BadInput, first_few, one_line

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
# The names that a column of each kind may have.
COLUMNS = {
    "text": ("text", "texts", "sentence", "sentences", "review", "content", "prompt", "query", "document", "input"),
    "label": ("label", "labels", "class", "target", "category", "sentiment", "y"),
    "file": ("file", "filename", "filepath", "path", "image", "picture", "audio"),
}
_HEADER_WITHIN = 20  # rows; a title may stand above it
_DELIMITERS = ",;\t|"


def read_text(path: Path) -> str:
    try:
        return text_files.decode(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def lines(path: Path) -> dict[int, str]:
    """Those that are not blank, by their number."""
    numbered = enumerate(io.StringIO(read_text(path), newline=None), 1)
    return {number: line.strip() for number, line in numbered if line.strip()}


def _kind_of(heading: str) -> str | None:
    plain = re.sub(r"[\s_-]+", "", heading).casefold()
    return next((kind for kind, names in COLUMNS.items() if plain in names), None)


@dataclass(frozen=True)
class Table:
    """`rows` are by the number of their first line. A value that is missing is ""."""

    path: Path
    headings: list[str]
    rows: dict[int, dict[str, str]]

    def has(self, kind: str) -> bool:
        return kind in map(_kind_of, self.headings)

    def column(self, kind: str) -> dict[int, str]:
        """The values of its one column of this kind."""
        found = [heading for heading in self.headings if _kind_of(heading) == kind]
        if len(found) > 1:
            raise BadInput(f"the {kind}s of {self.path} may be {' or '.join(map(repr, found))}; rename all but one")
        if not found:
            raise _no_column(self.path, self.headings, repr(kind))
        return {number: row.get(found[0], "") for number, row in self.rows.items()}


def _no_column(path: Path, headings: Sequence[str], wanted: str) -> BadInput:
    return BadInput(
        f"{path} has no column {wanted}, only {first_few([repr(one[:40]) for one in headings])}; name one so"
    )


def _records(text: str, delimiter: str, path: Path, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """With `strict`, a quote that is left open is refused. Otherwise it would swallow the rows after it."""
    source, start = io.StringIO(text, newline=None), 1
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for record in reader:
            if any(cell.strip() for cell in record):
                yield start, [cell.strip() for cell in record]
            start = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"cannot read {path} from line {start} on: {error}; is a quote left open?") from error


def _header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """The delimiter, line and cells of the row that names the most known columns. The first such row counts."""
    head = "\n".join(text.splitlines()[:_HEADER_WITHIN])
    rows = [(delimiter, *record) for delimiter in _DELIMITERS for record in _records(head, delimiter, path)]
    if not rows:
        raise BadInput(f"{path} is empty")
    best = max(rows, key=lambda row: (len(set(filter(None, map(_kind_of, row[2])))), -row[1]))
    if not any(map(_kind_of, best[2])):
        raise _no_column(path, best[2], "'text', 'file' or 'label'")
    return best


def _from_csv(path: Path) -> Table:
    text = read_text(path)
    delimiter, first, headings = _header(text, path)
    rows = {}
    for number, cells in _records(text, delimiter, path, strict=True):
        if number <= first or cells == headings:
            continue
        if any(cells[len(headings) :]):
            raise BadInput(
                f"{path}, line {number}, has {len(cells)} cells for {len(headings)} columns; "
                f"put quotes around a text that holds {delimiter!r}"
            )
        rows[number] = dict(zip(headings, cells, strict=False))
    return Table(path, list(filter(None, headings)), rows)


def _cell(value: Any) -> str:
    if value is None or (isinstance(value, float) and math.isnan(value)):  # as pandas has a missing value
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _from_jsonl(path: Path) -> Table:
    rows = {}
    for number, line in lines(path).items():
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {number}, is not JSON ({one_line(error)})") from error
        if not isinstance(record, dict | str):
            raise BadInput(f"{path}, line {number}, is neither an object nor a string")
        fields = {"text": record} if isinstance(record, str) else record
        rows[number] = {key: _cell(value) for key, value in fields.items()}
    return Table(path, list(dict.fromkeys(key for row in rows.values() for key in row)), rows)


def read(path: Path) -> Table:
    table = _from_csv(path) if path.suffix.lower() in (".csv", ".tsv") else _from_jsonl(path)
    if not table.rows:
        raise BadInput(f"{path} has no rows")
    return table


def texts(path: Path) -> dict[str, str]:
    """Those of a .txt file or of a table, by a name such as "line 3"."""
    found = lines(path) if path.suffix.lower() == ".txt" else read(path).column("text")
    if not any(found.values()):
        raise BadInput(f"{path} holds no text")
    return {f"line {number}": text for number, text in found.items() if text}
