"""A process that imports torch once, and forks workers that then need not.

It never runs an operator or loads a model, since no fork survives OpenMP's threads or CUDA. A fork may be a server
too, for workers that need one more library.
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
    """No fork survives CUDA, so the server ends if the import starts it. Its workers then start as new Pythons."""
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # so that asking whether there is a GPU does not
    import_module(library)
    if _cuda_has_started():
        sys.exit(f"importing {library} started CUDA")


def _private_mb() -> float:
    """Without mapped files, whose pages a fork does not inherit."""
    info = psutil.Process().memory_info()
    return float(info.rss - getattr(info, "shared", 0)) / 1e6


def _take_over(order: Fork, log: int, environment: dict[str, str]) -> None:
    """Make this fork look like a process that was started for the order."""
    for stream in (1, 2):
        os.dup2(log, stream)
    os.close(log)
    # /proc shows the environment that the server began with, so the mark, which has a fixed length, is overwritten.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_void_p
    ctypes.memmove(getenv(MARK.encode()), mark := os.fsencode(order.mark), len(mark))
    if order.role != "server":
        for name in os.environ.keys() - environment.keys():  # importing Dynamo names a cache folder there
            del os.environ[name]
        os.environ.update({"TMPDIR": order.temporary, MARK: order.mark})
        tempfile.tempdir = None


def _report(pid: int, pipe: int) -> None:
    with suppress(BrokenPipeError), open(pipe, "wb", buffering=0) as parent:
        parent.write(Fork.NUMBER.pack(pid))
        parent.write(Fork.NUMBER.pack(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))


def _wait_for_fork(channel: socket.socket) -> tuple[Fork, socket.socket, int]:
    """Fork for each order. It returns only in a fork, with its order, its socket and its log."""
    gc.freeze()  # or each fork's collector would copy the pages of all these objects
    channel.sendall(b"\n")  # its imports are done
    while True:
        message, descriptors, _, _ = socket.recv_fds(channel, Fork.BYTES, 3)
        if not message:
            os._exit(0)
        theirs, log, pipe = descriptors
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        waiting, detached = os.pipe()
        if not (pid := os.fork()):
            os.setsid()
            for descriptor in (channel.detach(), pipe, waiting, detached):
                os.close(descriptor)
            return records.parse(Fork, json.loads(message)), socket.socket(fileno=theirs), log
        for descriptor in (theirs, log, detached):
            os.close(descriptor)
        os.read(waiting, 1)  # so that whoever learns the pid can signal its process group
        os.close(waiting)
        threading.Thread(target=_report, args=(pid, pipe)).start()


def serve(channel: socket.socket) -> tuple[socket.socket, str, float]:
    """Returns only in a worker: its socket, its role, and the memory of the libraries that were imported for it."""
    import_module("harness.worker.service")
    environment, idle_mb = dict(os.environ), _private_mb()
    while True:
        imported_mb = _private_mb() - idle_mb
        order, channel, log = _wait_for_fork(channel)
        _take_over(order, log, environment)
        if order.library is None:
            return channel, order.role, imported_mb
        _import_for_forks(order.library)
