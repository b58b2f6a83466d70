"""Define `Option`, which describes an option and reads its value. The options themselves are in `schema.py`."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from harness.runner.options import values

COMMANDS = ("run", "check", "explain", "tune", "calibrate", "bisect")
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
    """An option, which a user sets with a flag, a Python keyword or, if it is per model, a key in a suite file.

    Declare an option as a field in `schema.py`. `option()` takes `help` and `check`, and the rest as keywords:

        timeout_s: float = option("fail a slower stage", values.seconds, name="timeout", accepts=float, default=1200)

    This defines the flag `--timeout` and the keyword `timeout`. The code reads the checked value from `timeout_s`.

    Attributes:
        attribute: The name of the dataclass field that holds the checked value. `options_of` fills this in.
        name: The Python keyword, and the key in a suite file. The default is the field's name.
        flag: The command-line flag. The default is `name`, with "--" in front and dashes for underscores.
        help: The text for `--help` and the reference page. Start with a lower-case verb, and end without a full stop.
        check: A function that takes `(label, value)` and returns the value for the field, or raises `BadInput`.
            `label` is what an error should call the value. `values.py` has the common checks.
        group: The heading under which `--help` lists the option, from `GROUPS`.
        metavar: The word that stands for the value in `--help`.
        accepts: The Python type of a single value, as the signature of `harness.run` shows it. With `int` or `float`,
            the flag's text is converted before `check` gets it. With `bool`, the flag takes no value.
        default: The default as a user would write it, such as "20GB", or a function that returns the default. It goes
            through `check` like any other value, unless it is None.
        default_text: The words that describe the default in `--help`. Without them, `default` itself is shown.
        variable: The name of an environment variable that replaces the default when it is set.
        commands: The commands that accept the option.
        has_paths: Whether the value can name a file or folder. If so, `check` gets a third argument: the folder that
            relative paths start from, which for a suite file is that file's folder.
        may_change_on_resume: Whether `--resume` accepts a new value. Only a field of `RunFields` may set this.
        axis: Set this to let a per-model option take a list, so that the model runs once for each item. The function
            turns an item into its words in the model's title, such as "batch 4". `check` gets each item separately.
        repeats: Set this to let the flag be repeated. The function splits a keyword's value into a list, with an
            argument for each repetition of the flag. `check` gets all the arguments together.
    """

    attribute: str
    name: str
    flag: str
    help: str
    check: Callable[..., Any]
    group: str = COMMON
    metavar: str = "VALUE"
    accepts: Any = str
    default: Any = None
    default_text: str = ""
    variable: str = ""
    commands: tuple[str, ...] = COMMANDS
    has_paths: bool = False
    may_change_on_resume: bool = False
    axis: Callable[[Any], str] | None = None
    repeats: Callable[[Any], list[Any]] | None = None

    def read(self, value: Any, label: str, base: Path) -> Any:
        """Check a value, and return it in the field's form. For an axis, return a list without duplicates."""
        base_argument = [base] if self.has_paths else []
        if self.axis is None:
            return self.check(label, value, *base_argument)
        items = values.as_list(value) or [value]  # An empty list becomes an item, so that `check` refuses it.
        return list(dict.fromkeys(self.check(label, item, *base_argument) for item in items))

    def from_argument(self, value: Any) -> Any:
        """Check and return the value of a flag or keyword. None selects the environment variable or the default."""
        label = self.flag
        if value is None and self.variable and os.environ.get(self.variable):
            value, label = os.environ[self.variable], f"${self.variable}"
        if value is None:
            value = self.default() if callable(self.default) else self.default
        if value is None:
            return None
        if self.axis and isinstance(value, str):
            value = [self._parse_item(text.strip()) for text in value.split(",")]
        return self.read(value, label, Path())

    def _parse_item(self, text: str) -> str | int:
        """Return an item of a comma-separated list, converted to `int` if the option takes integers and it parses."""
        return int(text) if self.accepts is int and re.fullmatch(r"[-+]?[0-9]{1,99}", text) else text

    def as_flags(self, value: Any) -> list[tuple[str, str | None]]:
        """Return the (flag, argument) pairs that set this value. A flag that repeats has a pair for each item."""
        if self.accepts is bool:
            return [(self.flag, None)]
        if self.repeats:
            return [(self.flag, str(item)) for item in self.repeats(value)]
        texts = (f"{item:.15g}" if isinstance(item, float) else str(item) for item in values.as_list(value))
        return [(self.flag, ",".join(texts))]

    @property
    def placeholder(self) -> str:
        """Return the text that follows the flag in --help, such as "N,..."."""
        if self.accepts is bool:
            return ""
        return f"{self.metavar},..." if self.axis else self.metavar

    @property
    def shown_default(self) -> str:
        """Return the default as --help describes it, or "" if there is no default to show."""
        text = self.default_text
        if not text and self.default:
            text = str(self.default)
        return f"${self.variable}, or {text}" if self.variable else text

    @property
    def description(self) -> str:
        """Return the help text, followed by the default."""
        return f"{self.help} (default: {self.shown_default})" if self.shown_default else self.help


def option(help: str, check: Callable[..., Any], **attributes: Any) -> Any:
    """Return a dataclass field that declares an option. The arguments are the attributes of `Option`."""
    return field(metadata={"help": help, "check": check, **attributes})


def options_of(schema: type) -> dict[str, Option]:
    """Return the options that the fields of a dataclass declare, by name."""
    options = {}
    for declaration in fields(schema):
        name = declaration.metadata.get("name", declaration.name)
        derived = {"attribute": declaration.name, "name": name, "flag": f"--{name.replace('_', '-')}"}
        options[name] = Option(**{**derived, **declaration.metadata})
    return options
