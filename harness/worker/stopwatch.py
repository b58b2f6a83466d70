"""Calls on the clock, and inputs restored off it."""

import ctypes
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from harness.core import trees
from harness.core.backend import Runnable
from harness.worker import turns

_HOST_CALLS, _HOST_NS = 20, 1e9  # at most, in each generation


def _slowed(runnable: Runnable, slowdown: float) -> Callable[[], None]:
    """For calibration: each call is followed by arithmetic, for that share of the time that it took."""

    def call() -> None:
        started = time.perf_counter_ns()
        runnable()
        done = time.perf_counter_ns()
        until, state = done + slowdown * (done - started), 1
        while time.perf_counter_ns() < until:
            state = state * 48271 % 2147483647

    return call


class Stopwatch:
    """Drives a runnable. The same input buffers serve every call, so a backend cannot tell inputs apart by address."""

    def __init__(
        self, runnable: Runnable, arguments: tuple[tuple[Any, ...], dict[str, Any]], slowdown: float = 0.0
    ) -> None:
        self._runnable = runnable
        self._call = _slowed(runnable, slowdown) if slowdown else runnable.__call__
        self._arguments = arguments
        self.timed_calls = 0
        self._live = trees.tensors(arguments)
        self._pristine = [torch.empty_like(tensor) for tensor in self._live]
        self._on_gpu = any(tensor.is_cuda for tensor in self._live)

    def feed(self, tensors: Sequence[torch.Tensor]) -> None:
        for pristine, live, tensor in zip(self._pristine, self._live, tensors, strict=True):
            live.copy_(pristine.copy_(tensor))
        self._restore()
        # The tensors stay, but their containers are new: a model may have emptied a list that it was given.
        self._runnable.bind(*trees.with_tensors(self._arguments, self._live))

    def _restore(self) -> None:
        for live, pristine in zip(self._live, self._pristine, strict=True):
            if self._on_gpu:
                live.copy_(pristine)
            else:
                # torch's copy would wake its threads, which then spin on the cores that the runtime needs.
                ctypes.memmove(live.data_ptr(), pristine.data_ptr(), live.nbytes)
        if self._on_gpu:
            torch.cuda.synchronize()

    def call(self) -> tuple[int, int]:
        """When one call started and how long it took, in nanoseconds."""
        self._restore()
        call = self._call
        started = time.perf_counter_ns()
        call()
        return started, time.perf_counter_ns() - started

    def from_the_host(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Nanoseconds for some calls that start from these tensors in host memory, and end with the outputs there."""
        hosted = [tensor.pin_memory() if self._on_gpu else tensor for tensor in tensors]
        durations: list[int] = []
        while len(durations) < _HOST_CALLS and sum(durations) < _HOST_NS:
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
