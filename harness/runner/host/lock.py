"""Lock the machine against other runs. Several runs may build at once, but timing needs the lock exclusively."""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from harness.runner.progress import Progress

_POLL_S = 0.25


@contextmanager
def _opened(path: Path) -> Iterator[int]:
    """Yield a descriptor of the lock file, creating the file if it is missing.

    The file is readable by everyone and is opened read-only, so that all users of the machine can lock it.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError, PermissionError):
        created = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(created, 0o444)
        os.close(created)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)  # This releases the lock. The kernel also releases it if this process dies.


def _holders(path: Path) -> Iterator[str]:
    """Yield a phrase that describes each process holding the lock, for the message about waiting.

    The holders come from Linux's /proc/locks, which omits processes in other containers.
    """
    pids = []
    with suppress(OSError):
        pattern = rf"^\d+: FLOCK +\w+ +\w+ +(\d+) \w+:\w+:{path.stat().st_ino} "
        pids = re.findall(pattern, Path("/proc/locks").read_text(), re.MULTILINE)
    for pid in dict.fromkeys(map(int, pids)):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            minutes = (time.time() - process.create_time()) / 60
            state = ", now stopped" if process.status() == psutil.STATUS_STOPPED else ""
            yield f"; held by {process.name()}, process {pid} of {process.username()}, {minutes:.0f} min old{state}"


class MachineLock:
    """A file lock that runs share while they build, and that a run holds exclusively while it times.

    `finish` must wait for this run's background work. It is called before the lock is released, if another run is
    waiting for the lock.
    """

    def __init__(self, path: Path, progress: Progress, finish: Callable[[], None] = lambda: None) -> None:
        self._path = path
        self._progress = progress
        self._finish = finish

    @contextmanager
    def _held(self, mode: int, message: str) -> Iterator[None]:
        """Hold the lock in this `flock` mode during the `with` block. Show `message` once if there is a wait."""
        told = False

        def take(descriptor: int, mode: int) -> None:
            nonlocal told
            while True:
                with suppress(BlockingIOError):
                    return fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
                if not told:
                    self._progress.waiting(f"{message} (lock {self._path}{''.join(_holders(self._path))})")
                    told = True
                time.sleep(_POLL_S)

        with _opened(self._path) as lock, _opened(self._path.with_name(f"{self._path.name}.queue")) as queue:
            # The run that is next in line holds the queue file. Otherwise a series of overlapping builds, which share
            # the lock, could keep a run that wants to time waiting for ever.
            take(queue, fcntl.LOCK_EX)
            take(lock, mode)
            fcntl.flock(queue, fcntl.LOCK_UN)
            yield
            try:
                fcntl.flock(queue, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # Another run is waiting.
                self._finish()

    @contextmanager
    def building(self) -> Iterator[None]:
        with self._held(fcntl.LOCK_SH, "waiting for another run on this machine to finish timing"):
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        with self._held(fcntl.LOCK_EX, "waiting for another run on this machine to finish building or timing"):
            yield
