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
        self.drawn: list[str] = []  # the paths of the pages that were drawn again
        self.pages: set[str] = set()  # the paths of all pages that were fetched, whether drawn again or not

    def _checksum(self, path: str) -> str:
        """Return a hash of the page's file. It reveals that another command, such as `report`, replaced the page."""
        return hashlib.sha256((self._reports / path).read_bytes()).hexdigest()

    def fetch(self, name: str, sources: Any, draw: Callable[[], tuple[str, Any]]) -> Any:
        """Call `draw` unless the page is up to date with `sources`, and return the value that belongs to the page.

        `draw` writes the page, and returns its path in the site and a value that JSON can hold. The value is cached
        under `name`, so that it is available without drawing the page again.
        """
        file = self._reports / ".stamps" / f"{digest.of(name)}.json"
        stamp = digest.of(self._code, sources)
        with suppress(OSError, ValueError, TypeError):
            stored_stamp, path, checksum, value = json.loads(file.read_bytes())
            if (stored_stamp, checksum) == (stamp, self._checksum(path)):
                self.pages.add(path)
                return value
        path, value = draw()
        write_atomically(file, json.dumps([stamp, path, self._checksum(path), value]))
        self.pages.add(path)
        self.drawn.append(path)
        return value
