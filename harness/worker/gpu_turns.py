"""Let several builds with torch.compile share a GPU, although each of them times kernels on it.

Such a build spends most of its time compiling on the CPU. It times kernels when the compiled model first runs, and in a
few steps of compiling. A worker therefore holds a lock on the GPU except while Dynamo compiles, and takes the lock
again for each kernel that Inductor times meanwhile.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from harness.core import private_api
from harness.core.clock import Clock
from harness.results import files


class _Turn:
    """A lock on a file, which is held while `take` has been called more often than `give_up`."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._depth = 0
        self._descriptor = -1
        self.waits_s: list[float] = []

    def take(self) -> None:
        self._depth += 1
        if self._depth == 1:
            started = Clock.seconds()
            self._descriptor = files.lock(self._file)
            self.waits_s.append(Clock.seconds() - started)

    def give_up(self) -> None:
        self._depth -= 1
        if self._depth == 0:
            # Closing alone would leave the lock with any process that the compiler has forked.
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
            os.close(self._descriptor)

    @contextmanager
    def held(self) -> Iterator[None]:
        self.take()
        try:
            yield
        finally:
            self.give_up()


@contextmanager
def taken(lock_file: Path | None) -> Iterator[list[float]]:
    """Take turns on the GPU within the block, if there is a `lock_file`.

    The yielded list gets the seconds of each later wait for a turn, which are no part of the build's time.
    """
    if lock_file is None:
        yield []
        return
    turn = _Turn(lock_file)
    with (
        turn.held(),
        private_api.around_compiling(turn.give_up, turn.take),
        private_api.around_kernel_timing(turn.held),
    ):
        turn.waits_s.clear()
        yield turn.waits_s
