"""Read texts and labels from .txt, CSV and JSONL files, in the forms in which people and spreadsheets save them."""

import csv
import io
import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.core import text_files
from harness.core.errors import BadInput, first_few, one_line
from harness.data import delimited, limits
from harness.data.texts import Text

SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson")
# The headings that a column may have, by the column's role.
COLUMNS = {
    "text": ("text", "texts", "sentence", "sentences", "review", "content", "prompt", "query", "document", "input"),
    "label": ("label", "labels", "class", "target", "category", "sentiment", "y"),
    "file": ("file", "filename", "filepath", "path", "image", "picture", "audio"),
    "first text": ("question", "premise", "sentence1", "question1", "text1", "texta"),
    "second text": ("passage", "context", "hypothesis", "sentence2", "question2", "text2", "textb", "textpair"),
    "relevance": ("relevance", "score", "grade"),
    "transcript": ("transcript", "transcription"),
}
# These headings stand for a single text by themselves, and for a text of a pair beside a heading for the other.
_ALSO_IN_PAIRS = {"first text": "query", "second text": "document"}
_WORDS_IN_A_SENTENCE = 3  # A cell of this many words in the first row may be data, and not a heading.


def _read_text(path: Path) -> str:
    """Return the file's text, with a line feed for each line end."""
    try:
        if path.stat().st_size > limits.MOST_TEXT_BYTES:
            raise BadInput(f"{path} is beyond the limit of {limits.MOST_TEXT_BYTES // 10**6} MB; give a sample of it")
        return io.StringIO(text_files.decode(path.read_bytes(), str(path)), newline=None).read()
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}") from error


def lines(path: Path) -> dict[int, str]:
    """Return the file's lines that are not blank, stripped, by line number."""
    numbered = ((number, line.strip()) for number, line in enumerate(io.StringIO(_read_text(path)), 1) if line.strip())
    by_number = dict(itertools.islice(numbered, limits.MOST_EXAMPLES + 1))
    limits.require_few_examples(len(by_number), path)
    return by_number


def normalised(heading: str) -> str:
    return re.sub(r"[\s_-]+", "", heading).casefold()


def role_of(heading: str) -> str | None:
    """Return the key in `COLUMNS` that this heading stands for, or None for an unknown heading."""
    return next((role for role, names in COLUMNS.items() if normalised(heading) in names), None)


def is_half_of_pair(heading: str) -> bool:
    """Return whether this heading may stand for one text of a pair."""
    return role_of(heading) in _ALSO_IN_PAIRS or normalised(heading) in _ALSO_IN_PAIRS.values()


@dataclass(frozen=True)
class Table:
    """The content of a CSV, JSONL or .txt file. `rows` is keyed by the number of the line on which each row starts."""

    path: Path
    headings: list[str]
    rows: Mapping[int, Mapping[str, Any]]
    gaps: list[int]  # for each run of blank rows between two rows, the number of rows before it

    def has(self, role: str) -> bool:
        """Return whether the table has a column for this role, which is a key of `COLUMNS`."""
        return role in map(role_of, self.headings)

    def values(self, heading: str) -> dict[int, str]:
        """Return the column's values as text, by line number. A missing value is an empty string."""
        return {number: _as_text(row.get(heading)) for number, row in self.rows.items()}

    def column(self, *roles: str) -> dict[int, str]:
        """Return the `values` of the column for the first of these roles that the table has, or raise `BadInput`."""
        role = next(filter(self.has, roles), roles[0])
        return self._only([heading for heading in self.headings if role_of(heading) == role], role)

    def _pair_headings(self) -> dict[str, list[str]]:
        """Return the headings that may stand for each text of a pair, or nothing if the table holds no pairs."""
        keys = {heading: normalised(heading) for heading in self.headings}
        also = _ALSO_IN_PAIRS | ({"first text": "text"} if "textpair" in keys.values() else {})
        found = {role: [name for name, key in keys.items() if key in (*COLUMNS[role], also[role])] for role in also}
        return found if all(found.values()) else {}

    @property
    def has_pairs(self) -> bool:
        return bool(self._pair_headings())

    @property
    def has_texts(self) -> bool:
        return self.has_pairs or self.has("text")

    def unread_headings(self) -> list[str]:
        """Return the headings for one text of a pair, in a table that lacks the other text."""
        return [] if self.has_pairs else [heading for heading in self.headings if role_of(heading) in _ALSO_IN_PAIRS]

    def texts(self) -> dict[int, Text]:
        """Return the text or the pair of texts in each row, by line number. A row without any text is left out."""
        if not self.has_pairs:
            return {line: text for line, text in self.column("text").items() if text}
        firsts, seconds = (self._only(headings, role) for role, headings in self._pair_headings().items())
        if line := next((line for line in firsts if bool(firsts[line]) != bool(seconds[line])), None):
            raise BadInput(
                f"{self.path}, line {line}, has only one text of a pair; fill in the other, or remove the row"
            )
        return {line: (first, seconds[line]) for line, first in firsts.items() if first}

    def _only(self, matching: Sequence[str], role: str) -> dict[int, str]:
        """Return the `values` of the single column with a `matching` heading, or raise `BadInput`."""
        if len(matching) > 1:
            hint = ", or call a pair 'query' and 'passage'" if role == "text" else ""
            raise BadInput(
                f"the {role}s of {self.path} may be {' or '.join(map(repr, matching))}; rename all but one{hint}"
            )
        if not matching:
            raise _no_column_error(self.path, self.headings, repr(role))
        for number, row in self.rows.items():
            if isinstance(value := row.get(matching[0]), list | dict):
                raise BadInput(
                    f"{self.path}, line {number}, has {'a list' if isinstance(value, list) else 'an object'} as its "
                    f"{matching[0]!r}, where a single {role} is needed; turn each into a string"
                )
        return self.values(matching[0])


