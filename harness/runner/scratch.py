"""A temporary folder with a reaper, so that neither it nor the workers in it outlive this process."""

import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import Self


class Scratch:
    def __init__(self) -> None:
        if os.name != "posix":
            raise RuntimeError("workers need process groups and signals, which Windows lacks; use WSL")
        self.scratch = Path(tempfile.gettempdir(), f"torchderby-{os.urandom(4).hex()}")
        reaper = [sys.executable, "-I", "-S", str(Path(__file__).with_name("reaper.py")), str(self.scratch)]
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
