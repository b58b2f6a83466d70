"""The environments of NAME==VERSION. uv makes each, in an entry of the cache."""

import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import InvalidVersion, Version

from harness.core import digest
from harness.core.errors import HarnessError
from harness.core.protocol import ListPackages
from harness.results.cache import BuildCost
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.processes import START_TIMEOUT_S
from harness.runner.workers import Worker, WorkerPool

_LONGEST_CAUSE = 300  # characters


class NotInstalled(HarnessError):
    """Its message is the reason of an unavailable row."""


def _uv(*arguments: str | Path, text: str = "") -> str:
    """Returns all that it prints."""
    if find_spec("uv") is None:
        raise NotInstalled("Another version needs uv, which is not installed; pip install uv.")
    command = [sys.executable, "-P", "-m", "uv", "--color=never", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        cause = re.sub(r"(?s)^.*?(×|error:)", "", done.stderr).partition("hint:")[0]
        cause = " ".join(re.sub(r"[│├╰─▶]", "", cause).split()).replace(" cause:", ":")[:_LONGEST_CAUSE]
        raise NotInstalled(f"uv cannot install it: {cause}")
    return done.stdout + done.stderr


def _make(folder: Path, requirements: Sequence[str], say: Callable[[str], None]) -> BuildCost:
    """uv's downloads are dropped afterwards, so that nothing outside our cache grows."""
    started, downloads = time.monotonic(), folder / "downloads"
    _uv("venv", "--python", sys.executable, "--allow-existing", "--cache-dir", downloads, folder)
    install = "pip", "install", "--python", str(folder), "--cache-dir", str(downloads), *requirements
    planned = re.findall(r"^ \+ (\S+)", _uv(*install, "--dry-run"), re.MULTILINE)
    say(f"For {requirements[0]}, uv will download {', '.join(planned)}")
    _uv(*install, "--compile-bytecode")
    shutil.rmtree(downloads)
    return BuildCost(time.monotonic() - started, 0.0)


def packages_of(worker: Worker, variant: str, device: str) -> list[str]:
    """The requirements of the backend's compiler, with the one that has its version first."""
    if not (packages := worker.call(ListPackages(backend=variant, device=device), START_TIMEOUT_S).requirements):
        raise NotInstalled(f"{variant} names no package in Backend.packages; install it yourself, and use NAME@PYTHON.")
    return packages


def python_of(pool: WorkerPool, worker: Worker, backend: BackendSpec, device: str, say: Callable[[str], None]) -> str:
    """That of the backend's version. It stays in the cache for as long as the pool lives."""
    first, *others = packages_of(worker, backend.variant, device)
    requirements = [f"{Requirement(first).name}=={backend.version}", *others]
    key = f"environment-{digest.of(requirements, sys.version, sys.base_prefix, sysconfig.get_platform())}"
    assert pool.environments is not None
    entry = pool.environments.fetch(
        key, lambda folder: _make(folder, requirements, say), requirements[0], "environment", checksums=False
    )
    return str(entry.folder / "bin" / "python")


def is_version(reported: str | None, wanted: str) -> bool:
    """Whether a backend's own version is that one. A build's label, such as +cu130, counts only if it was asked for."""
    try:
        found, asked = Version(str(reported).rpartition(" ")[2]), Version(wanted)
    except InvalidVersion:
        return False
    return asked == (found if asked.local else Version(found.public))


def releases_between(requirement: str, oldest: Version, newest: Version) -> list[Version]:
    """Those in uv's indexes, for any platform, in order and with both ends.

    uv lists no versions, so it is asked again and again for the newest below the last.
    """
    name, found = Requirement(requirement).name, [newest]
    resolve = "pip", "compile", "-", "--universal", "--no-deps", "--no-header", "--python", sys.executable
    while found[-1] > oldest:
        printed = _uv(*resolve, "--no-cache", text=f"{name}>={oldest},<{found[-1].public}")
        found.append(max(Version(one) for one in re.findall(r"^[\w.-]+==([^\s+;]+)", printed, re.MULTILINE)))
    return [oldest, *reversed(found[:-1])]
