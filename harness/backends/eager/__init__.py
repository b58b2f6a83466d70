"""The eager backends, which run PyTorch without a compiler. `Eager` is the baseline."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from harness.backends import torchao
from harness.backends.eager import runtime
from harness.backends.pytorch import InTorch, TorchRunnable
from harness.backends.torchao import runtime as torchao_runtime
from harness.core.backend import Backend, Deployment, Runnable, Settings
from harness.core.errors import one_line
from harness.core.notes import Note
from harness.core.recipes import PLAIN, Recipe
from harness.core.tensors import trees
from harness.core.workload import Workload

_INFERENCE_MODE = "inference_mode"


def _mode_of(settings: Settings) -> Callable[[], AbstractContextManager[Any]]:
    return torch.inference_mode if settings.uses(_INFERENCE_MODE) else torch.no_grad


class ChannelsLast(TorchRunnable):
    """Runs a module with its convolutions in the channels-last layout.

    The first call at each shape tests the layout. If that call raises, the module returns to channels first for good.
    """

    def __init__(self, module: torch.nn.Module, settings: Settings) -> None:
        super().__init__(module, settings, _mode_of(settings))
        self._module = module
        self._tried_shapes: set[tuple[torch.Size, ...]] = set()
        self._layout_error: str | None = None
        # A function that returns a new copy of the module. It is set if a failed call could advance the model's state.
        self.reload_module: Callable[[], torch.nn.Module] | None = None
        runtime.set_layout(module, torch.channels_last)

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().bind(inputs, kwargs)
        self._shapes = tuple(tensor.shape for tensor in trees.tensors((inputs, kwargs)))
        self._layout_settled = self._shapes in self._tried_shapes or self._layout_error is not None

    def __call__(self) -> None:
        if self._layout_settled:
            super().__call__()
            return
        arguments = self._inputs, self._kwargs
        # The test runs on copies, because a call may write to its inputs before it fails.
        self._inputs, self._kwargs = trees.map_tensors(torch.clone, arguments)
        self._tried_shapes.add(self._shapes)
        try:
            super().__call__()
        except RuntimeError as error:
            self._layout_error = one_line(error)[:120]
            if self.reload_module:
                self._function = self._module = self.reload_module()
            runtime.set_layout(self._module, torch.contiguous_format)
        self.bind(*arguments)
        if self._layout_error:
            super().__call__()

    def note(self) -> str | Note | None:
        if not self._layout_error:
            return super().note()
        fallback = "It runs channels first, since the model fails on channels last"
        return Note.join([Note(f"{fallback} ({self._layout_error}).", redacted=f"{fallback}."), super().note()])


class Eager(InTorch):
    """Runs the user's module unchanged."""

    times_kernels = False
    trains = True
    _channels_last = False

    def recipes(self, settings: Settings) -> list[Recipe]:
        """Try inference mode first. The plain recipe uses `no_grad`, under which `forward` may still take gradients."""
        return [(_INFERENCE_MODE,), PLAIN]

    def at_int8(self) -> Backend:
        return EagerInt8() if type(self) is Eager else self

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        convolves = any(isinstance(layer, runtime.CONVOLUTIONS) for layer in source.module.modules())
        if convolves and self._channels_last:
            return ChannelsLast(source.module, settings)
        return TorchRunnable(source.module, settings, _mode_of(settings))

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), loads_module=True)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        recipe = {"channels_last": self._channels_last, _INFERENCE_MODE: settings.uses(_INFERENCE_MODE)}
        (folder / runtime.RECIPE).write_text(json.dumps(recipe))


class EagerChannelsLast(Eager):
    """Runs the user's module with the weights of its convolutions in the channels-last layout."""

    _channels_last = True


class EagerInt8(torchao.Quantised):
    """Runs a quantised program one operator at a time, with oneDNN's integer kernels."""

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        shutil.copyfile(source, folder / torchao_runtime.PROGRAM)
        torchao.require_integers(torchao_runtime.lowered(folder).code)

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        return TorchRunnable(torchao_runtime.lowered(folder), settings, torch.no_grad)
