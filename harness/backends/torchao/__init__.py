"""Eager and Inductor at int8. Both read a program that torchao has quantised, and keep it in their artefact."""

import platform
import re
import shutil
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.backends.eager import InTorch, TorchRunnable
from harness.backends.inductor import Inductor
from harness.backends.inductor.configuration import CPP_WRAPPER, FREEZING
from harness.backends.torchao import runtime
from harness.core.backend import Deployment, Form, Reproduction, Runnable, Settings
from harness.core.recipes import PLAIN, Recipe
from harness.core.workload import Workload

_IN_INTEGERS = re.compile(r"qconv|qlinear")  # oneDNN's operators


def _require_integers(code: str) -> None:
    if not _IN_INTEGERS.search(code):
        raise RuntimeError("PyTorch has no integer kernel for any layer of this graph, so it would run in fp32")


class _Quantised(InTorch):
    reads: Form = "exported"
    times_kernels = False

    def unavailable(self, device: str) -> str | None:
        if device != "cpu" or platform.machine() not in ("x86_64", "AMD64"):
            return "PyTorch's int8 is set up here only for x86 CPUs."
        return needs.module("torchao", ["torchao"]) or super().unavailable(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return "PyTorch's int8 is built for one shape, so it cannot serve several, or generate." if dynamic else None

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=["torch", "torchao"])

    def reproduction(self, device: str) -> Reproduction | None:
        return None


class EagerInt8(_Quantised):
    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        shutil.copyfile(source, folder / runtime.PROGRAM)
        _require_integers(runtime.lowered(folder).code)

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        return TorchRunnable(runtime.lowered(folder), settings, torch.no_grad)


class InductorInt8(_Quantised, Inductor):
    """Inductor finds its integer kernels only in a frozen graph, so even the plain recipe freezes."""

    def _options(self, settings: Settings) -> dict[str, Any]:
        return {FREEZING: True} | super()._options(settings)

    def recipes(self, settings: Settings) -> list[Recipe]:
        return [(CPP_WRAPPER,), PLAIN]

    def _workload(self, folder: Path) -> Workload:
        module, example = runtime.quantised(folder)
        return Workload(module=module, inputs=example)

    def build(self, source: Any, settings: Settings, folder: Path) -> None:
        shutil.copyfile(source, folder / runtime.PROGRAM)
        super().build(self._workload(folder), settings, folder)
        _require_integers("".join(file.read_text(encoding="utf-8") for file in folder.rglob("*.py")))

    def load(self, source: Any, settings: Settings, folder: Path) -> Runnable:
        return super().load(self._workload(folder), settings, folder)
