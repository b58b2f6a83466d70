"""Start worker processes, by forking them from a fork server or by starting a new Python.

A fork server is a process that imports torch and other libraries once, so that its forks need not import them.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from harness.core import records
from harness.core.paths import ROOT
from harness.core.protocol import MARK, Fork, Role
from harness.runner.host import surroundings
from harness.runner.processes import scratch

START_TIMEOUT_S = 300.0  # the time limit for a process's imports, which do not count towards --timeout
_POLL_S = 0.1


@dataclass(frozen=True)
class Interpreter:
    """The settings that are fixed once a Python has done its imports. Each distinct value needs its own fork server."""

    threads: int
    python: str | None = None  # the interpreter's path, or None for the parent's interpreter
    libraries: tuple[str, ...] = ()  # the modules to import after torch


def thread_variables(threads: int) -> dict[str, str]:
    """Return the environment variables that set the number of threads of OpenMP, MKL and OpenBLAS."""
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def _command(python: str | None) -> list[str]:
    if python is None:
        # -P keeps the working directory out of sys.path, so that a user's suites/ folder cannot shadow our package.
        return [sys.executable, "-P", "-m", "harness.worker"]
    folders = [str(ROOT), *surroundings.package_folders()]
    starter = Path(__file__).with_name("external_python.py")
    return [python, "-P", str(starter), json.dumps([sys.version_info[:2], folders])]


class _Forked:
    """A process that a fork server started, with the part of the `subprocess.Popen` interface that we use.

    Only the server can wait for its child, so the child's id and later its exit status arrive through `pipe`.
    """

    def __init__(self, pipe: int) -> None:
        self._pipe = os.fdopen(pipe, "rb", buffering=0)
        self.returncode: int | None = None

    def _reports_within(self, seconds: float | None) -> bool:
        return bool(select.select([self._pipe], [], [], seconds)[0])

    @cached_property
    def pid(self) -> int:
        """Wait for the fork, and return its process id. Raise `ConnectionError` if the server died before forking."""
        if not (number := self._pipe.read(Fork.NUMBER.size)):
            self._pipe.close()
            raise ConnectionError("the fork server is gone")
        return int(Fork.NUMBER.unpack(number)[0])

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        """Wait for the process to end. If its server dies first, as it may when memory runs out, report SIGKILL."""
        if self.pid and self.returncode is None:
            if not self._reports_within(timeout):
                raise subprocess.TimeoutExpired("worker", timeout or 0)
            with self._pipe:
                number = self._pipe.read(Fork.NUMBER.size)
            self.returncode = Fork.NUMBER.unpack(number)[0] if number else -signal.SIGKILL


Process = subprocess.Popen[bytes] | _Forked


class _Server:
    """The parent's handle on a fork server."""

    def __init__(self, process: Process, channel: socket.socket) -> None:
        self._process = process
        self._channel = channel
        self._lock = threading.Lock()

    def imported_within(self, seconds: float) -> bool:
        """Wait up to `seconds`, and return whether the server has finished its imports or has died.

        The server sends a single byte after its imports. The byte is never read, so the socket stays readable.
        """
        return bool(select.select([self._channel], [], [], seconds)[0])

    def fork(self, order: Fork, log: Path) -> tuple[_Forked, socket.socket]:
        """Ask the server for a fork, and return the new process and a socket to it.

        This does not wait. The server forks once its imports are done, and `_Forked.pid` raises if it has died.
        """
        ours, theirs = socket.socketpair()
        reading, writing = os.pipe()
        with theirs, log.open("ab") as output, self._lock, suppress(ConnectionError):
            message = records.dumps(order).encode().ljust(Fork.BYTES)
            socket.send_fds(self._channel, [message], [theirs.fileno(), output.fileno(), writing])
        os.close(writing)
        return _Forked(reading), ours

    def kill(self) -> None:
        """Kill the server and any processes that its imports started. The server's process must already exist."""
        with suppress(ConnectionError, ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """End the server.

        A server that is forked from another server may not exist until its imports are reported done. Before then it
        is not killed, and exits by itself when it finds its socket closed.
        """
        exists = not isinstance(self._process, _Forked) or self.imported_within(0)
        self._channel.close()
        with suppress(ConnectionError, ProcessLookupError):
            if exists and self._process.poll() is None:
                os.kill(self._process.pid, signal.SIGKILL)
                self._process.wait()


class Launcher:
    """A set of fork servers, which starts workers with `folder` as their working directory."""

    def __init__(self, temporary: Path, folder: Path, environment: Mapping[str, str], tick: Callable[[], None]) -> None:
        self._temporary = temporary
        self._folder = folder
        self._environment = environment
        self._tick = tick
        self._mark = self.new_mark()
        self._log = temporary / "servers.log"
        self._servers: dict[Interpreter, _Server] = {}
        self._lock = threading.RLock()

    def new_mark(self) -> str:
        """Return a new mark, a value in a process's environment by which `scratch.kill_marked` finds its descendants.

        All of a launcher's marks have the same length, so that a fork can overwrite its server's mark in place.
        """
        return f"{self._temporary}/{os.urandom(4).hex()}"

    def _spawn(self, interpreter: Interpreter, order: Fork, log: Path) -> tuple[Process, socket.socket]:
        """Start a new Python in the role that `order` gives, and return its process and a socket to it."""
        variables = {**thread_variables(interpreter.threads), "TMPDIR": order.temporary, MARK: order.mark}
        ours, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            process = subprocess.Popen(
                [*_command(interpreter.python), order.role],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env={**self._environment, **variables},
                start_new_session=True,
            )
        return process, ours

    def server(self, interpreter: Interpreter) -> _Server:
        """Return the fork server for this interpreter. A missing server is started, and imports in the background.

        A server with libraries is forked from the server that has all of them but the last.
        """
        with self._lock:
            if interpreter not in self._servers:
                order = Fork(role="server", temporary=str(self._temporary), mark=self._mark)
                if interpreter.libraries:
                    parent = self.server(replace(interpreter, libraries=interpreter.libraries[:-1]))
                    server = _Server(*parent.fork(replace(order, library=interpreter.libraries[-1]), self._log))
                else:
                    server = _Server(*self._spawn(interpreter, order, self._log))
                self._servers[interpreter] = server
            return self._servers[interpreter]

    def _wait_for(self, server: _Server) -> None:
        """Wait until the server has finished its imports or has died. A server whose imports hang is killed."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while not server.imported_within(_POLL_S):
            self._tick()
            if time.monotonic() > deadline:
                self._kill_first_importing()
                deadline = time.monotonic() + START_TIMEOUT_S

    def _kill_first_importing(self) -> None:
        """Kill the oldest server that is still importing. Newer servers may only be waiting for it to fork them."""
        with self._lock:
            for server in self._servers.values():
                if not server.imported_within(0):
                    server.kill()
                    return

    def wait_until_idle(self) -> None:
        """Wait until no server is importing."""
        for server in list(self._servers.values()):
            self._wait_for(server)

    def start(
        self, interpreter: Interpreter, role: Role, log: Path, temporary: Path, mark: str
    ) -> tuple[Process, socket.socket]:
        """Start a worker, and return its process and a socket to it.

        If the fork server has died, start a new Python instead. That worker either manages without the library that
        the server could not import, or writes the error to `log`.
        """
        order = Fork(role=role, temporary=str(temporary), mark=mark)
        if role != "control":  # The control workload needs no torch, so its worker needs no fork server.
            self._wait_for(server := self.server(interpreter))
            process, channel = server.fork(order, log)
            with suppress(ConnectionError):
                if process.pid:
                    return process, channel
            channel.close()
        return self._spawn(interpreter, order, log)

    def close(self) -> None:
        """End the fork servers. All workers that were forked from them must have ended already."""
        if self._servers:
            while self._servers:
                self._servers.popitem()[1].close()
            scratch.kill_marked(self._mark)
