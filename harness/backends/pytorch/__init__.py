"""The base classes of the backends that run a model through PyTorch, such as eager, Inductor and TorchScript."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from harness.backends import needs
from harness.backends.pytorch import profiler
from harness.core import private_api
from harness.core.backend import Backend, Chained, OnGpu, Profiled, ProfileStep, Runnable, Settings
from harness.core.notes import Note
from harness.core.tensors import tf32


def _emulation_note(device: str, precision: str) -> str | None:
    """Return a note if this CPU lacks the arithmetic for `precision`, so that PyTorch emulates it."""
    dtype = "bf16" if precision == "amp" else precision
    if device != "cpu" or dtype not in ("fp16", "bf16"):
        return None
    if any(present for name, present in torch.cpu.get_capabilities().items() if dtype in name):
        return None
    return f"This CPU has no {dtype} arithmetic, so PyTorch emulates it. The time says nothing about a CPU that has it."


class TorchRunnable(Runnable, Chained, Profiled, OnGpu):
    """Runs a module, or any function that is called like the module.

    Each call runs inside the context that `mode` returns, such as `torch.no_grad()`, unless it is to train.
    """

    def __init__(
        self, function: Callable[..., Any], settings: Settings, mode: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._function = function
        self._settings = settings
        self._on_gpu = settings.device == "cuda"
        self._mode = torch.enable_grad if settings.training else mode
        self._result: Any = None

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = inputs
        self._kwargs = kwargs

    def __call__(self) -> None:
        with self._mode():
            self._result = self._function(*self._inputs, **self._kwargs)
        if self._on_gpu:
            torch.cuda.synchronize()

    def outputs(self) -> Any:
        return self._result

    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        tensors = [torch.as_tensor(array, device=self._settings.device) for array in inputs]
        with self._mode():
            self._result = first, *new_state = self._function(*tensors, *state)
        return first.numpy(force=True), new_state

    def stream(self) -> Any:
        return torch.cuda.current_stream()

    def replays_graph(self) -> bool | None:
        return False

    def note(self) -> str | Note | None:
        return _emulation_note(self._settings.device, self._settings.precision)

    def compilations(self) -> int:
        return private_api.compiled_graphs()

    def recompilations(self) -> int | None:
        return private_api.recompilations() if self.compilations() else None

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[ProfileStep]]:
        module = None
        # The profiler adds hooks to the module, which would make a compiled module compile again.
        if isinstance(self._function, torch.nn.Module) and not self.compilations():
            module = self._function
        return profiler.steps(self, calls, self._on_gpu, module)

    def graph_breaks(self) -> int | None:
        return private_api.graph_breaks() if self.compilations() else None

    def effective(self) -> Mapping[str, Any]:
        reduced = tf32.reduced_flags(self._settings.device)
        precision = self._settings.precision
        if reduced and precision != "tf32":
            raise RuntimeError(
                f"the backend has changed {' and '.join(reduced)}, but {precision} was asked for; "
                "leave PyTorch's precision flags to --precision"
            )
        return {"threads": torch.get_num_threads(), "precision": self._settings.effective_precision(bool(reduced))}


class InTorch(Backend):
    """A backend that runs PyTorch's operators, and so supports every floating-point precision that PyTorch does."""

    def version(self) -> str:
        return str(torch.__version__)

    def packages(self, device: str) -> list[str]:
        return ["torch", "torchvision"]

    def unavailable(self, device: str) -> str | None:
        return needs.gpu(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return needs.precision(device, precision, ("fp32", "tf32", "fp16", "bf16", "amp"))
