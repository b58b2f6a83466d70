"""Run the model in eager, and record which modules call which, with what arguments, and for how long."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from statistics import median_low
from typing import Any

import torch

from harness.core import private_api
from harness.core.clock import Clock
from harness.core.tensors import trees
from harness.models.application import Application
from harness.models.inputs import wrapper_path
from harness.programs.partial import swapping
from harness.programs.partial.inputs import Inputs
from harness.programs.partial.swapping import Arguments, Call, Forward, Shapes

_MOST_PASSES = 15
_REPEAT_S = 1.0  # No further pass over the inputs is started after this time.
_KEEPS_STATE = "It changes its own attributes or buffers, which a build would not do."


@dataclass(eq=False)
class Site:
    """The calls that one module got from one caller, with one signature."""

    path: str
    signature: str
    ns: Counter[Shapes] = field(default_factory=Counter)  # the total time of the timed calls at each of their shapes
    passes: list[Counter[Shapes]] = field(default_factory=list)  # `ns` in each pass over the timed inputs
    first_input: dict[Shapes, int] = field(default_factory=dict)  # the first of the model's inputs that led to each
    obstacle: str | None = None  # why a build cannot replace these calls
    children: dict[tuple[str, str], "Site"] = field(default_factory=dict)

    def walk(self) -> Iterator["Site"]:
        yield self
        for child in self.children.values():
            yield from child.walk()


def modules_by_path(model: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the modules that can be parts, by their paths within the user's own module or callable."""
    prefix = "".join(f"{name}." for name in wrapper_path(model))
    by_path: dict[str, torch.nn.Module] = {}
    for path, module in model.named_modules():
        if not isinstance(module, Application | torch.jit.ScriptModule):
            by_path.setdefault(path.removeprefix(prefix), module)
    return by_path


def now_ns(device: str) -> int:
    if device == "cuda":
        torch.cuda.synchronize()
    return Clock.ns()


@contextmanager
def intercepting(handlers: Mapping[torch.nn.Module, Any]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, handle in handlers.items():
            stack.callback(swapping.intercept(module, handle))
        yield


def _stamps(tensors: list[torch.Tensor]) -> list[object]:
    """Return values that change when one of the tensors is written to. An inference tensor has no version."""
    return [repr(tensor.sum()) if tensor.is_inference() else private_api.version_of(tensor) for tensor in tensors]


class _State:
    """A record of a module's own attributes and buffers, which holds them so that their ids stay in use."""

    def __init__(self, module: torch.nn.Module) -> None:
        buffers = list(module.buffers(recurse=False))
        self._values = [*vars(module).values(), *buffers]
        lengths = [len(value) for value in self._values if isinstance(value, list | dict)]
        self.stamp = list(map(id, self._values)), lengths, _stamps(buffers)


def _obstacle_in(call: Call, output: Any) -> str | None:
    """Return why a build could not take these arguments or give this output, or None if it could."""
    if call.opaque:
        return f"It takes an object of the class {call.opaque}, and a build takes only tensors and constants."
    results = trees.results(output).values()
    if others := [result for result in results if not isinstance(result, torch.Tensor | int | float)]:
        return f"It returns an object of the class {type(others[0]).__name__}, and a build returns only tensors."
    return None if call.tensors and results else "It takes or returns no tensor."


class _Recorder:
    """Builds the tree of sites. The time that recording takes is left out of every site's time."""

    def __init__(self, device: str, model_keeps_state: bool) -> None:
        self._device = device
        self._model_keeps_state = model_keeps_state
        self._overhead_ns = 0
        self.stack = [Site("", "")]
        self.input_number = 0
        self.is_timed = True

    def net_ns(self) -> int:
        return now_ns(self._device) - self._overhead_ns

    def handle(self, path: str, module: torch.nn.Module, forward: Forward, arguments: Arguments) -> Any:
        entered = now_ns(self._device)
        call = Call.of(*arguments)
        site = self.stack[-1].children.setdefault((path, call.signature), Site(path, call.signature))
        self.stack.append(site)
        state, input_stamps = _State(module), _stamps(call.tensors)
        self._overhead_ns += Clock.ns() - entered
        started = self.net_ns()
        try:
            output = swapping.in_pytorch(forward, call)
        finally:
            self.stack.pop()
        elapsed_ns = self.net_ns() - started
        returned = Clock.ns()
        site.first_input.setdefault(call.shapes, self.input_number)
        site.ns[call.shapes] += elapsed_ns if self.is_timed else 0
        site.obstacle = site.obstacle or _obstacle_in(call, output)
        # No code runs after the model itself, so only what it leaves for its next call matters.
        if _State(module).stamp != state.stamp:
            for caller in (*self.stack[1:], site):
                caller.obstacle = _KEEPS_STATE if caller.path or self._model_keeps_state else caller.obstacle
        if path and (_stamps(call.tensors) != input_stamps or Call.of(*call.arguments).shapes != call.shapes):
            site.obstacle = "It changes its arguments, which a build would not do."
        self._overhead_ns += Clock.ns() - returned
        return output


def take(inputs: Inputs, modules: Mapping[str, torch.nn.Module], keeps_state: bool) -> Site:
    """Run every input, and return a site that stands for the whole call. Its only time is at the shapes ().

    The timed inputs of a quick model are run several times, and each time is the median of those passes.
    """
    inputs.run(0)  # The first call fills caches, and is slower than the others.
    recorder = _Recorder(inputs.device, keeps_state)
    (top,) = recorder.stack
    deadline = Clock.seconds() + _REPEAT_S
    with intercepting({module: partial(recorder.handle, path, module) for path, module in modules.items()}):
        while not top.passes or (len(top.passes) < _MOST_PASSES and Clock.seconds() < deadline):
            for number in inputs.timed if top.passes else range(len(inputs)):
                recorder.input_number, recorder.is_timed = number, number in inputs.timed
                call = inputs.prepared(number)
                started = recorder.net_ns()
                call()
                top.ns[()] += recorder.net_ns() - started if recorder.is_timed else 0
            for site in top.walk():
                site.passes.append(site.ns)
                site.ns = Counter()
    for site in top.walk():
        site.ns = Counter({shapes: median_low(ns[shapes] for ns in site.passes) for shapes in site.first_input or [()]})
    return top
