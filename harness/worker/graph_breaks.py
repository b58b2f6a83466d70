"""Measure the time that each of Dynamo's graph breaks adds to a call.

The model is split by Dynamo as Inductor's was, and the graphs are run as they are. The time between one graph and the
next goes to guards, to resuming, and to the code that stays in Python, and it is charged to the break that caused it.
What a compiler would gain by fusing across the break is not measured.
"""

import inspect
import itertools
import statistics
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from scipy import stats

from harness.core import private_api
from harness.core.clock import Clock
from harness.core.diagnosis import BreakPrice
from harness.core.tensors import trees
from harness.programs.program import Program

_FEWEST_CALLS, _MOST_CALLS = 10, 200
_TIMING_S = 2.0
_WARM_CALLS = 2


class _GraphCall(NamedTuple):
    """A call of a graph. `ends_at` is the break that ends it, and `inside` is a break in a function that called it."""

    ends_at: str | None
    inside: str | None
    started_ns: int
    ended_ns: int


class _Recorder:
    """A backend for `torch.compile` that records each call of each graph."""

    def __init__(self, places: Sequence[str], device: str) -> None:
        self._places = places
        self._device = device
        self._breaks_by_code: dict[Any, str | None] = {}
        self.calls: list[_GraphCall] = []

    def now_ns(self) -> int:
        if self._device == "cuda":
            torch.cuda.synchronize()
        return Clock.ns()

    def _first_break(self, lines: Iterable[tuple[str, int | None]]) -> str | None:
        """Return the first of these lines that has a break. A log may leave out the start of a file's path."""
        named = (f"{file}:{number}" for file, number in lines)
        return next((place for line in named for place in self._places if line.endswith(place)), None)

    def _break_on_stack(self) -> str | None:
        """Return a break in the innermost running function that has one, such as a loop that was left to Python."""
        for frame, _ in traceback.walk_stack(inspect.currentframe()):
            code = frame.f_code
            if code not in self._breaks_by_code:
                self._breaks_by_code[code] = self._first_break((code.co_filename, line) for *_, line in code.co_lines())
            if place := self._breaks_by_code[code]:
                return place
        return None

    def compile(self, graph: torch.fx.GraphModule, example_inputs: Any) -> Callable[..., Any]:
        ends_at = self._first_break((frame.filename, frame.lineno) for frame in private_api.break_stack(graph)[::-1])

        def run(*inputs: Any) -> Any:
            started_ns = self.now_ns()
            inside = self._break_on_stack()
            outputs = graph.forward(*inputs)
            self.calls.append(_GraphCall(ends_at, inside, started_ns, self.now_ns()))
            return outputs

        return run


def _charged_ns(calls: Sequence[_GraphCall], started_ns: int, ended_ns: int, first: str) -> Counter[str]:
    """Return the time outside the graphs in one call of the model, by break. Without graphs, `first` gets it all."""
    charged: Counter[str] = Counter()
    latest = None if calls else first
    edges = [_GraphCall(None, None, 0, started_ns), *calls, _GraphCall(None, None, ended_ns, 0)]
    for before, after in itertools.pairwise(edges):
        if latest := before.ends_at or before.inside or after.inside or latest:
            charged[latest] += after.started_ns - before.ended_ns
    return charged


def _price(place: str, times_ns: Sequence[int]) -> BreakPrice:
    """Return the median with its interval, which lies between two of the sorted times."""
    times_ms = sorted(ns / 1e6 for ns in times_ns)
    rank = max(int(stats.binom.ppf(0.025, len(times_ms), 0.5)), 1)
    return BreakPrice(place=place, ms=statistics.median(times_ms), low_ms=times_ms[rank - 1], high_ms=times_ms[-rank])


@torch.no_grad()
def prices(program: Program, places: Sequence[str]) -> list[BreakPrice]:
    """Return the prices of the breaks at these places, the highest first.

    A break with no graph between it and an earlier break has no price of its own, since it is part of that one's.
    """
    workload = program.workload()
    recorder = _Recorder(places, program.job.settings.device)
    torch.compiler.reset()
    model = torch.compile(workload.module, backend=recorder.compile)

    def call() -> Counter[str]:
        inputs, kwargs = trees.map_tensors(torch.clone, (workload.inputs, dict(workload.kwargs)))
        recorder.calls = []
        started_ns = recorder.now_ns()
        model(*inputs, **kwargs)
        return _charged_ns(recorder.calls, started_ns, recorder.now_ns(), places[0])

    for _ in range(_WARM_CALLS):
        call()
    deadline = Clock.seconds() + _TIMING_S
    charges: list[Counter[str]] = []
    while len(charges) < (_MOST_CALLS if Clock.seconds() < deadline else _FEWEST_CALLS):
        charges.append(call())
    found = [_price(place, [charged[place] for charged in charges]) for place in places]
    return sorted((price for price in found if price.ms), key=lambda price: -price.ms)
