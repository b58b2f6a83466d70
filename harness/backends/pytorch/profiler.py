"""PyTorch's profiler, for the backends that run its operators."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from harness.core.backend import Step
from harness.core.tensors import trees

_MODULE = "module call "
_OPERATORS = ("aten::", "mkldnn", "mkl::", "torchvision::", "graph_", "cpp_", "triton_", "torchderby::")

ModuleCalls = list[tuple[str, list[int]]]  # each one's path, and the sizes of its results


@contextmanager
def _marking(root: torch.nn.Module | None) -> Iterator[ModuleCalls]:
    """Within this, the profile shows which call of a module runs each operator."""
    calls: ModuleCalls = []
    running: list[tuple[Any, list[int]]] = []

    def enter(module: torch.nn.Module, _: Any) -> None:
        calls.append((paths[module], []))
        running.append((record_function(f"{_MODULE}{len(calls) - 1}").__enter__(), calls[-1][1]))

    def leave(module: torch.nn.Module, _: Any, output: Any) -> None:
        marker, sizes = running.pop()
        marker.__exit__(None, None, None)
        sizes += [tensor.numel() for tensor in trees.tensors(output)]

    named = () if root is None else root.named_modules()
    paths = {one: path for path, one in named if not isinstance(one, torch.jit.ScriptModule)}
    hooks = [hook for one in paths for hook in (one.register_forward_pre_hook(enter), one.register_forward_hook(leave))]
    try:
        yield calls
    finally:
        for hook in hooks:
            hook.remove()


def _ms(event: Any, on_gpu: bool) -> float:
    return float(event.device_time_total if on_gpu else event.cpu_time_total) / 1e3


def _steps(event: Any, calls: ModuleCalls, within: tuple[str | None, list[int]], on_gpu: bool) -> Iterator[Step]:
    if event.name.startswith(_OPERATORS):
        sizes = [math.prod(shape) for shape in event.input_shapes[:3] if shape and isinstance(shape[0], int)]
        yield Step(event.name, _ms(event, on_gpu), sizes=[*sizes, *within[1]], module=within[0])
        return
    if event.name.startswith(_MODULE):
        within = calls[int(event.name.removeprefix(_MODULE))]
    for child in event.cpu_children:
        yield from _steps(child, calls, within, on_gpu)


def steps(call: Callable[[], None], count: int, on_gpu: bool, module: torch.nn.Module | None) -> list[list[Step]]:
    """With the `module` that is called, steps get its paths. Without, what no operator accounts for is a step too."""
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with _marking(module) as calls, profile(activities=activities, record_shapes=True) as profiler:
        for _ in range(count):
            with record_function("call"):
                call()
    found = []
    for event in profiler.events() or ():
        if event.name == "call" and event.device_type.name == "CPU":
            found.append(list(_steps(event, calls, (None, []), on_gpu)))
            if not calls:
                found[-1].append(Step("unseen by the profiler", _ms(event, on_gpu) - sum(one.ms for one in found[-1])))
    return found
