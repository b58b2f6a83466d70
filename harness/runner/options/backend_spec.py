"""The values of --backend and --option, and which backends a model runs on, in what order."""

import json
import math
import os
import re
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from packaging.version import InvalidVersion, Version

from harness.backends import registry
from harness.core.errors import BadInput, unknown
from harness.core.paths import path_from
from harness.core.rows import variant_of
from harness.models import spec
from harness.runner.options import values


def names_a_file(option: str) -> bool:
    """Whether the value of this BACKEND.NAME is the path of one of the user's files."""
    return option.rpartition(".")[2] in ("plugin_library", "timing_cache")


def _literal(text: str) -> Any:
    """The number or boolean that the text spells, or else the text."""
    try:
        value = json.loads(text.lower())
    except ValueError:
        return text
    return value if isinstance(value, int | float) else text


def option_pairs(value: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Each BACKEND.NAME with its value, from one BACKEND.NAME=VALUE, a list of those, or nested tables."""
    if not isinstance(value, Mapping):
        for item in values.as_list(value):
            name, equals, text = str(item).partition("=")
            yield name.strip(), _literal(text.strip()) if equals else None
        return
    for key, inner in value.items():
        if isinstance(inner, Mapping):
            yield from option_pairs(inner, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", inner


def option_words(value: object) -> list[str]:
    """Return a keyword's value as the arguments of `--option`. Texts are kept as they were typed."""
    if isinstance(value, Mapping):
        return [f"{name}={setting}" for name, setting in option_pairs(value)]
    return list(map(str, values.as_list(value)))


def check_options(label: str, value: object, base: Path) -> dict[str, Any]:
    found = dict(option_pairs(value))
    for name, one in found.items():
        is_scalar = isinstance(one, int | str) or (isinstance(one, float) and math.isfinite(one))
        if not re.fullmatch(r"[^.]+\.[\w.]+", name) or not is_scalar or one == "":
            raise BadInput(f"{label} {name!r} is not BACKEND.NAME=VALUE, such as tensorrt.workspace_mb=3000")
        if names_a_file(name):
            found[name] = values.existing(f"{label} {name}", one, base)
    return found


ALL = "all"
_GENERIC_NAMES = ("venv", ".venv", "env", ".env")  # such an environment is named after its parent folder


@dataclass(frozen=True)
class BackendSpec:
    name: str
    variant: str  # its name in the registry
    file: str | None = None  # the user's FILE.py, or their ONNX file for the variant to run
    python: str | None = None  # the interpreter that it runs in, if that is not ours
    version: str | None = None  # of its compiler, if it is to run in an environment that is made for that
    by_name: bool = False  # the user asked for it, and did not just get the defaults or all
    implied: bool = False  # it is there only since a run needs a baseline
    slowdown: float = 0.0  # the share that `calibrate` adds to each measured time

    def is_meant_by(self, option: str) -> bool:
        """Whether BACKEND.NAME is for this backend. BACKEND is one variant, or a compiler with all of its variants."""
        return not self.file and option.partition(".")[0] in (self.variant, self.variant.partition(":")[0])

    @property
    def argument(self) -> str:
        """As --backend takes it."""
        return f"{self.variant}@{self.python}" if self.python else self.file or self.name

    @staticmethod
    def plain(name: str) -> "BackendSpec":
        return BackendSpec(name, name)


def _in_other_python(variant: str, where: str, base: Path) -> BackendSpec:
    path = path_from(where, base)  # a link must not be resolved, or its environment is lost
    python = shutil.which(path / "bin" / "python" if path.is_dir() else path) or shutil.which(where)
    if python is None:
        raise BadInput(f"{variant}@{where}: {where!r} is neither a Python that can be run nor an environment's folder")
    home = Path(os.path.abspath(python)).parent.parent  # noqa: PTH100
    name = (home.parent if home.name in _GENERIC_NAMES else home).name
    return BackendSpec(f"{variant}@{name or 'system'}", variant, python=str(Path(python).absolute()), by_name=True)


def _at_version(variant: str, text: str) -> BackendSpec:
    try:
        version = str(Version(text))
    except InvalidVersion as error:
        raise BadInput(f"{text!r} is no version of {variant}; give an exact one, such as 1.24.1") from error
    return BackendSpec(f"{variant}=={version}", variant, version=version, by_name=True)


def parse(argument: str, base: Path = Path()) -> BackendSpec:
    if argument.lower().endswith(".py"):
        path = spec.require_function(argument, "compile", "(module, example_inputs)", base)
        return BackendSpec(path.stem, path.stem, str(path), by_name=True)
    if argument.lower().endswith(".onnx"):
        path = Path(values.existing("--backend", argument, base))
        return BackendSpec(path.name, "onnxruntime", str(path), by_name=True)
    variant = variant_of(argument)
    if variant not in registry.names():
        raise unknown("backend", variant, registry.names())
    if (rest := argument.removeprefix(variant)).startswith("@"):
        return _in_other_python(variant, rest[1:], base)
    return _at_version(variant, rest[2:]) if rest else BackendSpec(variant, variant, by_name=True)


def check(label: str, value: object, base: Path) -> list[BackendSpec]:
    arguments = [values.text(label, item) for item in values.as_list(value)]
    named = [parse(argument, base) for argument in arguments if argument != ALL]
    return named + [BackendSpec.plain(name) for name in registry.contenders() if ALL in arguments]


def require_distinct(kind: str, names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise BadInput(f"two {kind}s are named {name!r}, so their rows could not be told apart; rename or drop one")


def with_baseline(named: Sequence[BackendSpec], baseline: str) -> tuple[BackendSpec, ...]:
    """The baseline, and then those that were named, or else the defaults."""
    once = [one for one in dict.fromkeys(named) if one.by_name or replace(one, by_name=True) not in named]
    chosen = once or [BackendSpec.plain(name) for name in registry.DEFAULT]
    implied = BackendSpec(baseline, baseline, implied=True)
    first = next((one for one in chosen if one.name == baseline and not one.file), implied)
    return first, *(one for one in chosen if one != first)


def for_calibration(named: Sequence[BackendSpec], baseline: str, slowdown: float) -> tuple[BackendSpec, ...]:
    """One backend three times: as it is, the same again, and slowed by a known share."""
    if len(named) > 1:
        raise BadInput(f"calibrate times one backend against itself, and {len(named)} were given")
    one = named[0] if named else parse(baseline)
    return one, replace(one, name=f"{one.name}:again"), replace(one, name=f"{one.name}:slowed", slowdown=slowdown)
