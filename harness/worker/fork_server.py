"""The fork server, a process that imports torch once and then forks workers, which start without that delay.

The server never runs an operator or loads a model, because a process cannot safely fork once it has started OpenMP's
threads or CUDA. A fork may itself become a server, for workers that need a further library.
"""

import ctypes
import gc
import json
import os
import socket
import sys
import tempfile
import threading
from contextlib import suppress
from importlib import import_module

import psutil

from harness.core import records
from harness.core.protocol import MARK, Fork

_CUDA_ERROR_NOT_INITIALIZED = 3


def _cuda_has_started() -> bool:
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != _CUDA_ERROR_NOT_INITIALIZED)


def _import_for_forks(library: str) -> None:
    """Import a library for later forks, and exit if the import initialises CUDA, which a fork could not use.

    If the server exits, the parent starts its workers as new Python processes instead.
    """
    # With this setting, a library can ask torch whether there is a GPU without initialising CUDA.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    import_module(library)
    if _cuda_has_started():
        sys.exit(f"importing {library} started CUDA")


def _private_mb() -> float:
    """Return the resident memory in MB, without mapped files, whose pages a fork does not inherit."""
    info = psutil.Process().memory_info()
    return float(info.rss - getattr(info, "shared", 0)) / 1e6


def _set_up_fork(order: Fork, log: int, environment: dict[str, str]) -> None:
    """Give this fork the log, mark and environment that a newly started process would have had.

    `environment` is the server's environment before it imported any further library.
    """
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    # /proc shows the environment that the server began with, so overwrite the fixed-length mark in place.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), mark := os.fsencode(order.mark), len(mark))
    if order.role != "server":
        # Imports may have added variables, such as the cache folder that Dynamo sets.
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update({"TMPDIR": order.temporary, MARK: order.mark})
        tempfile.tempdir = None


def _report(pid: int, pipe: int) -> None:
    """Write a fork's pid to the parent's pipe, wait for the fork to end, and then write its exit status."""
    with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as parent:
        parent.write(Fork.NUMBER.pack(pid))
        parent.write(Fork.NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _wait_for_fork(channel: socket.socket) -> tuple[Fork, socket.socket, int]:
    """Fork for each order that arrives. The server never returns, and each fork returns its order, socket and log."""
    gc.freeze()  # Otherwise each fork's garbage collector would touch these objects, and so copy their pages.
    channel.sendall(b"\n")  # Tell the parent that the imports are done.
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, Fork.BYTES, 3)
        if not message:
            os._exit(0)
        fork_socket, log, status_pipe = descriptors
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        ready_reader, ready_writer = os.pipe()
        if not (pid := os.fork()):
            os.setsid()
            for descriptor in (channel.detach(), status_pipe, ready_reader, ready_writer):
                os.close(descriptor)
            return records.parse(Fork, json.loads(message)), socket.socket(fileno=fork_socket), log
        for descriptor in (fork_socket, log, ready_writer):
            os.close(descriptor)
        os.read(ready_reader, 1)  # Wait for the fork's setsid(), so that the parent can signal its process group.
        os.close(ready_reader)
        threading.Thread(target=_report, args=(pid, status_pipe)).start()


def serve(channel: socket.socket) -> tuple[socket.socket, str, float]:
    """Run the fork server. This function returns only in a forked worker.

    It returns the worker's socket, its role, and the memory in MB of the further libraries that were imported for it.
    """
    import_module("harness.worker.service")
    environment = dict(os.environ)
    idle_mb = _private_mb()
    while True:
        imported_mb = _private_mb() - idle_mb
        order, channel, log = _wait_for_fork(channel)
        _set_up_fork(order, log, environment)
        if order.library is None:
            return channel, order.role, imported_mb
        _import_for_forks(order.library)
