"""Content hashes, for cache keys and stable names."""

import hashlib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def of(*parts: Any) -> str:
    """The hash of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def of_sources(paths: Iterable[Path]) -> str:
    """The hash of these files, and of the Python files in these folders, wherever they lie."""
    files = (file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path]))
    return of(sorted((file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files))
