"""The catalogue of causes. CONTRIBUTING.md describes an entry."""

import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

UNKNOWN = "unknown"
UNKNOWN_FIX = "Search the tool's tracker for this message. 'torchderby explain MODEL --backend B' makes a reproduction."
_BLANK = re.compile(r"\{(\w+)(?::([^{}]*))?\}")


class Pattern(NamedTuple):
    """`needle` is the longest literal text in `regex`, which is far quicker to search for."""

    needle: str
    regex: re.Pattern[str]


def _pattern(text: str) -> Pattern:
    parts = _BLANK.split(text)
    plain, blanks = parts[::3], zip(parts[1::3], parts[2::3], strict=True)
    groups = [f"({'?:' if name == '_' else f'?P<{name}>'}{regex or '[^ ]+'})" for name, regex in blanks]
    whole = "".join(re.escape(piece) + group for piece, group in zip(plain, [*groups, ""], strict=True))
    return Pattern(max(plain, key=len), re.compile(whole))


@dataclass(frozen=True, kw_only=True)
class Cause:
    id: str
    tool: str
    patterns: tuple[Pattern, ...]
    cause: str
    fix: str
    source: str
    kind: Literal["failure", "slowdown", "notice"] = "failure"
    blame: str | None = None
    refines: str | None = None  # it is looked for only in the lines that follow that cause's
    needs: str | None = None  # text that must have come earlier
    gives_way_to: Sequence[str] = ()  # causes that say more about the same failure
    follows: bool = False  # it is often only the result of another error

    def is_explained_by(self, others: Collection[str]) -> bool:
        """Whether one of these causes, found in the same failure, takes its place."""
        if self.follows and any(not causes()[name].follows for name in others):
            return True
        return any(name in others for name in self.gives_way_to)

    def match(self, text: str) -> dict[str, str] | None:
        """What fills the blanks of the first pattern that is found."""
        found = (pattern.regex.search(text) for pattern in self.patterns if pattern.needle in text)
        return next((match.groupdict() for match in found if match), None)


def filled(text: str, blanks: Mapping[str, str]) -> str:
    """The text with each `{name}` replaced by what the pattern matched."""
    return _BLANK.sub(lambda blank: blanks[blank[1]][:160], text)


@cache
def causes() -> dict[str, Cause]:
    """Every cause by its id, in the order in which they are tried."""
    found = {}
    for file in sorted(Path(__file__).with_name("catalogue").glob("*.toml")):
        entries = tomllib.loads(file.read_text(encoding="utf-8"))
        shared = {"tool": entries.pop("tool", None)}
        for name, entry in entries.items():
            found[name] = Cause(id=name, **shared | entry | {"patterns": tuple(map(_pattern, entry["patterns"]))})
    return found
