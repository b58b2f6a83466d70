"""Search a saved folder for excerpts of the user's data, which a module or a backend may have kept."""

import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

_CHUNK_BYTES = 1 << 22


def members_of(path: Path) -> list[zipfile.ZipInfo]:
    """Return the members of a zip archive, or nothing for any other file."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError):  # Any file may happen to end as an archive does.
        return []


def _contents(path: Path) -> Iterator[IO[bytes]]:
    """Yield the open file, and then each of its members that is compressed."""
    with path.open("rb") as file:
        yield file
    if compressed := [member for member in members_of(path) if member.compress_type != zipfile.ZIP_STORED]:
        with zipfile.ZipFile(path) as archive:
            for member in compressed:
                with archive.open(member) as content:
                    yield content


def _has_any(content: IO[bytes], excerpts: Sequence[bytes]) -> bool:
    overlap = max(map(len, excerpts))
    window = b""
    while chunk := content.read(_CHUNK_BYTES):
        window = window[-overlap:] + chunk
        if any(excerpt in window for excerpt in excerpts):
            return True
    return False


def file_with(folder: Path, excerpts: Sequence[bytes]) -> Path | None:
    """Return the first file that holds any of the excerpts, as a path within the folder, or None."""
    for path in sorted(folder.rglob("*")) if excerpts else ():
        if path.is_file() and any(_has_any(content, excerpts) for content in _contents(path)):
            return path.relative_to(folder)
    return None
