"""The TensorRT backends, which use NVIDIA's own Python bindings. The artefact is a serialised engine."""

import json
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from packaging.version import Version

from harness.backends import cuda_graphs, needs
from harness.backends.tensorrt import building, network, runtime
from harness.core.backend import (
    Backend,
    Deployment,
    OnGpu,
    Profiled,
    ProfileStep,
    Reproduction,
    Runnable,
    Settings,
)
from harness.core.recipes import Recipe, combinations

_PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8")
_BUILD_OPTIONS = {
    "workspace_mb": int,
    "optimization_level": int,
    "max_aux_streams": int,
    "plugin_library": str,
    "timing_cache": str,
}
_DISTRIBUTIONS = ["tensorrt", "tensorrt-cu12", "tensorrt-cu13"]  # the names that TensorRT may be installed under
_OLDEST = "10.3"
_RTX = "tensorrt_rtx_bindings"


def _tensorrt() -> Any:
    import tensorrt

    return tensorrt


def _reproduction(library: str, packages: list[str]) -> Reproduction:
    return Reproduction(
        template=Path(__file__).with_name("reproduction.py.jinja"),
        variables={"library": library},
        files={"backend.py": Path(runtime.__file__), "network.py": Path(network.__file__)},
        option_files={"plugin_library": runtime.PLUGINS},
        packages=packages,
    )


class _Runnable(runtime.Engine, Runnable, Profiled, OnGpu):
    def __init__(self, trt: Any, folder: Path, settings: Settings) -> None:
        recipe = json.loads((folder / runtime.RECIPE).read_bytes())
        logger = runtime.create_logger(trt)
        runtime.register_plugins(trt, logger, folder)
        plan = (folder / runtime.ENGINE).read_bytes()
        super().__init__(trt, logger, plan, recipe["outputs"], settings.device, recipe["cuda_graph"])
        self._notes = recipe["notes"]

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self.bind_tensors(inputs)

    def stream(self) -> torch.cuda.Stream:
        return self._stream

    def replays_graph(self) -> bool:
        return self._graph is not None

    def note(self) -> str | None:
        return " ".join(self._notes) or None

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[ProfileStep]]:
        steps_by_call: list[list[ProfileStep]] = []

        class Profiler(self._trt.IProfiler):  # type: ignore[name-defined,misc]
            def report_layer_time(self, name: str, ms: float) -> None:
                steps_by_call[-1].append(ProfileStep(name, ms, name.split(" + ")))

        self._context.profiler = self._profiler = Profiler()
        self._graph = None
        for _ in range(calls):
            steps_by_call.append([])
            self()
        return steps_by_call

    def effective(self) -> Mapping[str, Any]:
        return {"device": self._device}


class TensorRT(Backend):
    reads = "onnx"

    def version(self) -> str:
        return str(_tensorrt().__version__)

    def packages(self, device: str) -> list[str]:
        return ["tensorrt<12"]

    def unavailable(self, device: str) -> str | None:
        # Without a driver, TensorRT's objects segfault when they are freed, so ask torch first.
        if reason := needs.gpu("cuda"):
            return f"TensorRT runs only on a GPU. {reason}"
        if device != "cuda":
            return "TensorRT runs only on a GPU; pass --device cuda."
        if reason := needs.module("tensorrt", self.packages(device)):
            return reason
        if Version(self.version()) < Version(_OLDEST):
            return f"TensorRT {self.version()} is installed, and torchderby needs {_OLDEST} or later; upgrade it."
        return None

    def recipes(self, settings: Settings) -> list[Recipe]:
        return combinations([cuda_graphs.OPTION] if cuda_graphs.suit(settings) else [])

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return needs.precision(device, precision, _PRECISIONS)

    def refuses(self, option: str, value: Any) -> str | None:
        return needs.option(option, value, _BUILD_OPTIONS | {cuda_graphs.OPTION: bool})

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        building.build_engine(_tensorrt(), source, settings, folder, strict=False)
        if settings.precision == "int8":
            building.require_integers(_tensorrt(), folder)

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(_tensorrt(), folder, settings)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=_DISTRIBUTIONS)

    def reproduction(self, device: str) -> Reproduction:
        return _reproduction("tensorrt", _DISTRIBUTIONS)


class BuildOnly(Backend):
    """Builds an engine with TensorRT-RTX, which needs no GPU, and does not run the engine."""

    reads = "onnx"
    runs = False

    def version(self) -> str:
        return f"RTX {import_module(_RTX).__version__}"

    def packages(self, device: str) -> list[str]:
        return ["tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu13-libs"]

    def unavailable(self, device: str) -> str | None:
        return needs.gpu(device) or needs.module(_RTX, self.packages(device))

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        if precision == "int8" and device == "cpu":
            return "The int8 graph for a CPU has unsigned activations, which TensorRT does not read."
        return needs.precision(device, precision, _PRECISIONS)

    def refuses(self, option: str, value: Any) -> str | None:
        return needs.option(option, value, _BUILD_OPTIONS)

    def note(self, device: str) -> str | None:
        return "TensorRT-RTX built the engine, which was not run; full TensorRT supports more, and may differ."

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        building.build_engine(import_module(_RTX), source, settings, folder, strict=True)

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        raise RuntimeError("this backend only builds")

    def reproduction(self, device: str) -> Reproduction:
        return _reproduction(_RTX, ["tensorrt-rtx-cu13-bindings", "tensorrt-rtx-cu13-libs"])
