"""Content hashes, for cache keys and stable names."""

import hashlib
import json
import re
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


def slug(name: str) -> str:
    """A name that is safe in paths, links and other tools' pages. Different names get different ones."""
    safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
    return safe if safe == name and name[:1].isalnum() else f"{safe.lstrip('_-') or 'x'}-{of(name)[:6]}"
