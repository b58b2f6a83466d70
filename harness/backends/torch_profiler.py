"""PyTorch's profiler, for the backends that run its operators."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from harness.core.profiles import Step

_MODULE = "module "
_OPERATORS = ("aten::", "mkldnn", "mkl::", "torchvision::", "graph_", "cpp_", "triton_", "torchderby::")


@contextmanager
def marking(root: torch.nn.Module) -> Iterator[None]:
    """Within this, the profile shows which module's code calls each operator."""
    open_: list[Any] = []

    def enter(module: torch.nn.Module, _: Any) -> None:
        open_.append(record_function(_MODULE + paths[module]).__enter__())

    def leave(*_: Any) -> None:
        open_.pop().__exit__(None, None, None)

    paths = {one: path for path, one in root.named_modules() if not isinstance(one, torch.jit.ScriptModule)}
    hooks = [hook for one in paths for hook in (one.register_forward_pre_hook(enter), one.register_forward_hook(leave))]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()


def _steps(event: Any, module: str | None, on_gpu: bool) -> Iterator[Step]:
    if event.name.startswith(_OPERATORS):
        sizes = [math.prod(shape) for shape in event.input_shapes[:2] if shape and isinstance(shape[0], int)]
        microseconds = event.device_time_total if on_gpu else event.cpu_time_total
        yield Step(event.name, microseconds / 1e3, sizes=sizes, module=module)
        return
    module = event.name.removeprefix(_MODULE) if event.name.startswith(_MODULE) else module
    for child in event.cpu_children:
        yield from _steps(child, module, on_gpu)


def steps(call: Callable[[], None], calls: int, on_gpu: bool) -> list[list[Step]]:
    activities = [ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * on_gpu]
    with profile(activities=activities, record_shapes=True) as profiler:
        for _ in range(calls):
            with record_function("call"):
                call()
    whole = (event for event in profiler.events() or () if event.name == "call" and event.device_type.name == "CPU")
    return [list(_steps(event, None, on_gpu)) for event in whole]
