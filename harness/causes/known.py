"""Load the catalogue of known causes. CONTRIBUTING.md describes the format of an entry."""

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
    """A message to look for. `needle` is the longest literal text in `regex`, and is much quicker to search for."""

    needle: str
    regex: re.Pattern[str]


def _compile_pattern(text: str) -> Pattern:
    """Compile a catalogue pattern, which is literal text with blanks written as `{name}` or `{name:regex}`.

    A blank without a regex matches a single word. A blank named `_` is not captured.
    """
    parts = _BLANK.split(text)
    literals = parts[::3]
    blanks = zip(parts[1::3], parts[2::3], strict=True)
    groups = [f"({'?:' if name == '_' else f'?P<{name}>'}{regex or '[^ ]+'})" for name, regex in blanks]
    whole = "".join(re.escape(piece) + group for piece, group in zip(literals, [*groups, ""], strict=True))
    return Pattern(max(literals, key=len), re.compile(whole))


@dataclass(frozen=True, kw_only=True)
class Cause:
    """An entry of the catalogue. Its `cause` and `fix` sentences may use the blanks of its patterns."""

    id: str
    tool: str
    patterns: tuple[Pattern, ...]
    cause: str
    fix: str
    source: str
    kind: Literal["failure", "slowdown", "notice"] = "failure"
    blame: str | None = None
    refines: str | None = None  # the id of a general cause; this cause is sought only at and just after its line
    needs: str | None = None  # text that the log must contain for this cause to apply
    gives_way_to: Sequence[str] = ()  # the ids of more specific causes, which hide this cause in the same failure
    wrong_answer_from: str | None = None  # a compiler, or "exporter"; the patterns then match a subgraph's operators
    follows: bool = False  # whether this error is often just a consequence of an earlier error

    def is_explained_by(self, cause_ids: Collection[str]) -> bool:
        """Return whether this cause should be hidden, given the ids of the causes seen in the same failure."""
        if self.follows and any(not causes()[name].follows for name in cause_ids):
            return True
        return any(name in cause_ids for name in self.gives_way_to)

    def match(self, text: str) -> dict[str, str] | None:
        """Return the blanks' values from the first pattern that occurs in the text, or None if no pattern occurs."""
        matches = (pattern.regex.search(text) for pattern in self.patterns if pattern.needle in text)
        return next((match.groupdict() for match in matches if match), None)


def filled(text: str, blanks: Mapping[str, str]) -> str:
    """Return the text with each `{name}` replaced by the value of that blank."""
    return _BLANK.sub(lambda blank: blanks[blank[1]][:160], text)


@cache
def causes() -> dict[str, Cause]:
    """Return every cause by its id, in the order in which the causes are tried."""
    catalogue = {}
    for file in sorted(Path(__file__).with_name("catalogue").glob("*.toml")):
        entries = tomllib.loads(file.read_text(encoding="utf-8"))
        shared = {"tool": entries.pop("tool", None)}
        for name, entry in entries.items():
            catalogue[name] = Cause(
                id=name, **shared | entry | {"patterns": tuple(map(_compile_pattern, entry["patterns"]))}
            )
    return catalogue
