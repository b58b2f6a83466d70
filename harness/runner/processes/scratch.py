"""Provide a temporary folder, and a reaper process that cleans up even if the parent gets SIGKILL.

The reaper is this file run as a script, so the file imports only the standard library. The reaper reads lines from a
pipe: `+PID` when a worker starts, `-PID` when a worker ends, and `!TEXT` to set the message to print if the parent
dies. When the pipe closes, the reaper kills the remaining workers and removes the folder.
"""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

_MARK = "TORCHDERBY_WORKER"  # This must equal `harness.core.protocol.MARK`, which the reaper cannot import.
_PATIENCE_S = 5.0  # the longest time that `kill_marked` keeps trying


def kill_marked(prefix: str) -> None:
    """Kill every process whose environment has a mark that starts with `prefix`. This works only on Linux.

    Children inherit a worker's mark, so this reaches even a compiler that left the process group and lost its parent.
    """
    mark = os.fsencode(f"\0{_MARK}={prefix}")
    deadline = time.monotonic() + _PATIENCE_S
    killed_any = True
    while killed_any and time.monotonic() < deadline:
        killed_any = False
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in b"\0" + (process / "environ").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)
                    killed_any = True


def _reap(folder: str) -> None:
    """Read the parent's lines until the pipe closes, and then clean up. This runs in the reaper process."""
    groups: set[int] = set()
    message = ""
    for line in sys.stdin:
        if line[0] == "!":
            message = line[1:].strip()
        elif line[0] == "+":
            groups.add(int(line[1:]))
        else:
            groups.discard(int(line[1:]))
    for group in groups:
        with suppress(OSError):
            os.killpg(group, signal.SIGKILL)
    kill_marked(f"{folder}/")
    shutil.rmtree(folder, ignore_errors=True)
    if message:
        print(message, file=sys.stderr)


class Scratch:
    """A temporary folder, `scratch`, which the reaper removes when the `with` block ends or this process dies."""

    def __init__(self) -> None:
        self.scratch = Path(tempfile.gettempdir(), f"torchderby-{os.urandom(4).hex()}")
        reaper = [sys.executable, "-I", "-S", __file__, str(self.scratch)]
        pipe = subprocess.PIPE  # `__exit__` waits for the reaper by reading its output until that pipe closes.
        self._reaper = subprocess.Popen(reaper, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)
        self._reaper.wait()  # The script forks and exits at once. Its child is the reaper.
        self.scratch.mkdir(0o700)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.if_killed("")
        self._reaper.communicate()

    def _tell(self, line: str) -> None:
        assert self._reaper.stdin is not None
        with suppress(BrokenPipeError):
            self._reaper.stdin.write(f"{line}\n".encode(errors="replace"))

    def if_killed(self, message: str) -> None:
        """Set the message that the reaper prints if this process dies inside the `with` block."""
        self._tell(f"!{' '.join(message.splitlines())}")


# The reaper forks so that it is not a child of the parent, because Ray kills a task's children when the task ends.
if __name__ == "__main__" and not os.fork():
    _reap(sys.argv[1])
