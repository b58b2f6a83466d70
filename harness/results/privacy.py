"""Keep a machine's folders, its user's name and its secrets out of what is stored and shown, since runs get shared."""

import getpass
import os
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.paths import ROOT
from harness.core.rows import Row

_PROSE = ("reason", "note", "dropped_recipes", "why", "fix", "source_line")
_SECRET_NAME = (
    r"(?:[A-Z0-9]+_)*[A-Z0-9]*(?:TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIAL|KEY|AUTH|COOKIE)S?(?:_[A-Z0-9]+)*"
)
_SHORTEST_SECRET = 6  # "true" or "1" would match everywhere
# Accounts that name nobody, and are also words in compilers' messages.
_ROLES = frozenset(("root", "user", "admin", "runner", "ci", "test", "build", "dev", "python", "torch", "tvm", "ray"))
# Folders and secrets of another machine, in a run that was copied in.
_FOREIGN = (
    (r"(?:(?<![\w-])/(?:home|Users)/[^/\s'\":]+|(?<![\w.-])/root\b|\b[A-Z]:\\Users\\[^\\\s'\"]+)", "~"),
    (r"(?<=://)[^/\s@]+@", "[secret]@"),
    (rf"""(\b{_SECRET_NAME}(?:=|['"]: ?)['"]?)[^\s'"]+""", r"\1[secret]"),
)


def _rules(folders: Iterable[Path]) -> Iterator[tuple[str, str]]:
    secrets = [value for name, value in os.environ.items() if re.fullmatch(_SECRET_NAME, name.upper())]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            yield re.escape(secret), "[secret]"
    home = None if Path.home() == Path.home().parent else re.escape(str(Path.home()))
    if home:
        yield rf"(?<![\w-]){home}(?![\w/-])", "~"
    libraries = [sysconfig.get_path("stdlib"), *(entry for entry in sys.path if entry.endswith("-packages"))]
    known = {*folders, *map(Path, libraries), ROOT, Path.cwd(), Path.home(), Path(tempfile.gettempdir())}
    prefixes = sorted((str(folder) for folder in known if folder != folder.parent), key=len, reverse=True)
    yield rf"(?<![\w./-])(?:{'|'.join(map(re.escape, prefixes))})[/\\]", ""
    if home:  # within a longer path or an address
        yield rf"(?<![\w-]){home}(?=/)", "~"
    yield from _FOREIGN
    with suppress(KeyError, OSError):  # an account may have no name
        if (user := getpass.getuser()) not in _ROLES and len(user) > 2:
            yield rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "[user]"


class Scrubber:
    """Paths are cut down to what lies below these folders, the libraries, or the working or home folder."""

    def __init__(self, folders: Iterable[Path] = ()) -> None:
        self._rules = [(re.compile(pattern), replacement) for pattern, replacement in _rules(folders)]

    def __call__(self, text: str) -> str:
        for pattern, replacement in self._rules:
            text = pattern.sub(replacement, text)
        return text.encode(errors="replace").decode()

    def within(self, value: Any) -> Any:
        """Every string in what JSON can hold."""
        if isinstance(value, dict):
            return {key: self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.within, value))
        return self(value) if isinstance(value, str) else value

    def row(self, row: Row) -> Row:
        return replace(row, **{name: self.within(getattr(row, name)) for name in _PROSE})


def portable(argument: str) -> str:
    """A command-line argument, with an absolute path made relative to the working folder or cut to its name."""
    flag, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    path = Path(value)
    if not path.is_absolute():
        return argument
    return f"{flag}{equals}{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.name}"
