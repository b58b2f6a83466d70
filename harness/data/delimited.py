"""Split the text of a CSV or TSV file into its header and its rows. What could be read in two ways is refused."""

import csv
import io
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from harness.core.errors import BadInput, one_line
from harness.data import limits

_HEADER_SEARCH_LINES = 20  # A title may stand above the header.
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"  # for a table of one column; a text file cannot hold this character
_SPARE_COLUMNS = 16  # A spreadsheet may write more empty cells at the end of a row than at the end of the header.

Records = dict[int, list[str]]  # the stripped cells of each record, blank ones too, by the line on which it starts


class Header(NamedTuple):
    line: int
    delimiter: str
    headings: list[str]


def _is_title(rows: Sequence[list[str]], headings: list[str]) -> bool:
    """Return whether the rows above a header can be a title: they end in a blank row, or are narrower than it."""
    widths = [sum(map(bool, cells)) for cells in rows if not cells or not cells[0].startswith("sep=")]
    return not widths or not widths[-1] or max(widths) < sum(map(bool, headings))


def find_header(text: str, path: Path, count_known: Callable[[list[str]], int]) -> Header:
    """Return the row with the most known headings, among those that have at most a title above them."""
    lines = list(itertools.islice(io.StringIO(text), _HEADER_SEARCH_LINES))
    candidates = []
    for delimiter in _DELIMITERS:
        records = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), []) for line in lines)
        rows = [[cell.strip() for cell in record] for record in records]
        candidates += [
            Header(index + 1, delimiter, cells)
            for index, cells in enumerate(rows)
            if any(cells) and _is_title(rows[:index], cells)
        ]
    if not candidates:
        raise BadInput(f"{path} is empty")
    return max(candidates, key=lambda header: (count_known(header.headings), -header.line, len(header.headings)))


def _parse(body: str, header: Header, path: Path, quoting: int) -> Records:
    """Return the records of `body`, which begins with the header. The header is the first record."""
    import pandas as pd

    source = io.StringIO(body)
    try:
        # Unlike the other engines, the Python engine refuses a stray quote, and does not join rows at it.
        frame = pd.read_csv(
            source,
            engine="python",
            sep=header.delimiter if len(header.headings) > 1 else _NO_DELIMITER,
            quoting=quoting,  # type: ignore[call-overload]
            names=range(len(header.headings) + _SPARE_COLUMNS),
            dtype=object,
            na_filter=False,
            skip_blank_lines=False,
            skipinitialspace=True,
            nrows=limits.MOST_EXAMPLES + 2,
        )
    except (pd.errors.ParserError, csv.Error) as error:
        line = header.line + body.count("\n", 0, source.tell() - 1)
        raise BadInput(
            f"cannot read {path} at or before line {line} ({one_line(error)}); close any open quote, and put quotes "
            "around a text that holds a quote or the delimiter"
        ) from error
    limits.require_few_examples(len(frame) - 1, path)
    records = {}
    line = header.line
    for row in frame.dropna(axis="columns", how="all").itertuples(index=False):
        cells = [cell for cell in row if isinstance(cell, str)]
        records[line] = [cell.strip() for cell in cells]
        line += 1 + sum(cell.count("\n") for cell in cells)
    return records


def _tab_separated(body: str, header: Header, path: Path) -> Records:
    """Read a TSV file. GLUE's have a row on each line and no quoting, but pandas and Excel quote as in CSV."""
    by_line = _parse(body, header, path, csv.QUOTE_NONE)
    is_rectangular = all(len(cells) >= len(header.headings) for cells in by_line.values() if any(cells))
    try:
        quoted = _parse(body, header, path, csv.QUOTE_MINIMAL)
    except BadInput:
        if is_rectangular:
            return by_line
        raise
    if len(quoted) == len(by_line) or not is_rectangular:
        return quoted
    if len(header.headings) == 1:
        line = min(by_line.keys() - quoted.keys()) - 1
        raise BadInput(
            f"{path}, line {line}, opens a quote that may or may not join the next lines; save it as .csv or .txt"
        )
    return by_line


def records(text: str, header: Header, path: Path) -> Records:
    """Return the records below the header. Raise `BadInput` if one has more cells than there are columns."""
    body = text.split("\n", header.line - 1)[-1]
    if header.delimiter == "\t" or (len(header.headings) == 1 and path.suffix.lower() == ".tsv"):
        rows = _tab_separated(body, header, path)
    else:
        rows = _parse(body, header, path, csv.QUOTE_MINIMAL)
    del rows[header.line]
    for line, cells in rows.items():
        if any(cells[len(header.headings) :]):
            raise BadInput(
                f"{path}, line {line}, has {len(cells)} cells for {len(header.headings)} columns; "
                f"put quotes around a text that holds {header.delimiter!r}"
            )
    return rows
