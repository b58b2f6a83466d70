"""What describes an option, and how a value is read for one. The options themselves are in `schema.py`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from harness.runner.options import values

COMMANDS = ("run", "check", "explain", "calibrate", "bisect")
# The headings of --help, in order.
COMMON, MODEL, DETECTOR, VERIFYING, TIMING, LIMITS, CLUSTER = GROUPS = (
    "common options",
    "model and inputs",
    "detectors",
    "verification",
    "timing",
    "limits and folders",
    "clusters",
)


@dataclass(frozen=True, kw_only=True)
class Option:
    attribute: str  # the name of its field
    name: str  # its keyword, and its key in a suite file; by default the attribute
    flag: str  # by default the name with dashes
    help: str
    check: Callable[..., Any]  # takes (label, value) as those in `values.py` do, and returns the field's value
    group: str = COMMON  # one of GROUPS
    metavar: str = "VALUE"
    accepts: Any = str  # the type of one value in Python. A flag's text is converted for int and float; bool has none
    default: Any = None  # as a user would give it, or a function that returns that. None is kept without a check
    default_text: str = ""  # describes the default, if its value does not
    variable: str = ""  # an environment variable that overrides the default
    commands: tuple[str, ...] = COMMANDS
    has_paths: bool = False  # `check` also takes the folder that relative paths start from
    may_change_on_resume: bool = False  # only for options of the whole run
    # For an option that takes a list and runs the model with each item: gives the words for one item in a title.
    axis: Callable[[Any], str] | None = None
    # For a flag that may be repeated: splits a keyword's value into the argument of each flag.
    repeats: Callable[[Any], list[Any]] | None = None

    def read(self, value: Any, label: str, base: Path) -> Any:
        """The checked value. For an axis it is a list without repeats."""
        context = [base] if self.has_paths else []
        if self.axis is None:
            return self.check(label, value, *context)
        items = values.as_list(value) or [value]  # an empty list is checked as an item, and so refused
        return list(dict.fromkeys(self.check(label, item, *context) for item in items))

    def from_argument(self, value: Any) -> Any:
        """The checked value of a flag or keyword, or with None, of the default."""
        label = self.flag
        if value is None and self.variable and os.environ.get(self.variable):
            value, label = os.environ[self.variable], f"${self.variable}"
        if value is None:
            value = self.default() if callable(self.default) else self.default
        if value is None:
            return None
        if self.axis and isinstance(value, str):
            value = [self._item(text.strip()) for text in value.split(",")]
        return self.read(value, label, Path())

    def _item(self, text: str) -> str | int:
        return int(text) if self.accepts is int and re.fullmatch(r"[-+]?[0-9]{1,99}", text) else text

    def as_flags(self, value: Any) -> list[tuple[str, str | None]]:
        """Return the flag, with its text, that gives this value. A flag that repeats is listed once for each item."""
        if self.accepts is bool:
            return [(self.flag, None)]
        if self.repeats:
            return [(self.flag, str(item)) for item in self.repeats(value)]
        texts = (f"{item:.15g}" if isinstance(item, float) else str(item) for item in values.as_list(value))
        return [(self.flag, ",".join(texts))]

    @property
    def placeholder(self) -> str:
        """What follows the flag in --help."""
        if self.accepts is bool:
            return ""
        return f"{self.metavar},..." if self.axis else self.metavar

    @property
    def shown_default(self) -> str:
        """The default in words, or "" if there is nothing to say."""
        text = self.default_text
        if not text and self.default:
            text = str(self.default)
        return f"${self.variable}, or {text}" if self.variable else text

    @property
    def description(self) -> str:
        return f"{self.help} (default: {self.shown_default})" if self.shown_default else self.help


def option(help: str, check: Callable[..., Any], **more: Any) -> Any:
    """A dataclass field that is an option. The arguments are the attributes of `Option`."""
    return field(metadata={"help": help, "check": check, **more})


def options_of(schema: type) -> dict[str, Option]:
    """The options that are the fields of a dataclass, by name."""
    found = {}
    for one in fields(schema):
        name = one.metadata.get("name", one.name)
        derived = {"attribute": one.name, "name": name, "flag": f"--{name.replace('_', '-')}"}
        found[name] = Option(**{**derived, **one.metadata})
    return found
