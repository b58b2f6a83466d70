"""Parse the values of --backend and --option, and decide which backends a model runs on and in what order."""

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
    """Return whether the backend option with this BACKEND.NAME takes the path of a user's file as its value."""
    return option.rpartition(".")[2] in ("plugin_library", "timing_cache")


def _literal(text: str) -> Any:
    """Return the number or boolean that the text spells, or the text itself if it spells neither."""
    try:
        value = json.loads(text.lower())
    except ValueError:
        return text
    return value if isinstance(value, int | float) else text


def option_pairs(value: object, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (BACKEND.NAME, value) pairs from a BACKEND.NAME=VALUE string, a list of such strings, or nested tables."""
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
    """Return a keyword's value as the arguments of `--option`. Strings are kept as the user typed them."""
    if isinstance(value, Mapping):
        return [f"{name}={setting}" for name, setting in option_pairs(value)]
    return list(map(str, values.as_list(value)))


def check_options(label: str, value: object, base: Path) -> dict[str, Any]:
    """Check the value of --option, and return each setting by its BACKEND.NAME. Paths are made absolute."""
    settings = dict(option_pairs(value))
    for name, setting in settings.items():
        is_scalar = isinstance(setting, int | str) or (isinstance(setting, float) and math.isfinite(setting))
        if not re.fullmatch(r"[^.]+\.[\w.]+", name) or not is_scalar or setting == "":
            raise BadInput(f"{label} {name!r} is not BACKEND.NAME=VALUE, such as tensorrt.workspace_mb=3000")
        if names_a_file(name):
            settings[name] = values.existing(f"{label} {name}", setting, base)
    return settings


ALL = "all"
_GENERIC_NAMES = ("venv", ".venv", "env", ".env")  # an environment in such a folder takes the parent folder's name


@dataclass(frozen=True)
class BackendSpec:
    """A backend as the user chose it. None of the backend's code has been imported yet."""

    name: str  # the name in the backend's rows, such as "onnxruntime==1.24.1"
    variant: str  # the backend's name in the registry, such as "onnxruntime"
    file: str | None = None  # the user's FILE.py, or their ONNX file for the variant to run
    python: str | None = None  # the interpreter of NAME@PYTHON
    version: str | None = None  # the compiler version of NAME==VERSION, which is installed in a new environment
    by_name: bool = False  # whether the user named this backend, instead of getting it by default or through "all"
    implied: bool = False  # whether the backend was added only because a run needs a baseline
    slowdown: float = 0.0  # the share that `calibrate` adds to each measured time

    def is_meant_by(self, option: str) -> bool:
        """Return whether a BACKEND.NAME applies to this backend. BACKEND names a variant, or a whole compiler."""
        return not self.file and option.partition(".")[0] in (self.variant, self.variant.partition(":")[0])

    @property
    def is_onnx_file(self) -> bool:
        return self.file is not None and self.file.lower().endswith(".onnx")

    @property
    def argument(self) -> str:
        """Return the argument of --backend that selects this backend."""
        return f"{self.variant}@{self.python}" if self.python else self.file or self.name

    @staticmethod
    def plain(name: str) -> "BackendSpec":
        """Return the spec of a registered backend that runs in this Python and that the user did not name."""
        return BackendSpec(name, name)


def _in_other_python(variant: str, location: str, base: Path) -> BackendSpec:
    """Parse NAME@PYTHON, where PYTHON is an interpreter's path, an environment's folder or a command on PATH."""
    path = path_from(location, base)  # Resolving a symbolic link would lead out of the virtual environment.
    python = shutil.which(path / "bin" / "python" if path.is_dir() else path) or shutil.which(location)
    if python is None:
        raise BadInput(
            f"{variant}@{location}: {location!r} is neither a Python that can be run nor an environment's folder"
        )
    environment = Path(os.path.abspath(python)).parent.parent  # noqa: PTH100
    name = (environment.parent if environment.name in _GENERIC_NAMES else environment).name
    return BackendSpec(f"{variant}@{name or 'system'}", variant, python=str(Path(python).absolute()), by_name=True)


def _at_version(variant: str, text: str) -> BackendSpec:
    try:
        version = str(Version(text))
    except InvalidVersion as error:
        raise BadInput(f"{text!r} is no version of {variant}; give an exact version, such as 1.24.1") from error
    return BackendSpec(f"{variant}=={version}", variant, version=version, by_name=True)


def parse(argument: str, base: Path = Path()) -> BackendSpec:
    """Parse an argument of --backend. A relative path starts from `base`."""
    if argument.lower().endswith(".py"):
        path = spec.require_function(argument, "compile", "(module, example_inputs)", base)
        return BackendSpec(path.stem, path.stem, str(path), by_name=True)
    if argument.lower().endswith(".onnx"):
        path = Path(values.existing("--backend", argument, base))
        return BackendSpec(path.name, "onnxruntime", str(path), by_name=True)
    variant = variant_of(argument)
    if variant not in registry.names():
        raise unknown("backend", variant, registry.names())
    if (suffix := argument.removeprefix(variant)).startswith("@"):
        return _in_other_python(variant, suffix[1:], base)
    return _at_version(variant, suffix[2:]) if suffix else BackendSpec(variant, variant, by_name=True)


def check(label: str, value: object, base: Path) -> list[BackendSpec]:
    """Check the value of --backend, and return the named backends followed by the backends that "all" stands for."""
    arguments = [values.text(label, item) for item in values.as_list(value)]
    named = [parse(argument, base) for argument in arguments if argument != ALL]
    return named + [BackendSpec.plain(name) for name in registry.contenders() if ALL in arguments]


def require_distinct(noun: str, names: Sequence[str]) -> None:
    """Raise `BadInput` if a name occurs twice. `noun` says what the names belong to, such as "model"."""
    for name, count in Counter(names).items():
        if count > 1:
            raise BadInput(f"two {noun}s are named {name!r}, so their rows could not be told apart; rename or drop one")


def with_baseline(requested: Sequence[BackendSpec], baseline: str) -> tuple[BackendSpec, ...]:
    """Return the baseline followed by the requested backends, or by the default backends if none was requested."""
    # A backend that is both named and included in "all" is kept once, in its named form.
    distinct = [
        backend
        for backend in dict.fromkeys(requested)
        if backend.by_name or replace(backend, by_name=True) not in requested
    ]
    backends = distinct or [BackendSpec.plain(name) for name in registry.DEFAULT]
    implied = BackendSpec(baseline, baseline, implied=True)
    first = next((backend for backend in backends if backend.name == baseline and not backend.file), implied)
    return first, *(backend for backend in backends if backend != first)


def for_calibration(requested: Sequence[BackendSpec], baseline: str, slowdown: float) -> tuple[BackendSpec, ...]:
    """Return three copies of a backend for `calibrate`. Two are identical, and the third is slowed by `slowdown`."""
    if len(requested) > 1:
        raise BadInput(f"calibrate times one backend against itself, and {len(requested)} were given")
    backend = requested[0] if requested else parse(baseline)
    again = replace(backend, name=f"{backend.name}:again")
    slowed = replace(backend, name=f"{backend.name}:slowed", slowdown=slowdown)
    return backend, again, slowed
