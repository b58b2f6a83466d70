"""Exports, references, builds and environments, kept under a hash of all that went into them.

Compilers write their folder's path into what they build, so an entry is made in place: in `KEY/FOLDER`, which
`KEY/manifest.json` names once it is finished. A process that makes or removes an entry locks `KEY.lock`. One that
reads it holds a shared lock on `KEY/FOLDER.use`, which keeps it from being removed.

References that hold the same weights, as in a sweep, share them by a hard link. What a compiler reads is never linked,
since ONNX refuses weights that have a second link.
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
# The cache's folder may hold other things, which are not ours to remove.
_KEY = re.compile(r"(reference|onnx|exported|build|environment)-[0-9a-f]{32}")
_WITHIN = re.compile(r"[0-9a-f]{8}(\.use)?|manifest\.json|\..*\.draft")
_POLL_S = 0.1


@dataclass(frozen=True)
class BuildCost:
    seconds: float
    memory_mb: float


@dataclass(frozen=True)
class Artefact:
    """A finished folder, and what making it cost."""

    folder: Path
    cost: BuildCost
    reused: bool


@dataclass(frozen=True)
class Item:
    """One key, as `torchderby cache` lists it. `used` is a timestamp. An unfinished one has 0, and no `model`."""

    key: str
    model: str | None
    content: str | None
    size_mb: float
    used: float


@dataclass(frozen=True)
class _Listing:
    """An entry's manifest.json."""

    folder: str
    cost: BuildCost
    files: dict[str, tuple[int, str]]  # the size and checksum of each
    model: str
    content: str


def _size_mb(folder: Path) -> float:
    total = 0
    for root, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                found = Path(root, name).lstat()
                total += found.st_size // found.st_nlink  # references may share a file
    return total / 1e6


def _is_entry(home: Path) -> bool:
    if not _KEY.fullmatch(home.name) or not home.is_dir() or home.is_symlink():
        return False
    return all(_WITHIN.fullmatch(path.name) for path in home.glob("*"))


class Cache:
    def __init__(self, root: Path, tick: Callable[[], None] = lambda: None) -> None:
        """`tick` is called now and then while another process is making an entry that is wanted."""
        self._root, self._tick = root, tick
        self._held: dict[str, tuple[Artefact, int]] = {}  # with the descriptor of its shared lock
        self._duplicates = files.Duplicates()
        self.unpruned_mb = 0.0  # what has been made since the last `prune`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def _listing(self, key: str) -> _Listing | None:
        with suppress(OSError, ValueError, TypeError):
            return records.parse(_Listing, json.loads((self._root / key / _MANIFEST).read_bytes()))
        return None

    def find(self, key: str, thorough: bool = False) -> Artefact | None:
        """The entry, if it was finished and every file of it has its size, and if `thorough`, its checksum."""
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
        """Remove the key's folders that no process is reading. Returns whether that was all of them."""
        home, listing = self._root / key, self._listing(key)
        for folder in [path for path in home.glob("*") if path.is_dir()]:
            with suppress(BlockingIOError):
                descriptor = files.lock(folder.with_suffix(".use"), wait=False)
                try:
                    if listing and folder.name == listing.folder:
                        (home / _MANIFEST).unlink(missing_ok=True)
                    shutil.rmtree(folder, ignore_errors=True)
                finally:
                    os.close(descriptor)
        if any(path.is_dir() for path in home.glob("*")):
            return False
        shutil.rmtree(home, ignore_errors=True)
        return True

    def _make(self, key: str, make: Callable[[Path], BuildCost], model: str, content: str, checksums: bool) -> Artefact:
        self._remove(key)
        folder = self._root / key / secrets.token_hex(4)
        try:
            folder.parent.mkdir(0o700, exist_ok=True)  # it holds the user's weights and pictures
            folder.mkdir()
            cost = make(folder)
            listed = {}
            for file in [file for file in folder.rglob("*") if file.is_file() and file.suffix != ".pyc"]:
                size, checksum = file.stat().st_size, files.checksum(file) if checksums else ""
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
        """The entry, made now if need be, and safe until `release`. If `make` raises, nothing is kept.

        Without `checksums`, which take long for gigabytes, only the sizes of its files are checked.
        """
        if key not in self._held:
            with self._changing(key):
                entry = self.find(key, thorough=checksums) or self._make(key, make, model, content, checksums)
                self._held[key] = entry, files.lock(entry.folder.with_suffix(".use"), shared=True)
                with suppress(OSError):
                    os.utime(entry.folder.with_name(_MANIFEST))
        return self._held[key][0]

    def discard(self, key: str) -> None:
        """Make the next `fetch` build it again. Another run that is reading it may go on."""
        if key in self._held:
            os.close(self._held.pop(key)[1])
        with self._changing(key):
            (self._root / key / _MANIFEST).unlink(missing_ok=True)
            self._remove(key)

    def release(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1][1])

    def items(self) -> list[Item]:
        """The longest unused first."""
        found = []
        for home in self._root.glob("*"):
            if not _is_entry(home):
                continue
            item = Item(home.name, None, None, _size_mb(home), 0.0)
            if listing := self._listing(home.name):
                with suppress(OSError):
                    item = Item(
                        home.name, listing.model, listing.content, item.size_mb, (home / _MANIFEST).stat().st_mtime
                    )
            found.append(item)
        return sorted(found, key=lambda item: item.used)

    def prune(self, limit_mb: float) -> list[Item]:
        """Remove what was never finished, and the longest unused until the rest fits. What is in use stays."""
        items, removed, self.unpruned_mb = self.items(), [], 0.0
        total_mb = sum(item.size_mb for item in items)
        for item in items:
            if item.used and total_mb <= limit_mb and limit_mb:
                break
            with suppress(BlockingIOError, PermissionError), self._changing(item.key, wait=False):
                if (item.used or not self.find(item.key)) and self._remove(item.key):  # or it was finished just now
                    total_mb -= item.size_mb
                    removed.append(item)
        return removed
