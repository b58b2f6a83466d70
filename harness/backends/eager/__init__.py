"""PyTorch without a compiler: the baseline."""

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
from harness.core.recipes import PLAIN, Recipe
from harness.core.tensors import trees
from harness.core.workload import Workload

_INFERENCE_MODE = "inference_mode"


def _mode_of(settings: Settings) -> Callable[[], AbstractContextManager[Any]]:
    return torch.inference_mode if settings.uses(_INFERENCE_MODE) else torch.no_grad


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


class Eager(InTorch):
    """The user's module, untouched."""

    times_kernels = False
    _channels_last = False

    def recipes(self, settings: Settings) -> list[Recipe]:
        """A model that takes gradients inside `forward` cannot run in inference mode."""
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
    _channels_last = True


class EagerInt8(torchao.Quantised):
    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        shutil.copyfile(source, folder / torchao_runtime.PROGRAM)
        torchao.require_integers(torchao_runtime.lowered(folder).code)

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        return TorchRunnable(torchao_runtime.lowered(folder), settings, torch.no_grad)
