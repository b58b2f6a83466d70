"""Read labels from a CSV or JSONL file, and match them to the examples by text, file name, key or order."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from harness.core.errors import BadInput
from harness.data import path_matching, tables
from harness.data.labels import Labels
from harness.data.path_matching import Parts, PathIndex
from harness.data.tables import Table
from harness.data.texts import Text, parts

_NAMES_A_FILE = re.compile(r"(.*id|key|name|stem)")  # the normalised headings of columns that may hold a file's name

_Pairs = list[tuple[int, str]]  # the line number of a row, and the name of its example


def _paths_of(name: str) -> set[Parts]:
    """Return the paths by which a table may refer to an example: its file, with and without the extension."""
    path = path_matching.split(name.removesuffix("[0]"))
    return {path, (*path[:-1], PurePosixPath(path[-1]).stem)}


def _match_files(files: Mapping[int, str], names: Sequence[str], path: Path) -> dict[int, str]:
    """Return the example that each row's file refers to, by line number. A row that matches nothing is left out."""
    index = PathIndex((known, name) for name in names for known in _paths_of(name))
    name_by_line = {}
    for line, file in files.items():
        if match := index.find(path_matching.split(file)):
            if len(match.names) > 1:
                first, second = match.names[:2]
                raise BadInput(f"{path}, line {line}: {file!r} may be {first} or {second}; add its folder")
            name_by_line[line] = match.names[0]
    return name_by_line


def _keys(table: Table) -> dict[str, dict[int, str]]:
    """Return the values of each column that could be a key, since no two rows share a value, by its heading."""
    columns = {heading: table.values(heading) for heading in table.headings if not tables.role_of(heading)}
    return {heading: values for heading, values in columns.items() if len({*values.values()} - {""}) == len(values)}


def _counts_rows(values: Mapping[int, str]) -> bool:
    """Return whether a column only numbers the rows, from 0 or from 1."""
    return any(list(values.values()) == [str(start + index) for index in range(len(values))] for start in (0, 1))


def _comparable(text: Text) -> tuple[str, ...]:
    return tuple(path_matching.comparable(" ".join(part.split())) for part in parts(text))


def _match_texts(table: Table, texts: Mapping[str, Text]) -> _Pairs:
    """Match rows to examples with the same text, apart from its spaces. Equal texts are taken in order."""
    names_by_text: dict[tuple[str, ...], list[str]] = {}
    for name, text in reversed(list(texts.items())):
        names_by_text.setdefault(_comparable(text), []).append(name)
    keys = {line: _comparable(text) for line, text in table.texts().items()}
    return [(line, names_by_text[key].pop()) for line, key in keys.items() if names_by_text.get(key)]


def _file_column(table: Table) -> dict[int, str]:
    """Return the column that names each row's file. The order of a folder's files is never taken as a match."""
    if table.has("file"):
        return table.column("file")
    columns = [
        values for heading, values in _keys(table).items() if _NAMES_A_FILE.fullmatch(tables.normalised(heading))
    ]
    if len(columns) != 1:
        raise BadInput(f"{table.path} needs a column 'file', to say which file each label is for")
    return columns[0]


def _shared_key(table: Table, source: Table) -> tuple[dict[int, str], dict[int, str]] | None:
    """Return each table's values of a key that the labels and the examples share, or None if there is none."""
    own, theirs = (
        {tables.normalised(name): values for name, values in _keys(each).items()} for each in (table, source)
    )
    shared = [heading for heading in own if heading in theirs]
    # A column that only numbers the rows is the weakest key.
    heading = min(shared, key=lambda name: _counts_rows(own[name]) and _counts_rows(theirs[name]), default=None)
    return None if heading is None else (own[heading], theirs[heading])


def _match_in_order(table: Table, names: Sequence[str], source: Table | None) -> _Pairs:
    """Match rows to the examples of one file in order. Raise `BadInput` if anything suggests another order."""
    remedy = "add a column 'text' to it" if source else "put its rows in the order of the examples"
    suspects = (_keys(table), _keys(source) if source and _keys(table) else {})
    keys = [name for columns in suspects for name, values in columns.items() if not _counts_rows(values)]
    if keys:
        raise BadInput(
            f"the column {keys[0]!r} may say which example each label of {table.path} is for, but the labels and the "
            f"examples share no such column; {remedy}, "
            f"{'or give both files the same key' if source else 'and remove that column'}"
        )
    if source:
        names = list(map(tables.name_of, source.rows))
    if len(table.rows) != len(names):
        raise BadInput(
            f"{table.path} has {len(table.rows):,} rows for {len(names):,} examples, and no column to join on; "
            "give it a row for each example, or add a column 'text' or 'file'"
        )
    if source and source.gaps and table.gaps and source.gaps != table.gaps:
        raise BadInput(
            f"{table.path} and {source.path} have blank rows in different places, so their rows may not pair up; "
            f"{remedy}"
        )
    return list(zip(table.rows, names, strict=True))


def _match_rows(
    table: Table, names: Sequence[str], texts: Mapping[str, Text] | None, source: Table | None
) -> tuple[_Pairs, dict[int, str]]:
    """Return the rows that have an example, and a description for messages of each row that should have one."""
    if texts and table.has_texts:
        return _match_texts(table, texts), {line: tables.name_of(line) for line in table.texts()}
    if source and (key := _shared_key(table, source)):
        own, theirs = key
        name_by_key = {value: tables.name_of(line) for line, value in theirs.items()}
        return [(line, name_by_key[value]) for line, value in own.items() if value in name_by_key], own
    is_one_stack = all(name.endswith("]") for name in names) and len({name.rpartition("[")[0] for name in names}) == 1
    if source or (is_one_stack and not table.has("file")):
        return _match_in_order(table, names, source), {}
    files = _file_column(table)
    return list(_match_files(files, names, table.path).items()), files


def read(
    path: Path,
    names: Sequence[str],
    texts: Mapping[str, Text] | None = None,
    source: Path | None = None,
    roles: Sequence[str] = ("label",),
) -> Labels:
    """Return the labels of the examples called `names`.

    If the examples are texts, `texts` maps each name to its text. `source` is their file, if they all come from one.
    The labels are in the column for the first of the `roles` that the table has.
    """
    table = tables.read(path)
    values = table.column(*roles)
    pairs, descriptions = _match_rows(
        table, names, texts, tables.read(source) if source and not table.has_texts else None
    )
    known = set(names)  # A row of the source whose text is empty is no example.
    truth: dict[str, str] = {}
    for line, name in pairs:
        if values[line] and name in known and truth.setdefault(name, values[line]) != values[line]:
            raise BadInput(f"{path}, line {line}, gives {name} a second label")
    if not truth:
        raise BadInput(f"{path} has no label for any of the examples, such as {names[0]}")
    matched = {line for line, _ in pairs}
    return Labels(
        path, truth, absent=[name for line, name in descriptions.items() if line not in matched], noun="label"
    )
