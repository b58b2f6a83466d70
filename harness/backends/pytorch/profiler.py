"""Profile a call with PyTorch's profiler, for the backends that run PyTorch's operators."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from harness.core.backend import ProfileStep
from harness.core.tensors import trees

_MODULE = "module call "  # the prefix of the event that marks a module's call; the call's index follows
_OPERATORS = ("aten::", "mkldnn", "mkl::", "torchvision::", "graph_", "cpp_", "triton_", "torchderby::")

ModuleCalls = list[tuple[str, list[int]]]  # for each call, the module's path and the element counts of its results


@contextmanager
def _marking(root: torch.nn.Module | None) -> Iterator[ModuleCalls]:
    """Hook every module under `root`, so that the profile shows which module's call ran each operator.

    Yields a list that gets an entry for each call of a module.
    """
    calls: ModuleCalls = []
    running: list[tuple[Any, list[int]]] = []

    def enter(module: torch.nn.Module, _: Any) -> None:
        calls.append((paths[module], []))
        running.append((record_function(f"{_MODULE}{len(calls) - 1}").__enter__(), calls[-1][1]))

    def leave(module: torch.nn.Module, _: Any, output: Any) -> None:
        marker, sizes = running.pop()
        marker.__exit__(None, None, None)
        sizes += [tensor.numel() for tensor in trees.tensors(output)]

    named_modules = () if root is None else root.named_modules()
    paths = {module: path for path, module in named_modules if not isinstance(module, torch.jit.ScriptModule)}
    hooks = [module.register_forward_pre_hook(enter) for module in paths]
    hooks += [module.register_forward_hook(leave) for module in paths]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def _ms(event: Any, on_gpu: bool) -> float:
    return float(event.device_time_total if on_gpu else event.cpu_time_total) / 1e3


def _steps(event: Any, calls: ModuleCalls, within: tuple[str | None, list[int]], on_gpu: bool) -> Iterator[ProfileStep]:
    """Yield a step for each outermost operator under `event`. `within` is the module's call that encloses `event`."""
    if event.name.startswith(_OPERATORS):
        sizes = [math.prod(shape) for shape in event.input_shapes[:3] if shape and isinstance(shape[0], int)]
        yield ProfileStep(event.name, _ms(event, on_gpu), sizes=[*sizes, *within[1]], module=within[0])
        return
    if event.name.startswith(_MODULE):
        within = calls[int(event.name.removeprefix(_MODULE))]
    for child in event.cpu_children:
        yield from _steps(child, calls, within, on_gpu)


def steps(
    call: Callable[[], None], count: int, on_gpu: bool, module: torch.nn.Module | None
) -> list[list[ProfileStep]]:
    """Profile `count` calls of `call`, and return the steps of each call.

    If `module` is the module that `call` runs, each step gets the path of the submodule that ran it. If `module` is
    None, each call gets a last step for the time that no operator accounts for.
    """
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with _marking(module) as calls, profile(activities=activities, record_shapes=True) as profiler:
        for _ in range(count):
            with record_function("call"):
                call()
    steps_by_call = []
    for event in profiler.events() or ():
        if event.name == "call" and event.device_type.name == "CPU":
            steps_by_call.append(list(_steps(event, calls, (None, []), on_gpu)))
            if not calls:
                unseen_ms = _ms(event, on_gpu) - sum(step.ms for step in steps_by_call[-1])
                steps_by_call[-1].append(ProfileStep("unseen by the profiler", unseen_ms))
    return steps_by_call
