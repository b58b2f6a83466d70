"""Measure how long a backend's calls take, and how much memory the worker uses."""

import ctypes
import re
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import torch

from harness.backends.export.graph import as_in_file
from harness.core import private_api
from harness.core.backend import Runnable
from harness.core.tensors import trees
from harness.verify import arrays
from harness.verify.reference.timing_inputs import Changes, Write
from harness.worker import turns

DEFERRED_NOTE = "Its outputs are computed only when they are read, so reading them is part of each timed call."

_PLAIN = (torch.Tensor, torch.nn.Parameter, np.ndarray)
# Reading the outputs counts as deferred computation only if it exceeds all three of these limits.
_SLOW_READ_COPIES = 10  # as a multiple of the time that copying the outputs takes
_SLOW_READ_S = 2e-4
_SLOW_READ_SHARE = 0.05  # as a share of the call's time


def _is_subclass(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray) and type(leaf) not in _PLAIN


def _read_outputs(runnable: Runnable) -> None:
    """Read each lazy output once, so that it is computed."""
    for leaf in trees.results(runnable.outputs()).values():
        if _is_subclass(leaf):
            arrays.to_array(leaf)


def has_tensor_subclass(output: Any) -> bool:
    """Return whether any output is of a subclass of tensor or array, which may compute its values only when read."""
    return any(map(_is_subclass, trees.results(output).values()))


def reads_slowly(read_s: float, call_s: float, outputs: Mapping[str, Any], device: str) -> bool:
    """Return whether `read_s`, the quickest read of the outputs, is far longer than a copy from the device takes."""
    if read_s < max(_SLOW_READ_S, _SLOW_READ_SHARE * call_s):
        return False
    finished = [torch.from_numpy(values).to(device) for values in outputs.values()]
    started = time.perf_counter()
    arrays.to_arrays(finished)
    return read_s > _SLOW_READ_COPIES * (time.perf_counter() - started) + _SLOW_READ_S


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
    began = time.perf_counter_ns()
    call()
    wall_ns = time.perf_counter_ns() - began
    durations: list[int] = []
    while len(durations) < _DEVICE_CALLS and time.perf_counter_ns() - began < _DEVICE_NS + wall_ns:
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
    """Times a runnable's calls, and restores its inputs between calls, outside the timed interval.

    Every call uses the same input buffers, so a backend cannot tell inputs apart by address. With `for_onnx`, the
    runnable gets the buffers in the form that an ONNX file takes.
    """

    def __init__(
        self,
        runnable: Runnable,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        for_onnx: bool = False,
    ) -> None:
        self._runnable = runnable
        self._arguments = arguments
        self._call: Callable[[], None] = runnable.__call__
        self.timed_calls = 0
        tensors = trees.tensors(arguments)
        # Detached tensors can be written to even if the model asks for their gradients.
        self._live = [tensor.detach() for tensor in tensors]
        self._bound = list(map(as_in_file, tensors)) if for_onnx else tensors
        self._pristine = [torch.empty_like(tensor) for tensor in self._live]  # copies that the runnable cannot change
        self._on_gpu = any(tensor.is_cuda for tensor in self._live)
        self._changes: Changes | None = None

    def include_reading(self) -> None:
        """Make reading the outputs part of every later call."""

        def call() -> None:
            self._runnable()
            _read_outputs(self._runnable)

        self._call = call

    def feed(self, tensors: Sequence[torch.Tensor], changes: Changes | None = None) -> None:
        """Set the inputs of later calls. Before each call, the next item of `changes` is applied to them."""
        for pristine, live, tensor in zip(self._pristine, self._live, tensors, strict=True):
            live.copy_(pristine.copy_(tensor))
        self._changes = changes
        self._restore({})
        # Bind the same tensors in new containers, because the model may have emptied a list that it was given.
        self._runnable.bind(*trees.with_tensors(self._arguments, self._bound))

    def _restore(self, changed: Mapping[int, Write]) -> None:
        """Reset each input buffer from its pristine copy, unless `changed` has a function that writes its values."""
        for position, (live, pristine) in enumerate(zip(self._live, self._pristine, strict=True)):
            write = changed.get(position)
            if write is None and self._on_gpu:
                live.copy_(pristine)
            elif write is None:
                # torch's copy would wake its threads, which then spin on the cores that the runtime needs.
                ctypes.memmove(live.data_ptr(), pristine.data_ptr(), live.nbytes)
            elif self._on_gpu:
                write((on_host := torch.empty_like(live, device="cpu")).numpy())
                live.copy_(on_host)
            else:
                write(live.numpy())
                torch.autograd.graph.increment_version(live)
        if self._on_gpu:
            torch.cuda.synchronize()

    def _next_inputs(self) -> None:
        self._restore(next(self._changes) if self._changes else {})

    def call(self) -> tuple[int, int]:
        """Make a call, and return its start time and its duration in nanoseconds."""
        self._next_inputs()
        call = self._call
        started = time.perf_counter_ns()
        call()
        return started, time.perf_counter_ns() - started

    def device_ns(self, stream: torch.cuda.Stream) -> list[int]:
        return device_durations_ns(self._runnable, self._next_inputs, stream)

    def host_to_host_ns(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Return the nanoseconds of several calls, each including the copies from and back to host memory."""
        on_host = [tensor.pin_memory() if self._on_gpu else tensor.clone() for tensor in tensors]
        durations: list[int] = []
        while len(durations) < _HOST_CALLS and sum(durations) < _HOST_NS:
            for position, write in next(self._changes).items() if self._changes else ():
                write(on_host[position].numpy())
            started = time.perf_counter_ns()
            for live, tensor in zip(self._live, on_host, strict=True):
                live.copy_(tensor)  # This blocks until the copy is done.
            self._call()
            trees.map_tensors(torch.Tensor.cpu, self._runnable.outputs())
            durations.append(time.perf_counter_ns() - started)
        return durations

    def turn(self, warm_s: float, calls: int, cpu: int | None = None) -> list[tuple[int, int]]:
        """Take a turn as `turns.take` describes, and return the start time and duration of each timed call."""
        self.timed_calls += calls
        return turns.take(self.call, warm_s, calls, cpu)
