"""Run the command for a test, in a fork of a process that has imported PyTorch and its compilers already.

Imports are most of the time that a check of a tiny model takes. Here the command, its fork servers and their workers
are still processes of their own, with the same sockets, signals and exit statuses, but they import almost nothing.
"""

import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NoReturn

_IMPORTED = [
    *("torch._inductor.compile_fx", "torch.onnx._internal.exporter._compat", "onnxscript.function_libs.torch_lib.ops"),
    *(
        "harness.cli.commands",
        "harness.cli.compare",
        "harness.pipeline",
        "harness.programs.generation.program",
        "harness.worker.service",
    ),
    *("scipy.optimize", "scipy.special", "harness.subgraphs.extractor", "harness.subgraphs.subgraph_runner", __name__),
]
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(_IMPORTED)


def _become(main: Callable[[], Any], streams: Sequence[int], folder: Path, environment: Mapping[str, str]) -> NoReturn:
    status = 1
    try:
        for number, stream in enumerate(streams):
            os.dup2(stream, number)
        sys.stdout, sys.stderr = (os.fdopen(number, "w", 1, closefd=False) for number in (1, 2))
        os.chdir(folder)
        os.environ.clear()
        os.environ.update(environment)
        tempfile.tempdir = None
        sys.path[:0] = filter(None, environment.get("PYTHONPATH", "").split(os.pathsep))
        status = main() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(OSError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(status)


def _worker(role: Sequence[str]) -> None:
    import torch

    from harness.worker.__main__ import main

    os.closerange(3, os.sysconf("SC_OPEN_MAX"))
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    faulthandler.enable()
    torch._logging._init_logs()
    sys.argv[1:] = role
    main()


class _Worker:
    """As much of `subprocess.Popen` as the harness uses."""

    def __init__(self, role: Sequence[str], cwd: Path, env: Mapping[str, str], **how: Any) -> None:
        self.returncode: int | None = None
        self.pid = os.fork()
        if not self.pid:
            os.setsid()
            _become(lambda: _worker(role), [how["stdin"], how["stdout"].fileno(), how["stderr"].fileno()], cwd, env)

    def poll(self) -> int | None:
        if self.returncode is None and (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            self.returncode = os.waitstatus_to_exitcode(ended[1])
        return self.returncode

    def wait(self, timeout: float = 300) -> None:
        deadline = time.monotonic() + timeout
        while self.poll() is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.005)


def _start_worker(command: list[str], **how: Any) -> Any:
    forkable = command[2:4] == ["-m", "harness.worker"] and "control" not in command
    return _Worker(command[4:], **how) if forkable else subprocess.Popen(command, **how)


def _fresh_path() -> list[str]:
    """A fork gets its caller's path, to which Ray and setuptools add their own copies of packages once imported."""
    program = "import sys; print(*sys.path, sep='\\n')"
    return subprocess.check_output([sys.executable, "-I", "-c", program], text=True).splitlines()


def _command(arguments: list[str], out: Connection, err: Connection, folder: Path, environment: dict[str, str]) -> None:
    from harness.cli.main import main
    from harness.runner.processes import launcher

    os.setsid()
    del sys.modules[__name__], sys.modules[__package__]  # or they would count among the user's own files
    sys.path[:] = _fresh_path()
    vars(launcher)["subprocess"] = SimpleNamespace(**vars(subprocess) | {"Popen": _start_worker})
    _become(lambda: main(arguments), (0, out.fileno(), err.fileno()), folder, environment)


class Command:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, arguments: Sequence[Any], folder: Path, environment: dict[str, str]) -> None:
        (out, theirs), (err, their_errors) = _SERVER.Pipe(duplex=False), _SERVER.Pipe(duplex=False)
        with out, theirs, err, their_errors:
            given = list(map(str, arguments)), theirs, their_errors, folder, environment
            self._process = _SERVER.Process(target=_command, args=given)
            self._process.start()
            self.stdout, self.stderr = (os.fdopen(os.dup(pipe.fileno())) for pipe in (out, err))
        self.pid = self._process.pid

    @property
    def returncode(self) -> int | None:
        return self._process.exitcode

    def poll(self) -> int | None:
        return self.returncode

    def wait(self, timeout: float | None = None) -> None:
        self._process.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired("torchderby", timeout or 0)

    def communicate(self) -> tuple[str, str]:
        with self.stdout, self.stderr, ThreadPoolExecutor() as pool:
            out, err = pool.map(lambda stream: stream.read(), (self.stdout, self.stderr))
        self.wait()
        return out, err
