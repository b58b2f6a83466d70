"""Create a virtual environment with uv for each NAME==VERSION backend. Each environment is an entry of the cache."""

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
from harness.results import privacy
from harness.results.cache import BuildCost
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.processes.launcher import START_TIMEOUT_S
from harness.runner.processes.workers import Worker, WorkerPool

_LONGEST_CAUSE = 300  # characters
_NO_WRAPPING = {"UV_NO_WRAP": "1"}  # An address that uv splits across lines could not be recognised.


class NotInstalled(HarnessError):
    """A release could not be installed. The message becomes the reason of an unavailable row."""


class _NoRelease(NotInstalled):
    """uv could read the package index, but no release in it meets the requirement."""


def _uv(*arguments: str | Path, text: str = "", disk: Path | None = None) -> str:
    """Run uv with `text` as its standard input, and return its standard output followed by its standard error.

    Raise `NotInstalled` if uv fails. A full or read-only disk is not the release's fault, so it raises an `OSError`
    that names `disk`, the folder that uv writes to.
    """
    if find_spec("uv") is None:
        raise NotInstalled("Another version needs uv, which is not installed; pip install uv.")
    command = [sys.executable, "-P", "-m", "uv", "--color=never", *map(str, arguments)]
    process = subprocess.run(
        command, input=text, capture_output=True, text=True, check=False, env=os.environ | _NO_WRAPPING
    )
    if process.returncode:
        for number in (errno.ENOSPC, errno.EDQUOT, errno.EROFS):
            if os.strerror(number) in " ".join(process.stderr.split()):
                raise OSError(number, os.strerror(number), str(disk) if disk else None)
        cause = re.sub(r"(?s)^.*?(×|error:)", "", privacy.hosts_only(process.stderr)).partition("hint:")[0]
        cause = " ".join(re.sub(r"[│├╰─▶]", "", cause).split()).replace(" cause:", ":")[:_LONGEST_CAUSE]
        error_type = _NoRelease if "No solution found" in process.stderr else NotInstalled
        raise error_type(f"uv cannot install the release: {cause}")
    return process.stdout + process.stderr


def _release(requirement: str, *flags: str) -> Version | None:
    """Return the release that uv chooses for this requirement on any platform, or None if none fits."""
    resolve = "pip", "compile", "-", "--universal", "--no-deps", "--no-header", "--python", sys.executable, "--no-cache"
    try:
        printed = _uv(*resolve, *flags, text=requirement)
    except _NoRelease:
        return None
    return max(Version(version) for version in re.findall(r"^[\w.-]+==([^\s+;]+)", printed, re.MULTILINE))


def _pinned(requirement: str, version: str) -> str:
    """Return the requirement pinned to this version.

    A version that is not a release, such as TensorRT's 11.4, stands for the first release that begins with it.
    """
    pinned = Requirement(requirement)
    if Version(version).base_version == version and not _release(f"{pinned.name}=={version}"):
        version = str(_release(f"{pinned.name}=={version}.*", "--resolution=lowest") or version)
    pinned.specifier = SpecifierSet(f"=={version}")
    return str(pinned)


def _make(folder: Path, requirements: Sequence[str], say: Callable[[str], None]) -> BuildCost:
    """Create an environment with these requirements in `folder`, and return how long that took.

    uv downloads into a subfolder, which is deleted afterwards, so that uv's own cache does not grow.
    """
    started = time.monotonic()
    downloads = folder / "downloads"
    uv = partial(_uv, disk=folder.parents[1])
    uv("venv", "--python", sys.executable, "--allow-existing", "--cache-dir", downloads, folder)
    install = "pip", "install", "--python", str(folder), "--cache-dir", str(downloads), *requirements
    planned = re.findall(r"^ \+ (\S+)", uv(*install, "--dry-run"), re.MULTILINE)
    say(f"For {requirements[0]}, uv will download {', '.join(planned)}")
    uv(*install, "--compile-bytecode")
    shutil.rmtree(downloads)
    return BuildCost(time.monotonic() - started, 0.0)


def packages_of(worker: Worker, variant: str, device: str) -> list[str]:
    """Return the requirements of the backend's compiler. The first is the package that has the compiler's version."""
    if not (packages := worker.call(ListPackages(backend=variant, device=device), START_TIMEOUT_S).requirements):
        raise NotInstalled(f"{variant} names no package in Backend.packages; install it yourself, and use NAME@PYTHON.")
    return packages


def python_of(pool: WorkerPool, worker: Worker, backend: BackendSpec, device: str, say: Callable[[str], None]) -> str:
    """Return the interpreter of the environment for a NAME==VERSION backend, creating the environment if necessary.

    The environment cannot be pruned from the cache until the pool is closed.
    """
    compiler, *companions = packages_of(worker, backend.variant, device)
    version = str(backend.version)
    contents = digest.of(compiler, version, companions, sys.version, sys.base_prefix, sysconfig.get_platform())
    key = f"environment-{contents}"

    def make(folder: Path) -> BuildCost:
        return _make(folder, [_pinned(compiler, version), *companions], say)

    assert pool.environments is not None
    entry = pool.environments.fetch(
        key, make, f"{Requirement(compiler).name}=={version}", "environment", checksums=False
    )
    return str(entry.folder / "bin" / "python")


def is_version(reported: str | None, requested: str) -> bool:
    """Return whether the version that a backend reports is the requested version.

    A local label, such as +cu130, is compared only if the requested version has such a label.
    """
    try:
        actual = Version(str(reported).rpartition(" ")[2])
        expected = Version(requested)
    except InvalidVersion:
        return False
    if expected.base_version == requested and actual.release[:-1][: len(expected.release)] == expected.release:
        return True  # The request is a prefix of the reported version, as 11.4 is of 11.4.0.77.
    return expected == (actual if expected.local else Version(actual.public))


def releases_between(requirement: str, oldest: Version, newest: Version) -> list[Version]:
    """Return the package's releases from `oldest` to `newest` inclusive, in order, for any platform.

    uv cannot list versions, so this repeatedly asks it for the newest release below the previous answer. The two ends
    are not looked up, because they may be yanked releases, pre-releases or builds with a local label.
    """
    above_oldest = f"{Requirement(requirement).name}>={oldest.public},!={oldest.public}"
    releases = [newest]
    while release := _release(f"{above_oldest},<{releases[-1].public}", "--prerelease=disallow"):
        releases.append(release)
    return [oldest, *reversed(releases)]
