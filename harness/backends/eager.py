"""PyTorch as it is: the baseline."""

import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs, precisions
from harness.core.backend import Backend, Runnable, Settings
from harness.core.workload import Workload


class TorchRunnable(Runnable):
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

    def note(self) -> str | None:
        return precisions.emulation(self._settings.device, self._settings.precision)

    def compilations(self) -> int:
        dynamo = sys.modules.get("torch._dynamo.utils")
        return int(dynamo.counters["stats"]["unique_graphs"]) if dynamo else 0

    def graph_breaks(self) -> int | None:
        if not self.compilations():
            return None
        return int(sum(sys.modules["torch._dynamo.utils"].counters["graph_break"].values()))

    def effective(self) -> Mapping[str, Any]:
        shortcuts = torch.get_float32_matmul_precision() != "highest" or (
            self._on_gpu and torch.backends.cudnn.allow_tf32
        )
        return {"threads": torch.get_num_threads(), "precision": precisions.read_back(self._settings, shortcuts)}


class InTorch(Backend):
    """A backend that runs the module's own operators, and so at whatever precision they have."""

    def version(self) -> str:
        return str(torch.__version__)

    def unavailable(self, device: str) -> str | None:
        return needs.gpu(device)

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return precisions.declined(device, precision, ("fp32", "tf32", "fp16", "bf16", "amp"))


class Eager(InTorch):
    def load(self, source: Workload, settings: Settings, folder: Path) -> Runnable:
        return TorchRunnable(source.module, settings, torch.inference_mode)
