"""Convert dataclasses to JSON and back, for data that is stored or sent between processes."""

import json
import os
from dataclasses import asdict, is_dataclass
from pathlib import Path
from typing import Any, TypeVar

import dacite

Record = TypeVar("Record")

_CONFIG = dacite.Config(cast=[tuple, Path])


def _to_json_value(value: Any) -> Any:
    return asdict(value) if is_dataclass(value) and not isinstance(value, type) else os.fspath(value)


def dumps(value: Any, **options: Any) -> str:
    """Serialise like `json.dumps`, but also accept dataclasses and paths."""
    return json.dumps(value, default=_to_json_value, **options)


def parse(record_type: type[Record], fields: dict[str, Any]) -> Record:
    """Build a dataclass from parsed JSON. Raise `ValueError`, naming the field, if a field is missing or mistyped."""
    try:
        return dacite.from_dict(record_type, fields, _CONFIG)
    except dacite.DaciteError as error:
        raise ValueError(str(error)) from error
