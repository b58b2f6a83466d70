"""Join a running Ray cluster, or quickly report why it cannot be joined."""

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

_CONNECT_S = 5.0  # the time limit for opening the head's port
_JOIN_S = 30.0  # the time limit for an attempt to join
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
    """Try to join the cluster from a child process, with these extra environment variables.

    `ray.init` retries for minutes and may end its process, so the attempt runs where it can be stopped safely.
    """
    command = [sys.executable, "-P", "-c", _JOIN_SCRIPT, address]
    variables = os.environ | environment
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, timeout=_JOIN_S, check=False)


def _last_error(attempt: subprocess.CompletedProcess[bytes]) -> str:
    """Return the last exception in the process's stderr, or else its last line, as a single line."""
    lines = attempt.stderr.decode(errors="replace").strip().splitlines() or [f"status {attempt.returncode}"]
    error_indices = [index for index, line in enumerate(lines) if line.partition(": ")[0].endswith("Error")]
    return " ".join(map(str.strip, lines[error_indices[-1] if error_indices else -1 :]))


def _require_reachable(address: str, folder: Path) -> None:
    if address != "auto":
        _require_open_port(address)
    try:
        attempt = _try_to_join(address, folder)
    except subprocess.TimeoutExpired:
        remedy = "give the port of Ray's head (6379 by default), on a machine that is one of its nodes"
        raise _refusal(address, f"no answer from Ray within {_JOIN_S:g} s; {remedy}") from None
    if attempt.returncode:
        raise _refusal(address, _last_error(attempt))


def _require_token(address: str, folder: Path) -> None:
    """Raise `BadInput` unless the cluster refuses a client that has no token.

    Anyone who can reach a cluster without authentication could read the user's files there. The only way to find out
    whether a cluster asks for a token is to try to join without it.
    """
    unknown = "it is not known whether it asks for a token, since an attempt to join without a token"
    try:
        attempt = _try_to_join(address, folder, RAY_AUTH_MODE="disabled")
    except subprocess.TimeoutExpired:
        raise _refusal(address, f"{unknown} had no answer within {_JOIN_S:g} s") from None
    if not attempt.returncode:
        remedy = "start Ray with RAY_AUTH_MODE=token on every machine, as docs/how-to/cluster.md shows"
        raise _refusal(address, f"it lets anyone in without a token; {remedy}")
    error = _last_error(attempt)
    if ray.exceptions.AuthenticationError.__name__ not in error:
        raise _refusal(address, f"{unknown} failed with {error}")


@contextmanager
def joined(address: str, folder: Path) -> Iterator[None]:
    """Stay connected to the cluster for the block, after checking that it asks for a token.

    `folder` must be empty, and is the working directory while Ray starts. Ray puts the working directory on its
    workers' import path, where the user's files could hide torchderby's packages.
    """
    if ray.is_initialized():  # The caller of `harness.run` has joined a cluster already.
        _require_token(ray.get_runtime_context().gcs_address, folder)
        yield
        return
    _require_reachable(address, folder)
    _require_token(address, folder)
    handler = signal.getsignal(signal.SIGTERM)
    with redirect_stdout(sys.stderr):  # Ray may print the cluster's errors to stdout at any time while connected.
        with chdir(folder):
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)  # Ray's handler would end the process without storing anything.
        try:
            yield
        finally:
            ray.shutdown()
