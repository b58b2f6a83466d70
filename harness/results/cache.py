"""Cache exports, references, builds and environments on disk, each under a key that hashes all of its inputs.

Compilers write their folder's path into what they build, so a finished entry cannot be renamed into place. Instead, an
entry is built in `KEY/FOLDER`, and counts as finished once `KEY/manifest.json` names that folder.

A process that builds or removes an entry locks `KEY.lock`. A process that reads an entry holds a shared lock on
`KEY/FOLDER.use`, which keeps the folder from being removed.

References that hold the same weights, as in a sweep, share the file by a hard link. Files that a compiler reads are
never linked, since ONNX refuses a weights file that has more than one link.
"""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from harness.core import records
from harness.results import files

_MANIFEST = "manifest.json"
# The cache's folder may also hold the user's files. A subfolder counts as an entry, and so may be removed, only if its
# name matches `_KEY` and the names of all its children match `_ENTRY_CHILD`.
_KEY = re.compile(r"(reference|onnx|exported|build|status|environment)-[0-9a-f]{32}")
_ENTRY_CHILD = re.compile(r"[0-9a-f]{8}(\.use)?|manifest\.json|\..*\.draft")
_POLL_S = 0.1


@dataclass(frozen=True)
class BuildCost:
    seconds: float
    memory_mb: float


@dataclass(frozen=True)
class Artefact:
    """The folder of a finished entry, with the cost of building it. `reused` is true if it was already in the cache."""

    folder: Path
    cost: BuildCost
    reused: bool


@dataclass(frozen=True)
class Item:
    """An entry as `torchderby cache` lists it.

    `used` is the Unix time of the last use. In an unfinished entry it is 0, and `model` and `content` are None.
    """

    key: str
    model: str | None
    content: str | None
    size_mb: float
    used: float


@dataclass(frozen=True)
class _Listing:
    """The contents of an entry's manifest.json."""

    folder: str
    cost: BuildCost
    files: dict[str, tuple[int, str]]  # each file's size in bytes and checksum, by its relative path
    model: str
    content: str


def _size_mb(folder: Path) -> float:
    total_bytes = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                status = Path(root, name).lstat()
                total_bytes += status.st_size // status.st_nlink  # a file with several hard links is split between them
    return total_bytes / 1e6


def _is_entry(key_folder: Path) -> bool:
    if not _KEY.fullmatch(key_folder.name) or not key_folder.is_dir() or key_folder.is_symlink():
        return False
    return all(_ENTRY_CHILD.fullmatch(path.name) for path in key_folder.glob("*"))


