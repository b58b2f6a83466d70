"""Locate our own packages, and resolve the paths that a user gives."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[2]  # the folder that holds harness/ and suites/
PACKAGES = (ROOT / "harness", ROOT / "suites")


def path_from(argument: str, base: Path = Path()) -> Path:
    """Return the argument as an absolute path, with `~` expanded. A relative path starts from `base`."""
    # Path.expanduser would raise an error for `~name` if no such user exists.
    return (base / os.path.expanduser(argument)).absolute()  # noqa: PTH111
