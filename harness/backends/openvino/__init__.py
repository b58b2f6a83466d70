"""The OpenVINO backend, which reads ONNX. The artefact is OpenVINO's IR, which each load compiles for the CPU."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.backends import needs
from harness.backends.export.graph import input_name, position_of
from harness.backends.openvino import runtime
from harness.core.backend import Backend, Chained, Deployment, Profiled, ProfileStep, Reproduction, Runnable, Settings

_SET_BY_FLAGS = {"INFERENCE_NUM_THREADS": "--threads", "INFERENCE_PRECISION_HINT": "--precision"}


def _properties(settings: Settings) -> dict[str, Any]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
        "INFERENCE_PRECISION_HINT": "f32",  # By default, OpenVINO picks bf16 on a CPU that has it.
        "ENABLE_HYPER_THREADING": True,  # Otherwise OpenVINO uses fewer threads than the other backends.
        "ENABLE_CPU_PINNING": False,
        **settings.options,
    }


class _Runnable(runtime.InferRequest, Runnable, Chained, Profiled):
    def __init__(self, settings: Settings, folder: Path) -> None:
        super().__init__(folder / runtime.MODEL, _properties(settings))
        self._precision = settings.precision
        if settings.chained:
            self._spare_request = self._model.create_infer_request()
            names = (min(name for name in port.get_names() if name.startswith("input_")) for port in self._model.inputs)
            self._positions = list(map(position_of, names))

    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Alternate between two inference requests, so that each reads the state from the other's output buffers."""
        self._request, self._spare_request = self._spare_request, self._request
        arguments = [*(runtime.library().Tensor(array, shared_memory=True) for array in inputs), *state]
        self._request.set_input_tensors({port: arguments[position] for port, position in enumerate(self._positions)})
        self._request.start_async()  # `infer` would spend time wrapping every output for Python.
        self._request.wait()
        first, *new_state = self._request.output_tensors
        return first.data, new_state

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = inputs
        self.bind_arrays({input_name(index): tensor.numpy() for index, tensor in enumerate(inputs)})

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[ProfileStep]]:
        """Return a single list of steps, because OpenVINO reports only each node's mean time over the calls."""
        self._compile(PERF_COUNT=True)
        self.bind(self._inputs, {})
        for _ in range(calls):
            self()
        executed = (node for node in self._request.profiling_info if node.status.name == "EXECUTED")
        return [
            [ProfileStep(node.node_type, node.real_time.total_seconds() * 1e3, [node.node_name]) for node in executed]
        ]

    def effective(self) -> Mapping[str, Any]:
        float_type = self._model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        return {
            "threads": self._model.get_property("INFERENCE_NUM_THREADS"),
            "precision": self._precision if float_type == "f32" else float_type,
        }


def _require_integers(compiled: Any) -> None:
    """Raise unless the compiled model has a convolution or a matrix product that computes in integers.

    OpenVINO silently computes a quantised layer in floats if it has no integer kernel for the layer.
    """
    layers = (operator.get_rt_info() for operator in compiled.get_runtime_model().get_ops())
    layer_types = {
        layer["layerType"].astype(str) for layer in layers if layer["runtimePrecision"].astype(str) in ("i8", "u8")
    }
    if not layer_types & {"Convolution", "Deconvolution", "FullyConnected", "MatMul"}:
        raise RuntimeError("OpenVINO has no integer kernel for any layer of this graph, so it would run in fp32")


class OpenVino(Backend):
    reads = "onnx"
    times_kernels = False

    def version(self) -> str:
        return str(runtime.library().__version__).partition("-")[0]

    def packages(self, device: str) -> list[str]:
        return ["openvino"]

    def unavailable(self, device: str) -> str | None:
        if device != "cpu":
            return "OpenVINO does not run on NVIDIA GPUs; pass --device cpu."
        return needs.module("openvino", self.packages(device))

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        if precision in ("fp16", "bf16"):
            return (
                f"OpenVINO would run the model in fp32 on a CPU without {precision}. On a CPU with {precision}, "
                "it would also lower the precision of the parts that must stay in fp32, such as box decoding."
            )
        return needs.precision(device, precision, ("fp32", "int8"))

    def refuses(self, option: str, value: Any) -> str | None:
        if option in _SET_BY_FLAGS:
            return f"use {_SET_BY_FLAGS[option]} instead"
        if self.unavailable("cpu"):
            return None
        core = runtime.library().Core()
        writable = [name for name, access in core.get_property("CPU", "SUPPORTED_PROPERTIES").items() if access == "RW"]
        if option not in writable:
            return f"its options are {', '.join(name for name in writable if name not in _SET_BY_FLAGS)}"
        try:
            core.set_property("CPU", {option: value})
        except (RuntimeError, TypeError):
            return f"{option} cannot be {value!r}"
        return None

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        openvino = runtime.library()
        core = openvino.Core()
        model = core.read_model(source)
        openvino.save_model(model, folder / runtime.MODEL, compress_to_fp16=False)
        # Compile here as well as in `load`, so that the build's time includes the cost of compiling.
        compiled = core.compile_model(model, "CPU", _properties(settings))
        if settings.computes_in_integers:
            _require_integers(compiled)
        (folder / runtime.PROPERTIES).write_text(json.dumps(_properties(settings)))  # A saved folder reads this file.

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(settings, folder)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=["openvino"])

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Give the IR the model's own input and output names, for users who open it with their own code."""
        openvino = runtime.library()
        file = folder / "artefact" / runtime.MODEL
        model = openvino.Core().read_model(file.read_bytes(), file.with_suffix(".bin").read_bytes())
        renamed = {input_name(index): name for index, name in enumerate(inputs)}
        input_names = [{renamed[name] for name in port.get_names() if name in renamed} for port in model.inputs]
        for node in model.get_ops():
            for port in node.outputs():
                port.get_tensor().set_names(set())
        for port, names in zip(model.inputs, input_names, strict=True):
            port.get_tensor().add_names(names)
        for port, name in zip(model.outputs, outputs, strict=True):
            port.get_tensor().add_names({name})
        openvino.save_model(model, file, compress_to_fp16=False)

    def reproduction(self, device: str) -> Reproduction:
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            files={"backend.py": Path(runtime.__file__)},
            packages=["openvino"],
        )
