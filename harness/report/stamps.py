"""What each page of the site was drawn from, so that only those whose sources changed are drawn again."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from harness.core import digest
from harness.report import html
from harness.store.files import write_atomically

_ROOMS = ("core", "report", "stats", "store", "track")  # the code that decides what a page holds


class Stamps:
    def __init__(self, reports: Path) -> None:
        self._reports = reports
        rooms = (Path(__file__).parents[1] / room for room in _ROOMS)
        self._code = digest.of_sources([*rooms, *html.TEMPLATES.iterdir()])
        self.drawn: list[str] = []

    def fetch(self, name: str, sources: Any, draw: Callable[[], tuple[str, Any]]) -> Any:
        """`draw` writes a page, and gives its path in the site and what to remember of it, which is returned."""
        file, stamp = self._reports / ".stamps" / f"{digest.of(name)}.json", digest.of(self._code, sources)
        with suppress(OSError, ValueError, TypeError):
            known, page, value = json.loads(file.read_bytes())
            if known == stamp and (self._reports / page).is_file():
                return value
        page, value = draw()
        write_atomically(file, json.dumps([stamp, page, value]))
        self.drawn.append(page)
        return value
