"""Remove a machine's folders, user name and secrets from text that is stored or shown, since users share their runs."""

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

_FREE_TEXT_FIELDS = ("reason", "note", "public_reason", "public_note", "dropped_recipes", "why", "fix", "source_line")
_SECRET_NAME = (
    r"(?:[A-Z0-9]+_)*[A-Z0-9]*(?:TOKEN|SECRET|PASSWORD|PASSWD|PASS|CREDENTIAL|KEY|AUTH|COOKIE)S?(?:_[A-Z0-9]+)*"
)
_SHORTEST_SECRET = 6  # Shorter values, such as "true" or "1", would match everywhere.
# These account names identify no person, and also occur as ordinary words in compilers' messages.
_GENERIC_ACCOUNTS = frozenset(
    ("root", "user", "admin", "runner", "ci", "test", "build", "dev", "python", "torch", "tvm", "ray")
)
# These rules recognise home folders and secrets by their form, so they also cover a run from another machine.
_GENERAL_RULES = (
    (r"(?:(?<![\w-])/(?:home|Users)/[^/\s'\":]+|(?<![\w.-])/root\b|\b[A-Z]:\\Users\\[^\\\s'\"]+)", "~"),
    (r"(?<=://)[^/\s@]+@", "[secret]@"),
    (rf"""(\b{_SECRET_NAME}(?:=|['"]: ?)['"]?)[^\s'"]+""", r"\1[secret]"),
)


_ADDRESS = re.compile(
    r"""\b([a-z][a-z0-9+.-]{0,30}://)(?:[^/\s]*@)?([\w.:\[\]-]*)(?:[/?#][^\s"'`<>]*[^\s"'`<>.,;:)\]])?""", re.IGNORECASE
)


def hosts_only(text: str) -> str:
    """Cut each address in the text down to its scheme, host and port, since any other part of it may hold a token."""
    return _ADDRESS.sub(r"\1\2", text)


def _rules(folders: Iterable[Path]) -> Iterator[tuple[str, str]]:
    """Yield pairs of a regular expression and its replacement, in the order in which they must be applied."""
    secrets = [value for name, value in os.environ.items() if re.fullmatch(_SECRET_NAME, name.upper())]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            yield re.escape(secret), "[secret]"
    home = None if Path.home() == Path.home().parent else re.escape(str(Path.home()))
    if home:
        yield rf"(?<![\w-]){home}(?![\w/-])", "~"
    libraries = [sysconfig.get_path("stdlib"), *(entry for entry in sys.path if entry.endswith("-packages"))]
    private_folders = {*folders, *map(Path, libraries), ROOT, Path.cwd(), Path.home(), Path(tempfile.gettempdir())}
    prefixes = sorted((str(folder) for folder in private_folders if folder != folder.parent), key=len, reverse=True)
    yield rf"(?<![\w./-])(?:{'|'.join(map(re.escape, prefixes))})[/\\]", ""
    if home:  # The home folder may also appear inside a longer path or a URL.
        yield rf"(?<![\w-]){home}(?=/)", "~"
    yield from _GENERAL_RULES
    with suppress(KeyError, OSError):  # An account may have no name.
        if (user := getpass.getuser()) not in _GENERIC_ACCOUNTS and len(user) > 2:
            yield rf"(?<![^\W_]){re.escape(user)}(?![^\W_])", "[user]"


class Scrubber:
    """Removes secrets, the user's name and private folders from text.

    A path loses its prefix if it lies in any of `folders`, in a library, or in the working, home or temporary folder.
    For text that is `published`, each address is also cut down to its host.
    """

    def __init__(self, folders: Iterable[Path] = (), published: bool = False) -> None:
        self._published = published
        self._rules = [(re.compile(pattern), replacement) for pattern, replacement in _rules(folders)]

    def __call__(self, text: str) -> str:
        text = hosts_only(text) if self._published else text
        for pattern, replacement in self._rules:
            text = pattern.sub(replacement, text)
        return text.encode(errors="replace").decode()

    def within(self, value: Any) -> Any:
        """Return a copy of a JSON value with every string scrubbed, except the keys of dicts."""
        if isinstance(value, dict):
            return {key: self.within(item) for key, item in value.items()}
        if isinstance(value, list):
            return list(map(self.within, value))
        return self(value) if isinstance(value, str) else value

    def row(self, row: Row) -> Row:
        """Return a copy of the row with its free-text fields scrubbed."""
        scope = row.scope and replace(row.scope, fixed=self.within(row.scope.fixed))
        parts = row.parts and [replace(part, reason=self.within(part.reason)) for part in row.parts]
        texts = {name: self.within(getattr(row, name)) for name in _FREE_TEXT_FIELDS}
        return replace(row, scope=scope, parts=parts, **texts)


def portable(argument: str) -> str:
    """Return a command-line argument without the folders of this machine.

    An absolute path becomes relative to the working folder. If it lies elsewhere, only its last part is kept.
    """
    flag, equals, value = argument.partition("=") if argument.startswith("--") else ("", "", argument)
    path = Path(value)
    if not path.is_absolute():
        return argument
    return f"{flag}{equals}{path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path.name}"
