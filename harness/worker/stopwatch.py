"""Measure how long a backend's calls take, and how much memory the worker uses."""

import math
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from harness.backends.export.graph import as_in_file
from harness.core import private_api
from harness.core.backend import Restored, Runnable, Shapes
from harness.core.clock import Clock
from harness.core.protocol import Interval
from harness.core.tensors import trees
from harness.verify.reference.timing_inputs import Writes, copying, raw
from harness.worker import deferred_work

# In each trial, measuring the GPU's own time stops after this many calls or this many nanoseconds.
_DEVICE_CALLS = 10
_DEVICE_NS = 1e9
_CYCLES_PER_NS = 4  # faster than any GPU's clock, so that the stream sleeps until all kernels are queued


def device_durations_ns(call: Callable[[], None], prepare: Callable[[], None], stream: torch.cuda.Stream) -> list[int]:
    """Return the nanoseconds that the GPU takes for each of several calls when it never waits for the host.

    `call` queues its kernels on `stream`, and `prepare` runs before each call. CUDA events around an ordinary call
    would also count the gaps between its kernel launches. The stream therefore first sleeps for as long as the host
    needs to queue the whole call, and the start event comes after that sleep.
    """
    sleep = private_api.require("torch.cuda:_sleep")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):  # CUDA creates an event when it is first recorded, so do that in advance.
        event.record(stream)
    prepare()
    began = Clock.ns()
    call()
    wall_ns = Clock.ns() - began
    durations: list[int] = []
    while len(durations) < _DEVICE_CALLS and Clock.ns() - began < _DEVICE_NS + wall_ns:
        prepare()
        with torch.cuda.stream(stream):
            sleep(_CYCLES_PER_NS * wall_ns)
        start.record(stream)
        call()
        end.record(stream)
        end.synchronize()
        durations.append(round(1e6 * start.elapsed_time(end)))
    return durations


_MB = 1e6


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / _MB


def peak_mb() -> float:
    """Return the peak resident memory in MB. Where /proc does not report a peak, as on macOS, return the current value.

    The peak comes from a kernel counter, so no thread has to sample the memory while a call is timed.
    """
    with suppress(OSError):
        if match := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return int(match[1]) * 1024 / _MB
    return resident_mb()


# In each trial, measuring from host memory to host memory stops after this many calls or this many nanoseconds.
_HOST_CALLS = 20
_HOST_NS = 1e9


class Stopwatch:
    """Times a runnable's calls, and writes its inputs before each call, outside the timed interval.

    Calls of the same shapes use the same input buffers, so a backend cannot tell inputs apart by address, and a CUDA
    graph stays valid. `served` holds the largest shapes that will be fed, if they differ from those of the `arguments`.
    With `for_onnx`, the runnable gets the buffers in the form that an ONNX file takes.
    """

    def __init__(
        self,
        runnable: Runnable,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        for_onnx: bool = False,
        served: Sequence[Shapes] = (),
    ) -> None:
        self._runnable = runnable
        self._arguments = arguments
        self._for_onnx = for_onnx
        self._call: Callable[[], None] = runnable.__call__
        self._own = trees.tensors(arguments)
        self._served = served
        self._storages: dict[int, torch.UntypedStorage] = {}  # the memory for other shapes, by the input's position
        self._on_gpu = any(tensor.is_cuda for tensor in self._own)
        self._live: list[torch.Tensor] = []  # the buffers that are bound
        self._fed: Writes = []

    def include_reading(self) -> None:
        """Make reading the outputs part of every later call."""

        def call() -> None:
            self._runnable()
            deferred_work.read(self._runnable.outputs())

        self._call = call

    def has_shapes_of(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Return whether the bound buffers fit these tensors."""
        return [live.shape for live in self._live] == [tensor.shape for tensor in tensors]

    def _buffer(self, position: int, shape: torch.Size) -> torch.Tensor:
        own = self._own[position]
        if own.shape == shape:
            return own
        storage = self._storages.get(position)
        if storage is None or storage.nbytes() < shape.numel() * own.element_size():
            most = max(math.prod(size) for size in (shape, *(shapes[position] for shapes in self._served)))
            storage = self._storages[position] = own.new_empty(most).untyped_storage()
        # A view would not do, since torch.compile would then also guard on the shape of its base.
        buffer = own.new_empty(0).set_(storage, 0, shape, torch.empty(shape, device="meta").stride())
        return buffer.requires_grad_(own.requires_grad)

    def feed(self, tensors: Sequence[torch.Tensor]) -> None:
        """Bind buffers that hold these values, which every later call gets unless it has writes of its own."""
        buffers = [self._buffer(position, tensor.shape) for position, tensor in enumerate(tensors)]
        # Detached tensors can be written to even if the model asks for their gradients.
        self._live = [buffer.detach() for buffer in buffers]
        self._fed = copying(tensors)
        self._write(self._fed)
        # The containers are new each time, because the model may have emptied a list that it was given.
        self._runnable.bind(
            *trees.with_tensors(self._arguments, list(map(as_in_file, buffers)) if self._for_onnx else buffers)
        )

    def _restore(self) -> None:
        if isinstance(self._runnable, Restored):
            self._runnable.restore()

    def _write(self, writes: Writes) -> None:
        for live, write in zip(self._live, writes, strict=True):
            if live.is_cuda:
                write(raw(on_host := torch.empty_like(live, device="cpu")))
                live.copy_(on_host)
            else:
                write(raw(live))
                torch.autograd.graph.increment_version(live)
        if self._on_gpu:
            torch.cuda.synchronize()

    def call(self, writes: Writes | None = None) -> Interval:
        """Make a call, and return its start time and its duration in nanoseconds."""
        self._restore()
        self._write(self._fed if writes is None else writes)
        call, now = self._call, Clock.ns
        started = now()
        call()
        return started, now() - started

    def device_ns(self, stream: torch.cuda.Stream, writes: Writes) -> list[int]:
        return device_durations_ns(self._runnable, lambda: self._write(writes), stream)

    def host_to_host_ns(self, writes: Writes) -> list[int]:
        """Return the nanoseconds of several calls, each including the copies from and back to host memory."""
        on_host = [torch.empty_like(live, device="cpu", pin_memory=self._on_gpu) for live in self._live]
        durations: list[int] = []
        while len(durations) < _HOST_CALLS and sum(durations) < _HOST_NS:
            self._restore()
            for write, tensor in zip(writes, on_host, strict=True):
                write(raw(tensor))
            started = Clock.ns()
            for live, tensor in zip(self._live, on_host, strict=True):
                live.copy_(tensor)  # This blocks until the copy is done.
            self._call()
            trees.map_tensors(torch.Tensor.cpu, self._runnable.outputs())
            durations.append(Clock.ns() - started)
        return durations