def _as_text(value: Any) -> str:
    """Return a cell or a JSON value as text."""
    if value is None or (isinstance(value, float) and math.isnan(value)):  # pandas writes a missing value as NaN.
        return ""
    return value.strip() if isinstance(value, str) else json.dumps(value)


def _no_column_error(path: Path, headings: Sequence[str], expected: str) -> BadInput:
    return BadInput(
        f"{path} has no column {expected}, only {first_few([repr(heading[:40]) for heading in headings if heading])}; "
        "give a column that name, in a header row at the top"
    )


def _gaps(lines_of_rows: Sequence[int], all_lines: Sequence[int]) -> list[int]:
    """Return the `gaps` of a table whose records begin on `all_lines`, of which only some are rows."""
    positions = {line: position for position, line in enumerate(all_lines)}
    pairs = enumerate(itertools.pairwise(lines_of_rows), 1)
    return [count for count, (before, after) in pairs if positions[after] - positions[before] > 1]


def _require_true_header(table: Table, line: int) -> None:
    """Raise `BadInput` if the header may be a row of data, in which one value happens to be a known heading."""
    known = [heading for heading in table.headings if role_of(heading)]
    unknown = [heading for heading in table.headings if not role_of(heading)]
    if len(known) > 1 or not any(unknown) or normalised(known[0]) in COLUMNS:
        return
    has_sentence = any(len(heading.split()) >= _WORDS_IN_A_SENTENCE for heading in unknown)
    if has_sentence or known[0] in table.values(known[0]).values():
        raise BadInput(
            f"{table.path}, line {line}, may be a header or a row of data; add a header row, "
            f"or if {known[0]!r} is a heading, rename it to {role_of(known[0])!r}"
        )


def _from_csv(path: Path) -> Table:
    text = _read_text(path)
    csv.field_size_limit(limits.MOST_TEXT_BYTES)
    header = delimited.find_header(text, path, lambda headings: len(set(filter(None, map(role_of, headings)))))
    if not any(map(role_of, header.headings)):
        raise _no_column_error(path, header.headings, "'text', 'file' or 'label'")
    # The header is repeated where several files were joined. In a single column, that word may just as well be a value.
    records = delimited.records(text, header, path)
    records = {line: cells for line, cells in records.items() if cells != header.headings or len(cells) == 1}
    rows = {line: dict(zip(header.headings, cells, strict=False)) for line, cells in records.items() if any(cells)}
    table = Table(path, header.headings, rows, _gaps(list(rows), list(records)))
    _require_true_header(table, header.line)
    return table


def _from_lines(path: Path, rows: Mapping[int, Mapping[str, Any]]) -> Table:
    """Return the table of a file that has a row on each line."""
    headings = list(dict.fromkeys(key for row in rows.values() for key in row))
    gaps = [count for count, (before, after) in enumerate(itertools.pairwise(rows), 1) if after - before > 1]
    return Table(path, headings, rows, gaps)


def _from_jsonl(path: Path) -> Table:
    rows = {}
    for number, line in lines(path).items():
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise BadInput(f"{path}, line {number}, is not JSON ({one_line(error)})") from error
        if not isinstance(record, dict | str):
            raise BadInput(f"{path}, line {number}, is neither an object nor a string")
        rows[number] = {"text": record} if isinstance(record, str) else record
    return _from_lines(path, rows)


def read(path: Path) -> Table:
    """Read a CSV, TSV or JSONL file, or a .txt file as a column of texts."""
    if path.suffix.lower() == ".txt":
        table = _from_lines(path, {number: {"text": line} for number, line in lines(path).items()})
    else:
        table = _from_csv(path) if path.suffix.lower() in (".csv", ".tsv") else _from_jsonl(path)
    if not table.rows:
        raise BadInput(f"{path} has no rows")
    return table


def name_of(line: int) -> str:
    """Return the name of the example in the row that starts on this line."""
    return f"line {line}"


def texts(table: Table) -> dict[str, Text]:
    """Return the table's texts or pairs, keyed by names such as "line 3"."""
    if not (by_line := table.texts()):
        raise BadInput(f"{table.path} holds no text")
    return {name_of(number): text for number, text in by_line.items()}
