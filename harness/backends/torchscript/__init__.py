"""The TorchScript backend. It traces the module, freezes it and optimises it. The plain recipe only traces."""

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.export.files import Flat
from harness.backends.pytorch import InTorch, TorchRunnable
from harness.backends.torchscript import runtime
from harness.core.backend import Deployment, Reproduction, Runnable, Settings
from harness.core.recipes import PLAIN, Recipe
from harness.core.tensors import trees
from harness.core.workload import Workload

_FREEZING = "freezing"


class _Scripted(TorchRunnable):
    """Runs a traced module, which takes the model's tensors as flat positional arguments."""

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        super().bind(tuple(trees.tensors((inputs, kwargs))), {})


class TorchScript(InTorch):
    times_kernels = False
    traces = True

    def unavailable(self, device: str) -> str | None:
        return needs.torchscript() or super().unavailable(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return needs.precision(device, precision, ("fp32", "tf32", "fp16", "bf16"))

    def note(self, device: str) -> str | None:
        return "PyTorch has deprecated TorchScript."

    def recipes(self, settings: Settings) -> list[Recipe]:
        return [(_FREEZING,), PLAIN]

    @torch.no_grad()
    def build(self, source: Workload, settings: Settings, folder: Path) -> None:
        example = tuple(tensor.clone() for tensor in trees.tensors((source.inputs, source.kwargs)))
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            traced = torch.jit.trace(Flat(source).eval(), example, check_trace=False)
            if settings.uses(_FREEZING):
                torch.jit.save(torch.jit.freeze(traced), folder / runtime.FROZEN)
            else:
                torch.jit.save(traced, folder / runtime.TRACED)

    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            module = runtime.load_module(folder)
        return _Scripted(module, settings, torch.no_grad)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__))

    def reproduction(self, device: str) -> Reproduction:
        return Reproduction(template=Path(__file__).with_name("reproduction.py.jinja"))
