"""Read a TOML file that the user wrote."""

import tomllib
from typing import Any

from harness.core import text_files
from harness.core.errors import BadInput
from harness.core.paths import path_from

_LIMIT_BYTES = 4 << 20


def read(name: str, role: str) -> dict[str, Any]:
    """Return the file's content. An error puts `role`, such as "the suite" or "--expected", before the file name."""
    try:
        with path_from(name).open("rb") as file:
            data = file.read(_LIMIT_BYTES + 1)
    except OSError as error:
        raise BadInput(f"cannot read {role} {name}: {error.strerror}") from error
    if len(data) > _LIMIT_BYTES:
        raise BadInput(f"{role} {name} is beyond the limit of {_LIMIT_BYTES >> 20} MB")
    text = text_files.decode(data, f"{role} {name}")
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{role} {name} is not TOML: {error}") from error
