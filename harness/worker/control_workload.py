"""The control workload, which shows how fast the machine is. It uses only NumPy and Python, and no compiler under test.

A shared host slows arithmetic, memory, traffic between cores and the interpreter by different amounts, so the workload
has a separately timed part for each. Any change to the work needs a new `harness.core.rows.CONTROL_VERSION`.
"""

import json
import time
from typing import Any

import numpy as np

from harness.core.protocol import ControlTurn, Request, TakeControlTurn
from harness.worker import turns

# The output channels, input channels and pixels of the pointwise convolutions in a small mobile network.
_LAYERS = ((96, 16, 6400), (24, 96, 1600), (240, 40, 400), (40, 240, 400), (480, 80, 100), (192, 1152, 25))


class ControlWorkload:
    def __init__(self) -> None:
        generator = np.random.default_rng(0)

        def draw(*shapes: tuple[int, ...]) -> list[Any]:
            return [generator.random(shape, dtype=np.float32) for shape in shapes]

        self._product = draw((384, 384), (384, 784), (384, 784))
        self._network = [draw((out, into), (into, pixels), (out, pixels)) for out, into, pixels in _LAYERS * 2]
        self._wide = draw((4096, 2048), (2048,))
        (self._small,) = draw((4, 8, 8))
        self._chain = draw((96, 96), (96, 96), (96, 96), (96, 96))
        # Rows that sum to 1 keep repeated products from growing or vanishing.
        self._chain[0] /= self._chain[0].sum(axis=1, keepdims=True)
        self._parts = {
            "matrix": self._matrix,
            "layers": self._layers,
            "memory": self._memory,
            "handover": self._between_cores,
            "python": self._python,
        }

    def _matrix(self) -> None:
        left, right, out = self._product
        for _ in range(2):
            np.matmul(left, right, out=out)

    def _layers(self) -> None:
        for weights, inputs, out in self._network:
            np.matmul(weights, inputs, out=out)
            out *= 0.5
            np.maximum(out, 0.1, out=out)

    def _memory(self) -> None:
        np.matmul(*self._wide)

    def _between_cores(self) -> None:
        """Run a chain of short matrix products, each of which reads what the other threads have just written."""
        weights, start, odd_result, even_result = self._chain
        even_result[:] = start
        for _ in range(30):
            np.matmul(weights, even_result, out=odd_result)
            np.matmul(weights, odd_result, out=even_result)

    def _python(self) -> None:
        for _ in range(25):
            json.dumps([float(np.pad(self._small, 1).mean()), sorted(map(str, range(20)))])

    def _call(self) -> dict[str, tuple[int, int]]:
        """Run each part once, and return its start time and duration in nanoseconds, by the part's name."""
        intervals = {}
        for name, part in self._parts.items():
            started = time.perf_counter_ns()
            part()
            intervals[name] = started, time.perf_counter_ns() - started
        return intervals

    def answer(self, request: Request[Any]) -> ControlTurn:
        assert isinstance(request, TakeControlTurn)
        calls = turns.take(self._call, request.warm_s, (self._call() for _ in range(request.calls)), request.cpu)
        return ControlTurn(calls=calls, cpu=turns.current_cpu())
