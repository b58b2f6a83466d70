"""Match the paths in a labels file to the examples. The two may start from different folders."""

import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple
from unicodedata import normalize

Parts = tuple[str, ...]  # the folders of a path, followed by its file name


def comparable(name: str) -> str:
    """Return the name with one form for each accent and for every sort of space, which systems and editors change."""
    return re.sub(r"\s", " ", normalize("NFC", name))


def split(path: str) -> Parts:
    """Split a POSIX or Windows path into its parts, in their `comparable` form."""
    return tuple(part for part in re.split(r"[/\\]", comparable(path)) if part not in ("", "."))


class Match(NamedTuple):
    names: list[str]  # the examples that fit; more than a single name means that the path is ambiguous
    extra_folders: Parts  # the leading folders of the labelled path that the example's path lacks


class PathIndex:
    """Finds the examples whose path ends with a labelled path, or with whose path the labelled path ends."""

    def __init__(self, examples: Iterable[tuple[Parts, str]]) -> None:
        """Index pairs of a path and an example's name. An example may be listed under several paths."""
        self._by_path: dict[Parts, list[str]] = defaultdict(list)
        self._by_ending: dict[Parts, list[str]] = defaultdict(list)
        for parts, name in examples:
            self._by_path[parts].append(name)
            for start in range(1, len(parts)):
                self._by_ending[parts[start:]].append(name)

    def find(self, parts: Parts) -> Match | None:
        """Return the examples with exactly this path, or else with a longer path, or else with the longest ending."""
        if names := self._by_path.get(parts) or self._by_ending.get(parts):
            return Match(names, ())
        for start in range(1, len(parts)):
            if names := self._by_path.get(parts[start:]):
                return Match(names, parts[:start])
        return None
