"""Tell, without importing any compiler, whether anything that a compiler's behaviour depends on may have changed."""

import os
import sys
import sysconfig
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from harness.core import digest

_SHELL_VARIABLES = ("_", "OLDPWD", "SHLVL")  # A shell changes these from one command to the next.
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


def _changed_ns(path: str) -> int | None:
    with suppress(OSError):
        return Path(path).stat().st_mtime_ns
    return None


def is_source_tree(package: str) -> bool:
    """Return whether the package is imported from outside the installed packages, where its code may be edited."""
    spec = find_spec(package)
    return bool(spec and spec.origin and not any(part.endswith("-packages") for part in Path(spec.origin).parts))


def package_folders() -> list[str]:
    """Return the folders in which this Python's packages are installed."""
    return [entry for entry in sys.path if entry.endswith("-packages")]


def digest_of() -> str:
    """Return a hash of the environment variables, of this boot, of the GPUs, and of when software was last installed.

    Installing or removing a package, a program or a library changes the time of the folder or the index that lists it.
    """
    variables = {name: value for name, value in os.environ.items() if name not in _SHELL_VARIABLES}
    others = [*os.get_exec_path(), *os.getenv("PYTHONPATH", "").split(os.pathsep), sysconfig.get_path("include")]
    changes = {path: _changed_ns(path) for path in (*package_folders(), *filter(None, others), "/etc/ld.so.cache")}
    boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else None
    return digest.of(sys.executable, variables, changes, boot, sorted(map(str, Path("/dev").glob("nvidia*"))))
