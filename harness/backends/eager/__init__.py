"""PyTorch without a compiler: the baseline."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.eager import profiler, runtime
from harness.core import private_api
from harness.core.backend import Backend, Chained, Deployment, OnGpu, Profiled, Runnable, Settings, Step
from harness.core.errors import one_line
from harness.core.recipes import PLAIN, Recipe
from harness.core.tensors import tf32, trees
from harness.core.workload import Workload

_INFERENCE_MODE = "inference_mode"


def _mode_of(settings: Settings) -> Callable[[], AbstractContextManager[Any]]:
    return torch.inference_mode if settings.uses(_INFERENCE_MODE) else torch.no_grad


def _emulation_note(device: str, precision: str) -> str | None:
    """A note, if PyTorch must emulate this precision here."""
    kind = "bf16" if precision == "amp" else precision
    if device != "cpu" or kind not in ("fp16", "bf16"):
        return None
    if any(present for name, present in torch.cpu.get_capabilities().items() if kind in name):
        return None
    return f"This CPU has no {kind} arithmetic, so PyTorch emulates it, and the time says nothing about one that has."


class TorchRunnable(Runnable, Chained, Profiled, OnGpu):
    """Anything that is called like the module."""

    def __init__(
        self, function: Callable[..., Any], settings: Settings, mode: Callable[[], AbstractContextManager[Any]]
    ) -> None:
        self._function = function
        self._settings = settings
        self._on_gpu = settings.device == "cuda"
        self._mode = mode
        self._result: Any = None

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs, self._kwargs = inputs, kwargs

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
            self._result = first, *grown = self._function(*tensors, *state)
        return first.numpy(force=True), grown

    def stream(self) -> Any:
        return torch.cuda.current_stream()

    def replays_graph(self) -> bool | None:
        return False

    def note(self) -> str | None:
        return _emulation_note(self._settings.device, self._settings.precision)

    def compilations(self) -> int:
        return private_api.compiled_graphs()

    def recompilations(self) -> int | None:
        return private_api.recompilations() if self.compilations() else None

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[Step]]:
        module = None
        if isinstance(self._function, torch.nn.Module) and not self.compilations():  # hooks would make it compile again
            module = self._function
        return profiler.steps(self, calls, self._on_gpu, module)

    def graph_breaks(self) -> int | None:
        return private_api.graph_breaks() if self.compilations() else None

    def effective(self) -> Mapping[str, Any]:
        reduced, precision = tf32.reduced_flags(self._settings.device), self._settings.precision
        if reduced and precision != "tf32":
            raise RuntimeError(
                f"the backend has changed {' and '.join(reduced)}, but {precision} was asked for; "
                "leave PyTorch's precision flags to --precision"
            )
        return {"threads": torch.get_num_threads(), "precision": self._settings.effective_precision(bool(reduced))}


class ChannelsLast(TorchRunnable):
    """The module with its convolutions channels last, unless its first call at some shape raises in that layout."""

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        super().__init__(module, settings, _mode_of(settings))
        self._module = module
        self._tried: set[tuple[torch.Size, ...]] = set()
        self._refusal: str | None = None
        self.afresh: Callable[[], torch.nn.Module] | None = None  # for a model whose state a failed call may advance
        runtime.set_layout(module, torch.channels_last)

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().bind(inputs, kwargs)
        self._shapes = tuple(tensor.shape for tensor in trees.tensors((inputs, kwargs)))
        self._layout_settled = self._shapes in self._tried or self._refusal is not None

    def __call__(self) -> None:
        if self._layout_settled:
            super().__call__()
            return
        arguments = self._inputs, self._kwargs
        self._inputs, self._kwargs = trees.map_tensors(torch.clone, arguments)  # a failed call may have written to them
        self._tried.add(self._shapes)
        try:
            super().__call__()
        except RuntimeError as error:
            self._refusal = one_line(error)[:120]
            if self.afresh:
                self._function = self._module = self.afresh()
            runtime.set_layout(self._module, torch.contiguous_format)
        self.bind(*arguments)
        if self._refusal:
            super().__call__()

    def note(self) -> str | None:
        notes = [super().note()]
        if self._refusal:
            notes.insert(0, f"It runs channels first, since the model fails on channels last ({self._refusal}).")
        return " ".join(filter(None, notes)) or None


class InTorch(Backend):
    """A backend that runs the module's own operators, and so at whatever precision they have."""

    def version(self) -> str:
        return str(torch.__version__)

    def packages(self, device: str) -> list[str]:
        return ["torch", "torchvision"]

    def unavailable(self, device: str) -> str | None:
        return needs.gpu(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return needs.precision(device, precision, ("fp32", "tf32", "fp16", "bf16", "amp"))


class Eager(InTorch):
    """The user's module, untouched."""

    times_kernels = False
    _channels_last = False

    def refuses(self, option: str, value: Any) -> str | None:
        return needs.option(option, value, {"channels_last": bool})

    def recipes(self, settings: Settings) -> list[Recipe]:
        """A model that takes gradients inside `forward` cannot run in inference mode."""
        return [(_INFERENCE_MODE,), PLAIN]

    def at_int8(self) -> Backend:
        from harness.backends.torchao import EagerInt8  # which imports this module

        return EagerInt8() if type(self) is Eager else self

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        convolves = any(isinstance(layer, runtime.CONVOLUTIONS) for layer in source.module.modules())
        if convolves and settings.options.get("channels_last", self._channels_last):
            return ChannelsLast(source.module, settings)
        return TorchRunnable(source.module, settings, _mode_of(settings))

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), loads_module=True)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        channels_last = settings.options.get("channels_last", self._channels_last)
        recipe = {"channels_last": channels_last, _INFERENCE_MODE: settings.uses(_INFERENCE_MODE)}
        (folder / runtime.RECIPE).write_text(json.dumps(recipe))


class EagerChannelsLast(Eager):
    _channels_last = True

    def refuses(self, option: str, value: Any) -> str | None:
        return "it takes no options"
