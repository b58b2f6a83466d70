"""One lock for the whole machine. Runs may build side by side, but a run that times has it alone."""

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
    """Only for reading, and made only if it is missing, so that every user of the machine can share it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with suppress(FileExistsError, PermissionError):
        made = os.open(path, os.O_CREAT | os.O_EXCL)
        os.fchmod(made, 0o444)
        os.close(made)
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        yield descriptor
    finally:
        os.close(descriptor)  # which frees it, as the death of this process does


def _holders(path: Path) -> Iterator[str]:
    """Linux lists them, unless they are in another container."""
    pids = []
    with suppress(OSError):
        held = rf"^\d+: FLOCK +\w+ +\w+ +(\d+) \w+:\w+:{path.stat().st_ino} "
        pids = re.findall(held, Path("/proc/locks").read_text(), re.MULTILINE)
    for pid in dict.fromkeys(map(int, pids)):
        with suppress(psutil.Error):
            process = psutil.Process(pid)
            minutes, stopped = (time.time() - process.create_time()) / 60, process.status() == psutil.STATUS_STOPPED
            state = ", now stopped" if stopped else ""
            yield f"; held by {process.name()}, process {pid} of {process.username()}, {minutes:.0f} min old{state}"


class MachineLock:
    def __init__(self, path: Path, progress: Progress, finish: Callable[[], None] = lambda: None) -> None:
        """`finish` waits for this run's background work. It is called before the lock goes to a run that is waiting."""
        self._path, self._progress, self._finish = path, progress, finish

    @contextmanager
    def _held(self, mode: int, message: str) -> Iterator[None]:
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
            # Whoever is next holds the queue, so that one build after another cannot keep a timing waiting for ever.
            take(queue, fcntl.LOCK_EX)
            take(lock, mode)
            fcntl.flock(queue, fcntl.LOCK_UN)
            yield
            try:
                fcntl.flock(queue, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self._finish()

    @contextmanager
    def building(self) -> Iterator[None]:
        with self._held(fcntl.LOCK_SH, "waiting for another run on this machine to finish timing"):
            yield

    @contextmanager
    def timing(self) -> Iterator[None]:
        with self._held(fcntl.LOCK_EX, "waiting for another run on this machine to finish building or timing"):
            yield
