"""Labels from a CSV or JSONL file, matched to the examples by their text, their file's name or their order."""

from collections.abc import Mapping, Sequence
from pathlib import Path, PurePosixPath
from unicodedata import normalize

from harness.core.errors import BadInput
from harness.data import tables
from harness.data.labels import Labels


def _path_key(name: str) -> tuple[str, ...]:
    return PurePosixPath(normalize("NFC", name).replace("\\", "/")).parts


def _by_file(files: Mapping[int, str], names: Sequence[str], path: Path) -> dict[int, str]:
    """One path must be the end of the other. The extension may be left out."""
    by_last: dict[str, list[tuple[tuple[str, ...], str]]] = {}
    for name in names:
        *folders, last = _path_key(name.removesuffix("[0]"))
        for spelling in {last, PurePosixPath(last).stem}:
            by_last.setdefault(spelling, []).append((tuple(folders), name))
    found = {}
    for line, file in files.items():
        *folders, last = _path_key(file) or ("",)
        near = by_last.get(last, [])
        fitting = [name for own, name in near if all(map(str.__eq__, reversed(own), reversed(folders)))]
        if len(fitting) > 1:
            raise BadInput(f"{path}, line {line}: {file!r} may be {fitting[0]} or {fitting[1]}; add its folder")
        if fitting:
            found[line] = fitting[0]
    return found


def _matches(
    table: tables.Table, names: Sequence[str], texts: Mapping[str, str] | None
) -> tuple[list[tuple[int, str]], dict[int, str]]:
    """Pairs of a row's line and an example's name; and what to call each row."""
    if texts and table.has("text"):
        by_text: dict[str, list[str]] = {}
        for name, text in texts.items():
            by_text.setdefault(text, []).append(name)
        column = table.column("text")
        pairs = [(line, by_text[text].pop(0)) for line, text in column.items() if by_text.get(text)]
        return pairs, {line: f"line {line}" for line, text in column.items() if text}
    if table.has("file"):
        return list(_by_file(table.column("file"), names, table.path).items()), table.column("file")
    if len({name.rpartition("[")[0] if name.endswith("]") else name for name in names}) > 1 and not texts:
        raise BadInput(f"{table.path} needs a column 'file', to say which file each label is for")
    if len(table.rows) != len(names):
        raise BadInput(
            f"{table.path} has {len(table.rows):,} rows for {len(names):,} examples, and no column to join on"
        )
    return list(zip(table.rows, names, strict=True)), {}


def read(path: Path, names: Sequence[str], texts: Mapping[str, str] | None) -> Labels:
    """`texts` has each example's text, if they are texts."""
    table = tables.read(path)
    values, (pairs, called) = table.column("label"), _matches(table, names, texts)
    truth: dict[str, str] = {}
    for line, name in pairs:
        if values[line] and truth.setdefault(name, values[line]) != values[line]:
            raise BadInput(f"{path}, line {line}, gives {name} a second label")
    if not truth:
        raise BadInput(f"{path} has no label for any of the examples, such as {names[0]}")
    matched = {line for line, _ in pairs}
    return Labels(path, truth, absent=[name for line, name in called.items() if line not in matched], noun="label")
