"""Exports, references and builds, kept under a hash of all that went into them."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from harness.store.files import write_atomically

_MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Entry:
    """A finished folder, and the `facts` that were noted when it was made."""

    folder: Path
    facts: dict[str, Any]
    reused: bool


class Cache:
    def __init__(self, root: Path) -> None:
        self._root = root

    def find(self, key: str) -> Entry | None:
        """The entry, if it was finished and no file of it has gone missing or changed in size."""
        folder = self._root / key / "files"
        try:
            manifest = json.loads((self._root / key / _MANIFEST).read_bytes())
            whole = all((folder / name).stat().st_size == size for name, size in manifest["sizes"].items())
            return Entry(folder, manifest["facts"], reused=True) if whole else None
        except (OSError, ValueError, KeyError):
            return None

    def fetch(self, key: str, make: Callable[[Path], dict[str, Any]]) -> Entry:
        """The entry, made now if need be. If `make` raises, nothing is kept.

        Compilers write their folder's path into what they build, so an entry is made in place, and the manifest
        marks it as finished.
        """
        self._root.mkdir(parents=True, exist_ok=True)
        with FileLock(self._root / f"{key}.lock"):
            if found := self.find(key):
                return found
            self.discard(key)
            folder = self._root / key / "files"
            folder.mkdir(parents=True)
            try:
                facts = make(folder)
                sizes = {
                    str(file.relative_to(folder)): file.stat().st_size for file in folder.rglob("*") if file.is_file()
                }
                write_atomically(self._root / key / _MANIFEST, json.dumps({"facts": facts, "sizes": sizes}))
            except BaseException:
                self.discard(key)
                raise
            return Entry(folder, facts, reused=False)

    def discard(self, key: str) -> None:
        shutil.rmtree(self._root / key, ignore_errors=True)
