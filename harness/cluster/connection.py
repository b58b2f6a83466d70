"""Join a running cluster, or say quickly why not."""

import logging
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stdout
from pathlib import Path

import ray

from harness.core.errors import BadInput

_CONNECT_S = 5.0
_JOIN_S = 30.0
_JOIN_SCRIPT = "import ray, sys; ray.init(sys.argv[1], logging_level='ERROR', log_to_driver=False)"


def _refusal(address: str, cause: str) -> BadInput:
    return BadInput(f"cannot join the cluster at {address}: {cause}")


def _require_open_port(address: str) -> None:
    host, _, port = address.rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_S).close()
    except OSError as error:
        remedy = "check the address, and that 'ray start --head' runs there"
        raise _refusal(address, f"{error.strerror or error}; {remedy}") from error


def _try_to_join(address: str, folder: Path, **environment: str) -> subprocess.CompletedProcess[bytes]:
    """Ray tries for minutes and may end the process, so this is done in a process that can be given up on."""
    command = [sys.executable, "-P", "-c", _JOIN_SCRIPT, address]
    variables = os.environ | environment
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, timeout=_JOIN_S, check=False)


def _last_error(done: subprocess.CompletedProcess[bytes]) -> str:
    lines = done.stderr.decode(errors="replace").strip().splitlines() or [f"status {done.returncode}"]
    errors = [place for place, line in enumerate(lines) if line.partition(": ")[0].endswith("Error")]
    return " ".join(map(str.strip, lines[errors[-1] if errors else -1 :]))


def _require_reachable(address: str, folder: Path) -> None:
    if address != "auto":
        _require_open_port(address)
    try:
        done = _try_to_join(address, folder)
    except subprocess.TimeoutExpired:
        remedy = "give the port of Ray's head (6379 by default), on a machine that is one of its nodes"
        raise _refusal(address, f"no answer from Ray within {_JOIN_S:g} s; {remedy}") from None
    if done.returncode:
        raise _refusal(address, _last_error(done))


def _require_token(address: str, folder: Path) -> None:
    """Anyone who reaches a cluster without one could read the user's files there. Only trying without it tells."""
    unknown = "it is not known whether it asks for a token, since a try without one"
    try:
        done = _try_to_join(address, folder, RAY_AUTH_MODE="disabled")
    except subprocess.TimeoutExpired:
        raise _refusal(address, f"{unknown} had no answer within {_JOIN_S:g} s") from None
    if not done.returncode:
        remedy = "start Ray with RAY_AUTH_MODE=token on every machine, as docs/how-to/cluster.md shows"
        raise _refusal(address, f"it lets anyone in without a token; {remedy}")
    error = _last_error(done)
    if ray.exceptions.AuthenticationError.__name__ not in error:
        raise _refusal(address, f"{unknown} failed with {error}")


@contextmanager
def joined(address: str, folder: Path) -> Iterator[None]:
    """`folder` is an empty one: Ray puts the working folder on its workers' path, where it could hide our packages."""
    if ray.is_initialized():  # by the caller of `harness.run`
        _require_token(ray.get_runtime_context().gcs_address, folder)
        yield
        return
    _require_reachable(address, folder)
    _require_token(address, folder)
    handler = signal.getsignal(signal.SIGTERM)
    with redirect_stdout(sys.stderr):  # Ray prints the cluster's troubles, from its first moment to its last
        with chdir(folder):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's would end the process without storing anything
        try:
            yield
        finally:
            ray.shutdown()
