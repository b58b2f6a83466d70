"""Read texts and labels from .txt, CSV and JSONL files, in the forms in which people and spreadsheets save them."""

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
# The headings that a column may have, by the column's role.
COLUMNS = {
    "text": ("text", "texts", "sentence", "sentences", "review", "content", "prompt", "query", "document", "input"),
    "label": ("label", "labels", "class", "target", "category", "sentiment", "y"),
    "file": ("file", "filename", "filepath", "path", "image", "picture", "audio"),
}
_HEADER_SEARCH_LINES = 20  # A title may stand above the header.
_DELIMITERS = ",;\t|"


def _read_text(path: Path) -> str:
    try:
        return text_files.decode(path.read_bytes(), str(path))
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def lines(path: Path) -> dict[int, str]:
    """Return the file's lines that are not blank, stripped, by line number."""
    numbered = enumerate(io.StringIO(_read_text(path), newline=None), 1)
    return {number: line.strip() for number, line in numbered if line.strip()}


def _role_of(heading: str) -> str | None:
    """Return the key in `COLUMNS` that this heading stands for, or None for an unknown heading."""
    normalised = re.sub(r"[\s_-]+", "", heading).casefold()
    return next((role for role, names in COLUMNS.items() if normalised in names), None)


@dataclass(frozen=True)
class Table:
    """The content of a CSV or JSONL file. `rows` is keyed by the number of the line on which each row starts."""

    path: Path
    headings: list[str]
    rows: dict[int, dict[str, str]]

    def has(self, role: str) -> bool:
        """Return whether the table has a column for this role: "text", "label" or "file"."""
        return role in map(_role_of, self.headings)

    def column(self, role: str) -> dict[int, str]:
        """Return the values of the column for this role, by line number. A missing value is an empty string.

        Raise `BadInput` unless exactly one column has the role.
        """
        matching = [heading for heading in self.headings if _role_of(heading) == role]
        if len(matching) > 1:
            raise BadInput(f"the {role}s of {self.path} may be {' or '.join(map(repr, matching))}; rename all but one")
        if not matching:
            raise _no_column_error(self.path, self.headings, repr(role))
        return {number: row.get(matching[0], "") for number, row in self.rows.items()}


def _no_column_error(path: Path, headings: Sequence[str], expected: str) -> BadInput:
    return BadInput(
        f"{path} has no column {expected}, only {first_few([repr(heading[:40]) for heading in headings])}; "
        "give a column that name"
    )


def _records(text: str, delimiter: str, path: Path, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Yield the line number and the stripped cells of each CSV record that is not blank.

    With `strict`, an unclosed quote raises `BadInput`. Without it, the quoted cell takes in all the following rows.
    """
    source = io.StringIO(text, newline=None)
    start = 1
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=strict)
    try:
        for record in reader:
            if any(cell.strip() for cell in record):
                yield start, [cell.strip() for cell in record]
            start = reader.line_num + 1
    except csv.Error as error:
        raise BadInput(f"cannot read {path} from line {start} on: {error}; is a quote left open?") from error


def _find_header(text: str, path: Path) -> tuple[str, int, list[str]]:
    """Return the delimiter, line number and cells of the header, which is the first row with the most known columns."""
    head = "\n".join(text.splitlines()[:_HEADER_SEARCH_LINES])
    rows = [(delimiter, *record) for delimiter in _DELIMITERS for record in _records(head, delimiter, path)]
    if not rows:
        raise BadInput(f"{path} is empty")
    best = max(rows, key=lambda row: (len(set(filter(None, map(_role_of, row[2])))), -row[1]))
    if not any(map(_role_of, best[2])):
        raise _no_column_error(path, best[2], "'text', 'file' or 'label'")
    return best


def _from_csv(path: Path) -> Table:
    text = _read_text(path)
    delimiter, header_line, headings = _find_header(text, path)
    rows = {}
    for number, cells in _records(text, delimiter, path, strict=True):
        if number <= header_line or cells == headings:
            continue
        if any(cells[len(headings) :]):
            raise BadInput(
                f"{path}, line {number}, has {len(cells)} cells for {len(headings)} columns; "
                f"put quotes around a text that holds {delimiter!r}"
            )
        rows[number] = dict(zip(headings, cells, strict=False))
    return Table(path, list(filter(None, headings)), rows)


def _cell(value: Any) -> str:
    """Return a JSON value as the text of a cell."""
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes a missing value as NaN.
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
    """Return the texts of a .txt file or of a table's text column, keyed by names such as "line 3"."""
    text_by_line = lines(path) if path.suffix.lower() == ".txt" else read(path).column("text")
    if not any(text_by_line.values()):
        raise BadInput(f"{path} holds no text")
    return {f"line {number}": text for number, text in text_by_line.items() if text}
