"""The backend for `--backend FILE.py`, where the user's file defines `compile(module, example_inputs)`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.backends.pytorch import InTorch, TorchRunnable
from harness.core.backend import Reproduction, Runnable, Settings
from harness.core.tensors import trees
from harness.core.user_code import import_file
from harness.core.workload import Workload


class _Callable(TorchRunnable):
    """Runs the function that the user's `compile` returned.

    The function may call any runtime, so its CUDA stream and its use of CUDA graphs are unknown.
    """

    def stream(self) -> None:
        return None

    def replays_graph(self) -> None:
        return None

    def effective(self) -> Mapping[str, Any]:
        """Also report the device of the outputs, which is the only evidence of where the function ran."""
        devices = {tensor.device.type for tensor in trees.tensors(self.outputs())}
        return {**super().effective(), **({"device": devices.pop()} if len(devices) == 1 else {})}


class Script(InTorch):
    """Calls the user's `compile` in each worker, because the function that it returns cannot be saved."""

    trains = True

    def __init__(self, path: Path) -> None:
        self._path = path

    def version(self) -> str:
        return self._path.name

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        if source.inputs and source.kwargs:
            raise TypeError(
                "compile(module, example_inputs) takes positional or keyword inputs, and this model has both"
            )
        example = trees.map_tensors(torch.clone, source.inputs or source.kwargs or ())
        with torch.set_grad_enabled(settings.training):
            function = import_file(self._path, "backend").compile(source.module, example)
        if not callable(function):
            raise TypeError(f"compile() returned {type(function).__name__}, which cannot be called")
        return _Callable(function, settings, torch.no_grad)

    def reproduction(self, device: str) -> Reproduction:
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"), files={"backend.py": self._path}
        )
