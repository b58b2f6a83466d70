"""What a worker measures: how long a backend's calls take, and the memory of the process."""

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
_COPIES = 10  # reading finished outputs takes no longer than this many copies of them
_LEAST_S = 2e-4  # a quicker read is never suspect
_NOTABLE = 0.05  # nor is one that takes less than this share of a call


def _is_subclass(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor | np.ndarray) and type(leaf) not in _PLAIN


def _read_outputs(runnable: Runnable) -> None:
    """Read each lazy output once, so that it is computed."""
    for leaf in trees.results(runnable.outputs()).values():
        if _is_subclass(leaf):
            arrays.to_array(leaf)


def has_tensor_subclass(output: Any) -> bool:
    """Whether an output may be lazy: a subclass of a tensor can do anything when it is read."""
    return any(map(_is_subclass, trees.results(output).values()))


def reads_slowly(read_s: float, call_s: float, outputs: Mapping[str, Any], device: str) -> bool:
    """Whether the quickest read of the outputs took far longer than copying them from the device does."""
    if read_s < max(_LEAST_S, _NOTABLE * call_s):
        return False
    finished = [torch.from_numpy(values).to(device) for values in outputs.values()]
    started = time.perf_counter()
    arrays.to_arrays(finished)
    return read_s > _COPIES * (time.perf_counter() - started) + _LEAST_S


_DEVICE_CALLS, _DEVICE_NS = 10, 1e9  # at most, in each trial
_CYCLES_PER_NS = 4  # more than any GPU's clock, so that the hold outlasts the launches


def device_durations_ns(call: Callable[[], None], prepare: Callable[[], None], stream: torch.cuda.Stream) -> list[int]:
    """How long the GPU takes for a call when it does not have to wait for the host.

    `call` queues its kernels on `stream`, and `prepare` comes before each. Events around an ordinary call would count
    the gaps between its launches too. So the stream is first held up for as long as the host needs to queue the whole
    call, and the first event comes after that.
    """
    sleep = private_api.require("torch.cuda:_sleep")
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for event in (start, end):  # an event is made when it is first recorded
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
    """The most memory that was ever resident, or outside Linux what is now.

    It is read from a counter, so that nothing samples while a call is timed.
    """
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024 / _MB
    return resident_mb()


_HOST_CALLS, _HOST_NS = 20, 1e9  # at most, in each trial


class Stopwatch:
    """Times a runnable's calls, and restores its inputs between them, off the clock.

    The same input buffers serve every call, so a backend cannot tell inputs apart by address. With `for_onnx`, the
    runnable gets them as an ONNX file takes them.
    """

    def __init__(
        self,
        runnable: Runnable,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        for_onnx: bool = False,
    ) -> None:
        self._runnable, self._arguments = runnable, arguments
        self._call: Callable[[], None] = runnable.__call__
        self.timed_calls = 0
        given = trees.tensors(arguments)
        self._live = [tensor.detach() for tensor in given]  # writable even if the model asks for their gradients
        self._bound = list(map(as_in_file, given)) if for_onnx else given
        self._pristine = [torch.empty_like(tensor) for tensor in self._live]
        self._on_gpu = any(tensor.is_cuda for tensor in self._live)
        self._changes: Changes | None = None

    def include_reading(self) -> None:
        """From now on, a call ends when its outputs have been read."""

        def call() -> None:
            self._runnable()
            _read_outputs(self._runnable)

        self._call = call

    def feed(self, tensors: Sequence[torch.Tensor], changes: Changes | None = None) -> None:
        """Set the inputs of the calls to come. Each call gets them with the next of `changes` applied."""
        for pristine, live, tensor in zip(self._pristine, self._live, tensors, strict=True):
            live.copy_(pristine.copy_(tensor))
        self._changes = changes
        self._restore({})
        # The tensors stay, but their containers are new: a model may have emptied a list that it was given.
        self._runnable.bind(*trees.with_tensors(self._arguments, self._bound))

    def _restore(self, changed: Mapping[int, Write]) -> None:
        for position, (live, pristine) in enumerate(zip(self._live, self._pristine, strict=True)):
            write = changed.get(position)
            if write is None and self._on_gpu:
                live.copy_(pristine)
            elif write is None:
                # torch's copy would wake its threads, which then spin on the cores that the runtime needs.
                ctypes.memmove(live.data_ptr(), pristine.data_ptr(), live.nbytes)
            elif self._on_gpu:
                write((hosted := torch.empty_like(live, device="cpu")).numpy())
                live.copy_(hosted)
            else:
                write(live.numpy())
                torch.autograd.graph.increment_version(live)
        if self._on_gpu:
            torch.cuda.synchronize()

    def _next_inputs(self) -> None:
        self._restore(next(self._changes) if self._changes else {})

    def call(self) -> tuple[int, int]:
        """When one call started and how long it took, in nanoseconds."""
        self._next_inputs()
        call = self._call
        started = time.perf_counter_ns()
        call()
        return started, time.perf_counter_ns() - started

    def device_ns(self, stream: torch.cuda.Stream) -> list[int]:
        return device_durations_ns(self._runnable, self._next_inputs, stream)

    def host_to_host_ns(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Nanoseconds for some calls that start from these tensors in host memory, and end with the outputs there."""
        hosted = [tensor.pin_memory() if self._on_gpu else tensor.clone() for tensor in tensors]
        durations: list[int] = []
        while len(durations) < _HOST_CALLS and sum(durations) < _HOST_NS:
            for position, write in next(self._changes).items() if self._changes else ():
                write(hosted[position].numpy())
            started = time.perf_counter_ns()
            for live, tensor in zip(self._live, hosted, strict=True):
                live.copy_(tensor)  # it waits for the copy
            self._call()
            trees.map_tensors(torch.Tensor.cpu, self._runnable.outputs())
            durations.append(time.perf_counter_ns() - started)
        return durations

    def turn(self, warm_s: float, calls: int, cpu: int | None = None) -> list[tuple[int, int]]:
        self.timed_calls += calls
        return turns.take(self.call, warm_s, calls, cpu)
