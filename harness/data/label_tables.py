"""Read labels from a CSV or JSONL file, and match them to the examples by text, by file name or by order."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath

from harness.core.errors import BadInput
from harness.data import path_matching, tables
from harness.data.labels import Labels
from harness.data.path_matching import Parts, PathIndex


def _paths_of(name: str) -> set[Parts]:
    """Return the paths by which a table may refer to an example: its file, with and without the extension."""
    parts = path_matching.split(name.removesuffix("[0]"))
    return {parts, (*parts[:-1], PurePosixPath(parts[-1]).stem)}


def _match_files(files: Mapping[int, str], names: Sequence[str], path: Path) -> dict[int, str]:
    """Return the example that each row's file refers to, by line number. A row that matches nothing is left out."""
    index = PathIndex((parts, name) for name in names for parts in _paths_of(name))
    name_by_line = {}
    for line, file in files.items():
        if match := index.find(path_matching.split(file)):
            if len(match.names) > 1:
                first, second = match.names[:2]
                raise BadInput(f"{path}, line {line}: {file!r} may be {first} or {second}; add its folder")
            name_by_line[line] = match.names[0]
    return name_by_line


def _match_rows(
    table: tables.Table, names: Sequence[str], texts: Mapping[str, str] | None
) -> tuple[list[tuple[int, str]], dict[int, str]]:
    """Return pairs of a row's line number and its example's name, and a description of each row for messages."""
    if texts and table.has("text"):
        by_text: dict[str, list[str]] = {}
        for name, text in texts.items():
            by_text.setdefault(text, []).append(name)
        column = table.column("text")
        pairs = [(line, by_text[text].pop(0)) for line, text in column.items() if by_text.get(text)]
        return pairs, {line: f"line {line}" for line, text in column.items() if text}
    if table.has("file"):
        return list(_match_files(table.column("file"), names, table.path).items()), table.column("file")
    if len({name.rpartition("[")[0] if name.endswith("]") else name for name in names}) > 1 and not texts:
        raise BadInput(f"{table.path} needs a column 'file', to say which file each label is for")
    if len(table.rows) != len(names):
        raise BadInput(
            f"{table.path} has {len(table.rows):,} rows for {len(names):,} examples, and no column to join on; "
            "give it a row for each example, or add a column 'text' or 'file'"
        )
    return list(zip(table.rows, names, strict=True)), {}


def read(path: Path, names: Sequence[str], texts: Mapping[str, str] | None) -> Labels:
    """Return the labels of the examples called `names`.

    If the examples are texts, `texts` maps each name to its text.
    """
    table = tables.read(path)
    values = table.column("label")
    pairs, descriptions = _match_rows(table, names, texts)
    truth: dict[str, str] = {}
    for line, name in pairs:
        if values[line] and truth.setdefault(name, values[line]) != values[line]:
            raise BadInput(f"{path}, line {line}, gives {name} a second label")
    if not truth:
        raise BadInput(f"{path} has no label for any of the examples, such as {names[0]}")
    matched = {line for line, _ in pairs}
    return Labels(
        path, truth, absent=[name for line, name in descriptions.items() if line not in matched], noun="label"
    )
