"""Decides which pages of a site need to be drawn again."""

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
    """Stores a hash of the data and code behind each page, so that an unchanged page is not drawn again."""

    def __init__(self, reports: Path, private: bool) -> None:
        self._reports = reports
        folders = (Path(__file__).parents[1] / package for package in _SOURCES)
        self._code = digest.of_sources([*folders, *page.TEMPLATES.iterdir()]), private
        self._outdated: set[str] = set()  # the names of the pages that were found outdated, until they are fetched
        self.drawn: list[str] = []  # the paths of the pages that were drawn again
        self.pages: set[str] = set()  # the paths of all pages that were fetched, whether drawn again or not

    def _checksum(self, path: str) -> str:
        """Return a hash of the page's file. It reveals that another command, such as `report`, replaced the page."""
        return hashlib.sha256((self._reports / path).read_bytes()).hexdigest()

    def _file(self, name: str) -> Path:
        return self._reports / ".stamps" / f"{digest.of(name)}.json"

    def _entry(self, name: str, sources: Any) -> tuple[str, Any] | None:
        """Return the page's path and value if it is up to date, and otherwise None."""
        with suppress(OSError, ValueError, TypeError):
            stamp, path, checksum, value = json.loads(self._file(name).read_bytes())
            if (stamp, checksum) == (digest.of(self._code, sources), self._checksum(path)):
                return path, value
        self._outdated.add(name)
        return None

    def is_outdated(self, name: str, sources: Any) -> bool:
        """Return whether the page must be drawn. It then counts as `drawn` even if another process draws it."""
        return self._entry(name, sources) is None

    def fetch(self, name: str, sources: Any, draw: Callable[[], tuple[str, Any]]) -> Any:
        """Call `draw` unless the page is up to date with `sources`, and return the value that belongs to the page.

        `draw` writes the page, and returns its path in the site and a value that JSON can hold. The value is cached
        under `name`, so that it is available without drawing the page again.
        """
        if not (entry := self._entry(name, sources)):
            path, value = entry = draw()
            stamp = digest.of(self._code, sources)
            write_atomically(self._file(name), json.dumps([stamp, path, self._checksum(path), value]))
        path, value = entry
        self.pages.add(path)
        if name in self._outdated:
            self._outdated.remove(name)
            self.drawn.append(path)
        return value