class Cache:
    """A cache folder that several processes can share. Leaving the `with` block releases the fetched entries."""

    def __init__(self, root: Path, tick: Callable[[], None] = lambda: None) -> None:
        """`tick` is called repeatedly while this process waits for another process to finish an entry."""
        self._root = root
        self._tick = tick
        self._held: dict[str, tuple[Artefact, int]] = {}  # each fetched entry, with the descriptor of its shared lock
        self._duplicates = files.Duplicates()
        self.unpruned_mb = 0.0  # the size of the entries built since the last `prune`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _listing(self, key: str) -> _Listing | None:
        with suppress(OSError, ValueError, TypeError):
            return records.parse(_Listing, json.loads((self._root / key / _MANIFEST).read_bytes()))
        return None

    def find(self, key: str, thorough: bool = False) -> Artefact | None:
        """Return the entry if it is finished and intact, or else None.

        Every file must have its recorded size. If `thorough` is true, it must have its recorded checksum too.
        """
        if (listing := self._listing(key)) is None:
            return None
        folder = self._root / key / listing.folder
        with suppress(OSError, ValueError):
            if folder.is_dir() and all(
                (folder / name).stat().st_size == size and (not thorough or files.checksum(folder / name) == checksum)
                for name, (size, checksum) in listing.files.items()
            ):
                return Artefact(folder, listing.cost, reused=True)
        return None

    @contextmanager
    def _changing(self, key: str, wait: bool = True) -> Iterator[None]:
        """Hold the exclusive lock on a key. If `wait` is false and the lock is taken, raise `BlockingIOError`."""
        self._root.mkdir(parents=True, exist_ok=True)
        path = self._root / f"{key}.lock"
        while True:
            try:
                descriptor = files.lock(path, wait=False)
                break
            except BlockingIOError:
                if not wait:
                    raise
                time.sleep(_POLL_S)
                self._tick()
        try:
            yield
        finally:
            with suppress(OSError):
                path.unlink()
            os.close(descriptor)

    def _remove(self, key: str) -> bool:
        """Remove the key's folders that no process is reading. Return whether the whole entry is gone."""
        key_folder = self._root / key
        listing = self._listing(key)
        for folder in [path for path in key_folder.glob("*") if path.is_dir()]:
            with suppress(BlockingIOError):
                descriptor = files.lock(folder.with_suffix(".use"), wait=False)
                try:
                    if listing and folder.name == listing.folder:
                        (key_folder / _MANIFEST).unlink(missing_ok=True)
                    shutil.rmtree(folder, ignore_errors=True)
                finally:
                    os.close(descriptor)
        if any(path.is_dir() for path in key_folder.glob("*")):
            return False
        shutil.rmtree(key_folder, ignore_errors=True)
        return True

    def _make(self, key: str, make: Callable[[Path], BuildCost], model: str, content: str, checksums: bool) -> Artefact:
        """Build the entry in a new folder, and then write its manifest. The caller holds the key's lock."""
        self._remove(key)
        folder = self._root / key / secrets.token_hex(4)
        try:
            folder.parent.mkdir(0o700, exist_ok=True)  # private, since it holds the user's weights and images
            folder.mkdir()
            cost = make(folder)
            listed = {}
            for file in [file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc"]:
                size = file.stat().st_size
                checksum = files.checksum(file) if checksums else ""
                if checksums and key.startswith("reference-"):
                    self._duplicates.link(file, checksum)
                listed[str(file.relative_to(folder))] = size, checksum
                self.unpruned_mb += size / 1e6
            listing = _Listing(folder.name, cost, listed, model, content)
            files.write_atomically(folder.with_name(_MANIFEST), records.dumps(listing))
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):
                folder.parent.rmdir()
            raise
        return Artefact(folder, cost, reused=False)

    def fetch(
        self, key: str, make: Callable[[Path], BuildCost], model: str = "", content: str = "", checksums: bool = True
    ) -> Artefact:
        """Return the entry, calling `make` on an empty folder to build it if it is missing or damaged.

        No other process removes the entry before `release` is called. If `make` raises, nothing is kept. `model` and
        `content` describe the entry in listings. Checksums take long for gigabytes of files, so with `checksums` false
        only the files' sizes are checked.
        """
        if key not in self._held:
            with self._changing(key):
                entry = self.find(key, thorough=checksums) or self._make(key, make, model, content, checksums)
                self._held[key] = entry, files.lock(entry.folder.with_suffix(".use"), shared=True)
                with suppress(OSError):
                    os.utime(entry.folder.with_name(_MANIFEST))
        return self._held[key][0]

    def discard(self, key: str) -> None:
        """Make the next `fetch` build the entry again. Another run that is reading the entry keeps its folder."""
        if key in self._held:
            os.close(self._held.pop(key)[1])
        with self._changing(key):
            (self._root / key / _MANIFEST).unlink(missing_ok=True)
            self._remove(key)

    def release(self) -> None:
        """Release the locks on all fetched entries, so that they can be pruned."""
        while self._held:
            os.close(self._held.popitem()[1][1])

    def items(self) -> list[Item]:
        """Return all entries, the least recently used first."""
        items = []
        for key_folder in self._root.glob("*"):
            if not _is_entry(key_folder):
                continue
            item = Item(key_folder.name, None, None, _size_mb(key_folder), 0.0)
            if listing := self._listing(key_folder.name):
                with suppress(OSError):
                    item = Item(
                        key_folder.name,
                        listing.model,
                        listing.content,
                        item.size_mb,
                        (key_folder / _MANIFEST).stat().st_mtime,
                    )
            items.append(item)
        return sorted(items, key=lambda item: item.used)

    def prune(self, limit_mb: float) -> list[Item]:
        """Remove entries until the cache fits in `limit_mb`, and return the removed entries.

        Unfinished entries are always removed, and then the least recently used. An entry that is in use is kept.
        """
        items = self.items()
        removed = []
        self.unpruned_mb = 0.0
        total_mb = sum(item.size_mb for item in items)
        for item in items:
            if item.used and total_mb <= limit_mb and limit_mb:
                break
            with suppress(BlockingIOError, PermissionError), self._changing(item.key, wait=False):
                # An entry that was listed as unfinished may have been finished since then, and is kept in that case.
                if (item.used or not self.find(item.key)) and self._remove(item.key):
                    total_mb -= item.size_mb
                    removed.append(item)
        return removed
