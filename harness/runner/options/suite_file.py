"""Read a suite file, which lists models in TOML, with options for single models or for all of them."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.backends import registry
from harness.core import toml_file
from harness.core.arguments import Arguments
from harness.core.errors import BadInput, did_you_mean
from harness.core.model_spec import SYNTHETIC
from harness.core.paths import path_from
from harness.models import spec
from harness.programs.registry import TASKS
from harness.runner.options import backend_spec, schema, values
from harness.runner.options.model_config import ModelChoice

# An argument that may hold a path, as in FILE.py:FUNCTION, hf:FOLDER, NAME@PYTHON or BACKEND.NAME=FILE.
_WITH_PATH = re.compile(r"(?P<before>[\w.:-]+[@=]|hf:|detectron2:)?(?P<path>.+?)(?P<after>(?<=\.py):\w+)?")


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    """Put `place`, a position in the suite file, at the start of any `BadInput` that the block raises."""
    try:
        yield
    except BadInput as error:
        raise BadInput(f"{place}: {error}") from error


def _options(table: Mapping[str, Any], other_keys: Sequence[str], prefix: str, base: Path) -> dict[str, Any]:
    """Check and return the options in a TOML table, which may also hold `other_keys`.

    An error message begins with `prefix` and the faulty key.
    """
    valid_keys = [*other_keys, *schema.PER_MODEL]
    options = {}
    for key, value in table.items():
        with _errors_at(prefix + key):
            if key not in valid_keys:
                hint = did_you_mean(key, valid_keys) or f"the keys here are {', '.join(valid_keys)}"
                raise BadInput(f"unknown key {key!r}: {hint}")
            if key in schema.PER_MODEL:
                options[key] = schema.PER_MODEL[key].read(value, key, base)
    return options


def _entry(entry: Any, shared: Mapping[str, Any], place: str, base: Path) -> ModelChoice:
    """Parse an item of `models`, which is a table or a MODEL argument. `shared` holds the file's top-level options."""
    if not isinstance(entry, dict):
        with _errors_at(place):
            return ModelChoice(spec.parse(values.text("the model", entry), base), shared)
    overrides = _options(entry, ("model", "name"), f"{place}.", base)
    if "model" not in entry:
        raise BadInput(f'{place} lacks its model, such as model = "resnet50"')
    with _errors_at(f"{place}.model"):
        model = spec.parse(values.text("the model", entry["model"]), base)
    if "name" in entry:
        with _errors_at(f"{place}.name"):
            model = replace(model, name=values.text("name", entry["name"]))
    return ModelChoice(model, shared).overridden(overrides)


def read(name: str) -> list[ModelChoice]:
    """Return the models in the suite file at this path, each with its checked options."""
    content = toml_file.read(name, "the suite")
    base = path_from(name).parent
    shared = _options(content, ("models",), f"{name}, ", base)
    entries = content.get("models")
    if not entries or not isinstance(entries, list):
        raise BadInput(f'{name} lists no models: add models = ["resnet50"], or a [[models]] table for each')
    if len(entries) > values.MOST_CASES:
        raise BadInput(f"{name} has {len(entries):,} models, and the limit is {values.MOST_CASES:,} cases")
    return [_entry(entry, shared, f"{name}, models[{index}]", base) for index, entry in enumerate(entries)]


def _from_working_folder(word: str, base: Path) -> str:
    """Return an argument of a suite file in the folder `base`, with its path relative to the working folder."""
    parts = _WITH_PATH.fullmatch(word)
    is_name = word in (SYNTHETIC, backend_spec.ALL, *TASKS, *registry.names())
    if parts and not is_name and os.path.exists(path := path_from(parts["path"], base)):  # noqa: PTH110  # It never raises.
        return f"{parts['before'] or ''}{os.path.relpath(path)}{parts['after'] or ''}"
    return word


def arguments_for(name: str, model: str) -> Arguments | None:
    """Return the MODEL and the flags that do the same as a suite file's entry, or None if no entry has this model."""
    content = toml_file.read(name, "the suite")
    base = path_from(name).parent
    for choice, entry in zip(read(name), content["models"], strict=True):
        if choice.model.name == model:
            table = entry if isinstance(entry, dict) else {"model": entry}
            shared, own = ({key: keys[key] for key in schema.PER_MODEL if key in keys} for keys in (content, table))
            arguments = schema.as_arguments(ModelChoice(choice.model, shared).overridden(own).option_values)
            path_flags = {option.flag for option in schema.PER_MODEL.values() if option.has_paths}
            flags = [
                (flag, _from_working_folder(value, base) if value and flag in path_flags else value)
                for flag, value in arguments.flags
            ]
            return Arguments(
                [_from_working_folder(table["model"], base) if choice.model.file else table["model"]], flags
            )
    return None
