"""Which pages of a site need to be drawn again."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core import digest
from harness.report import page
from harness.results.files import write_atomically

_SOURCES = ("core", "report", "results")  # the packages whose code a page depends on


class PageHashes:
    """A hash of what each page was drawn from, so that only those whose sources changed are drawn again."""

    def __init__(self, reports: Path, private: bool) -> None:
        self._reports = reports
        folders = (Path(__file__).parents[1] / package for package in _SOURCES)
        self._code = digest.of_sources([*folders, *page.TEMPLATES.iterdir()]), private
        self.drawn: list[str] = []
        self.pages: set[str] = set()  # all that were fetched

    def _checksum(self, path: str) -> str:
        """Another command may have drawn the page since, in another way."""
        return hashlib.sha256((self._reports / path).read_bytes()).hexdigest()

    def fetch(self, name: str, sources: Any, draw: Callable[[], tuple[str, Any]]) -> Any:
        """`draw` writes a page, and gives its path in the site and what to remember of it, which is returned."""
        file, stamp = self._reports / ".stamps" / f"{digest.of(name)}.json", digest.of(self._code, sources)
        with suppress(OSError, ValueError, TypeError):
            known, path, checksum, value = json.loads(file.read_bytes())
            if (known, checksum) == (stamp, self._checksum(path)):
                self.pages.add(path)
                return value
        path, value = draw()
        write_atomically(file, json.dumps([stamp, path, self._checksum(path), value]))
        self.pages.add(path)
        self.drawn.append(path)
        return value
