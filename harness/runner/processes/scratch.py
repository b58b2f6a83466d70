"""A temporary folder, and a reaper that removes it and kills the workers, even after this process gets SIGKILL.

The reaper is this file, run as a script, so it imports only the standard library. It reads `+PID` and `-PID` for each
worker that starts and ends, and `!TEXT` for what to say if the parent dies. It acts when the pipe closes.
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

_MARK = "TORCHDERBY_WORKER"  # as in harness.core.protocol
_PATIENCE_S = 5.0


def kill_marked(prefix: str) -> None:
    """On Linux this finds a compiler that left its worker's process group and has lost its parent."""
    mark, deadline, found = os.fsencode(f"\0{_MARK}={prefix}"), time.monotonic() + _PATIENCE_S, True
    while found and time.monotonic() < deadline:
        found = False
        for process in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if mark in b"\0" + (process / "environ").read_bytes():
                    os.kill(int(process.name), signal.SIGKILL)
                    found = True


def _reap(folder: str) -> None:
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
    def __init__(self) -> None:
        if os.name != "posix":
            raise RuntimeError("workers need process groups and signals, which Windows lacks; use WSL")
        self.scratch = Path(tempfile.gettempdir(), f"torchderby-{os.urandom(4).hex()}")
        reaper = [sys.executable, "-I", "-S", __file__, str(self.scratch)]
        pipe = subprocess.PIPE  # that of its output closes when it is done
        self._reaper = subprocess.Popen(reaper, stdin=pipe, stdout=pipe, bufsize=0, start_new_session=True)
        self._reaper.wait()  # it forks, and its child is the reaper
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
        """What is printed if this process ends inside the `with` block."""
        self._tell(f"!{' '.join(message.splitlines())}")


if __name__ == "__main__" and not os.fork():  # Ray kills a task's children when it ends the task
    _reap(sys.argv[1])
