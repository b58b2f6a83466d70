"""Start a worker's process: as a fork of a server that has done its imports, or as a new Python."""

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
from harness.runner.processes import scratch

START_TIMEOUT_S = 300.0  # for a process's imports, which are not the backend's time
_POLL_S = 0.1


@dataclass(frozen=True)
class Interpreter:
    """What is fixed when a Python starts or imports, so that workers which differ in it need different servers."""

    threads: int
    python: str | None = None  # None for this one
    libraries: tuple[str, ...] = ()  # to import after torch


def thread_variables(threads: int) -> dict[str, str]:
    return dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(threads))


def _command(python: str | None) -> list[str]:
    if python is None:
        return [sys.executable, "-P", "-m", "harness.worker"]  # -P: a user's suites/ must not shadow ours
    folders = [str(ROOT), *(entry for entry in sys.path if entry.endswith("-packages"))]
    starter = Path(__file__).with_name("external_python.py")
    return [python, "-P", str(starter), json.dumps([sys.version_info[:2], folders])]


class _Forked:
    """As much of `subprocess.Popen` as is needed. The server, which is its parent, reports through `pipe`."""

    def __init__(self, pipe: int) -> None:
        self._pipe = os.fdopen(pipe, "rb", buffering=0)
        self.returncode: int | None = None

    def _reports_within(self, seconds: float | None) -> bool:
        return bool(select.select([self._pipe], [], [], seconds)[0])

    @cached_property
    def pid(self) -> int:
        """Raises `ConnectionError` if the server died before it forked."""
        if not (number := self._pipe.read(Fork.NUMBER.size)):
            self._pipe.close()
            raise ConnectionError("the fork server is gone")
        return int(Fork.NUMBER.unpack(number)[0])

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        """If the server is killed, as when memory runs out, its forks count as killed too."""
        if self.pid and self.returncode is None:
            if not self._reports_within(timeout):
                raise subprocess.TimeoutExpired("worker", timeout or 0)
            with self._pipe:
                number = self._pipe.read(Fork.NUMBER.size)
            self.returncode = Fork.NUMBER.unpack(number)[0] if number else -signal.SIGKILL


Process = subprocess.Popen[bytes] | _Forked


class _Server:
    def __init__(self, process: Process, channel: socket.socket) -> None:
        self._process, self._channel = process, channel
        self._lock = threading.Lock()

    def imported_within(self, seconds: float) -> bool:
        """The server says so once, with a byte that is left unread. It is also true of one that has died."""
        return bool(select.select([self._channel], [], [], seconds)[0])

    def fork(self, order: Fork, log: Path) -> tuple[_Forked, socket.socket]:
        """It returns at once. The server forks when its imports are done."""
        (ours, theirs), (reading, writing) = socket.socketpair(), os.pipe()
        with theirs, log.open("ab") as output, self._lock, suppress(ConnectionError):  # `_Forked.pid` tells of that
            message = records.dumps(order).encode().ljust(Fork.BYTES)
            socket.send_fds(self._channel, [message], [theirs.fileno(), output.fileno(), writing])
        os.close(writing)
        return _Forked(reading), ours

    def kill(self) -> None:
        """With all that its imports have started. It must have been forked."""
        with suppress(ConnectionError, ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def close(self) -> None:
        """One that is still importing may not have been forked yet. It ends when it finds its socket closed."""
        exists = not isinstance(self._process, _Forked) or self.imported_within(0)
        self._channel.close()
        with suppress(ConnectionError, ProcessLookupError):
            if exists and self._process.poll() is None:
                os.kill(self._process.pid, signal.SIGKILL)
                self._process.wait()


class Launcher:
    """Starts processes in `folder`. All forks of one launcher's servers have their libraries at the same addresses."""

    def __init__(self, temporary: Path, folder: Path, environment: Mapping[str, str], tick: Callable[[], None]) -> None:
        self._temporary, self._folder, self._environment, self._tick = temporary, folder, environment, tick
        self._mark, self._log = self.new_mark(), temporary / "servers.log"
        self._servers: dict[Interpreter, _Server] = {}
        self._lock = threading.RLock()

    def new_mark(self) -> str:
        """All have one length."""
        return f"{self._temporary}/{os.urandom(4).hex()}"

    def _spawn(self, interpreter: Interpreter, order: Fork, log: Path) -> tuple[Process, socket.socket]:
        own = {**thread_variables(interpreter.threads), "TMPDIR": order.temporary, MARK: order.mark}
        ours, theirs = socket.socketpair()
        with theirs, log.open("ab") as output:
            process = subprocess.Popen(
                [*_command(interpreter.python), order.role],
                stdin=theirs.fileno(),
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env={**self._environment, **own},
                start_new_session=True,
            )
        return process, ours

    def server(self, interpreter: Interpreter) -> _Server:
        """If there is none yet, one begins its imports in the background."""
        with self._lock:
            if interpreter not in self._servers:
                order = Fork(role="server", temporary=str(self._temporary), mark=self._mark)
                if interpreter.libraries:
                    parent = self.server(replace(interpreter, libraries=interpreter.libraries[:-1]))
                    made = _Server(*parent.fork(replace(order, library=interpreter.libraries[-1]), self._log))
                else:
                    made = _Server(*self._spawn(interpreter, order, self._log))
                self._servers[interpreter] = made
            return self._servers[interpreter]

    def _wait_for(self, server: _Server) -> None:
        """A server whose imports hang is killed, and then counts as one that has failed."""
        deadline = time.monotonic() + START_TIMEOUT_S
        while not server.imported_within(_POLL_S):
            self._tick()
            if time.monotonic() > deadline:
                self._kill_first_importing()
                deadline = time.monotonic() + START_TIMEOUT_S

    def _kill_first_importing(self) -> None:
        """Later ones may only be waiting for it to fork them."""
        with self._lock:
            for server in self._servers.values():
                if not server.imported_within(0):
                    server.kill()
                    return

    def wait_until_idle(self) -> None:
        for server in list(self._servers.values()):
            self._wait_for(server)

    def start(
        self, interpreter: Interpreter, role: Role, log: Path, temporary: Path, mark: str
    ) -> tuple[Process, socket.socket]:
        """If its server has failed, a new Python either works without that library, or says in `log` what is wrong."""
        order = Fork(role=role, temporary=str(temporary), mark=mark)
        if role != "control":  # which needs no torch
            self._wait_for(server := self.server(interpreter))
            process, channel = server.fork(order, log)
            with suppress(ConnectionError):
                if process.pid:
                    return process, channel
            channel.close()
        return self._spawn(interpreter, order, log)

    def close(self) -> None:
        """Its workers must have ended."""
        if self._servers:
            while self._servers:
                self._servers.popitem()[1].close()
            scratch.kill_marked(self._mark)
