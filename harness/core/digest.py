"""Content hashes, for cache keys and stable names."""

import hashlib
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def of(*parts: Any) -> str:
    """Return a hash of values that JSON can represent."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def of_sources(paths: Iterable[Path]) -> str:
    """Return a hash of these files and of the Python files in these folders.

    The hash covers each file's name and content, and not its location.
    """
    files = (file for path in paths for file in (path.rglob("*.py") if path.is_dir() else [path]))
    return of(sorted((file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in files))


def slug(name: str) -> str:
    """Return a form of the name that is safe in paths, URLs and other tools' pages.

    A name that had to be changed gets a short hash appended, so that different names keep different slugs.
    """
    safe = re.sub(r"[^A-Za-z0-9_-]+", "_", name)[:80]
    return safe if safe == name and name[:1].isalnum() else f"{safe.lstrip('_-') or 'x'}-{of(name)[:6]}"
