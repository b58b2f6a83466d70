"""The environments of NAME==VERSION. uv makes each, in an entry of the cache."""

import errno
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from harness.core import digest
from harness.core.errors import HarnessError
from harness.core.protocol import ListPackages
from harness.results.cache import BuildCost
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.processes.launcher import START_TIMEOUT_S
from harness.runner.processes.workers import Worker, WorkerPool

_LONGEST_CAUSE = 300  # characters


class NotInstalled(HarnessError):
    """Its message is the reason of an unavailable row."""


class _NoRelease(NotInstalled):
    """The index was read, and no release in it fits."""


def _uv(*arguments: str | Path, text: str = "", disk: Path | None = None) -> str:
    """Return all that it prints. If the `disk` that it writes to is full, that is no fault of the release."""
    if find_spec("uv") is None:
        raise NotInstalled("Another version needs uv, which is not installed; pip install uv.")
    command = [sys.executable, "-P", "-m", "uv", "--color=never", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if done.returncode:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            if os.strerror(number) in " ".join(done.stderr.split()):
                raise OSError(number, os.strerror(number), str(disk) if disk else None)
        cause = re.sub(r"(?s)^.*?(×|error:)", "", done.stderr).partition("hint:")[0]
        cause = " ".join(re.sub(r"[│├╰─▶]", "", cause).split()).replace(" cause:", ":")[:_LONGEST_CAUSE]
        kind = _NoRelease if "No solution found" in done.stderr else NotInstalled
        raise kind(f"uv cannot install it: {cause}")
    return done.stdout + done.stderr


def _release(requirement: str, *flags: str) -> Version | None:
    """Return the release that uv chooses for this requirement on any platform, or None if none fits."""
    resolve = "pip", "compile", "-", "--universal", "--no-deps", "--no-header", "--python", sys.executable, "--no-cache"
    try:
        printed = _uv(*resolve, *flags, text=requirement)
    except _NoRelease:
        return None
    return max(Version(found) for found in re.findall(r"^[\w.-]+==([^\s+;]+)", printed, re.MULTILINE))


def _pinned(requirement: str, version: str) -> str:
    """A version that is no release, such as TensorRT's 11.4, stands for the first release that begins with it."""
    wanted = Requirement(requirement)
    if Version(version).base_version == version and not _release(f"{wanted.name}=={version}"):
        version = str(_release(f"{wanted.name}=={version}.*", "--resolution=lowest") or version)
    wanted.specifier = SpecifierSet(f"=={version}")
    return str(wanted)


def _make(folder: Path, requirements: Sequence[str], say: Callable[[str], None]) -> BuildCost:
    """uv's downloads are dropped afterwards, so that nothing outside our cache grows."""
    started, downloads = time.monotonic(), folder / "downloads"
    uv = partial(_uv, disk=folder.parents[1])
    uv("venv", "--python", sys.executable, "--allow-existing", "--cache-dir", downloads, folder)
    install = "pip", "install", "--python", str(folder), "--cache-dir", str(downloads), *requirements
    planned = re.findall(r"^ \+ (\S+)", uv(*install, "--dry-run"), re.MULTILINE)
    say(f"For {requirements[0]}, uv will download {', '.join(planned)}")
    uv(*install, "--compile-bytecode")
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
    version = str(backend.version)
    key = f"environment-{digest.of(first, version, others, sys.version, sys.base_prefix, sysconfig.get_platform())}"

    def make(folder: Path) -> BuildCost:
        return _make(folder, [_pinned(first, version), *others], say)

    assert pool.environments is not None
    entry = pool.environments.fetch(key, make, f"{Requirement(first).name}=={version}", "environment", checksums=False)
    return str(entry.folder / "bin" / "python")


def is_version(reported: str | None, wanted: str) -> bool:
    """Whether a backend's own version is that one. A build's label, such as +cu130, counts only if it was asked for."""
    try:
        found, asked = Version(str(reported).rpartition(" ")[2]), Version(wanted)
    except InvalidVersion:
        return False
    if asked.base_version == wanted and found.release[:-1][: len(asked.release)] == asked.release:
        return True  # as 11.4.0.77 is for 11.4
    return asked == (found if asked.local else Version(found.public))


def releases_between(requirement: str, oldest: Version, newest: Version) -> list[Version]:
    """Those in uv's indexes, for any platform, in order and with both ends.

    uv lists no versions, so it is asked again and again for the newest below the last. The ends are never asked for,
    since they may be yanked, pre-releases or builds with a label.
    """
    above_oldest = f"{Requirement(requirement).name}>={oldest.public},!={oldest.public}"
    found = [newest]
    while release := _release(f"{above_oldest},<{found[-1].public}", "--prerelease=disallow"):
        found.append(release)
    return [oldest, *reversed(found)]
