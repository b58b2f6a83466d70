"""Intel's OpenVINO on the CPU, from ONNX. The artefact is its IR, which is compiled for the CPU at load."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from harness.backends import needs
from harness.backends.export.graph import input_name, position_of
from harness.backends.openvino import runtime
from harness.core.backend import Backend, Chained, Deployment, Profiled, Reproduction, Runnable, Settings, Step

_SET_BY_FLAGS = {"INFERENCE_NUM_THREADS": "--threads", "INFERENCE_PRECISION_HINT": "--precision"}


def _properties(settings: Settings) -> dict[str, Any]:
    return {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": settings.threads,
        "INFERENCE_PRECISION_HINT": "f32",  # it picks bf16 by itself on CPUs that have it
        "ENABLE_HYPER_THREADING": True,  # or it takes fewer threads than the others get
        "ENABLE_CPU_PINNING": False,
        **settings.options,
    }


class _Runnable(runtime.InferRequest, Runnable, Chained, Profiled):
    def __init__(self, settings: Settings, folder: Path) -> None:
        super().__init__(folder / runtime.MODEL, _properties(settings))
        self._precision = settings.precision
        if settings.chained:
            self._spare = self._model.create_infer_request()
            ours = (min(name for name in port.get_names() if name.startswith("input_")) for port in self._model.inputs)
            self._positions = list(map(position_of, ours))

    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Two requests take turns, so that one reads the buffers that the other wrote."""
        self._request, self._spare = self._spare, self._request
        given = [*(runtime.library().Tensor(array, shared_memory=True) for array in inputs), *state]
        self._request.set_input_tensors({port: given[place] for port, place in enumerate(self._positions)})
        self._request.start_async()  # `infer` would wrap every output
        self._request.wait()
        first, *grown = self._request.output_tensors
        return first.data, grown

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = inputs
        self.bind_arrays({input_name(index): tensor.numpy() for index, tensor in enumerate(inputs)})

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[Step]]:
        self._compile(PERF_COUNT=True)
        self.bind(self._inputs, {})
        for _ in range(calls):
            self()
        ran = (one for one in self._request.profiling_info if one.status.name == "EXECUTED")  # means over the calls
        return [[Step(one.node_type, one.real_time.total_seconds() * 1e3, [one.node_name]) for one in ran]]

    def effective(self) -> Mapping[str, Any]:
        floats = self._model.get_property("INFERENCE_PRECISION_HINT").get_type_name()
        return {
            "threads": self._model.get_property("INFERENCE_NUM_THREADS"),
            "precision": self._precision if floats == "f32" else floats,
        }


def _require_integers(compiled: Any) -> None:
    """A quantised pattern that it has no kernel for is computed in floats, with no warning."""
    layers = (operator.get_rt_info() for operator in compiled.get_runtime_model().get_ops())
    kinds = {one["layerType"].astype(str) for one in layers if one["runtimePrecision"].astype(str) in ("i8", "u8")}
    if not kinds & {"Convolution", "Deconvolution", "FullyConnected", "MatMul"}:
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
            return f"It would run {precision} in fp32, or on a CPU that has it, decode boxes in that precision too."
        return needs.precision(device, precision, ("fp32", "int8"))

    def refuses(self, option: str, value: Any) -> str | None:
        if option in _SET_BY_FLAGS:
            return f"{_SET_BY_FLAGS[option]} sets that"
        if self.unavailable("cpu"):
            return None
        core = runtime.library().Core()
        known = [name for name, access in core.get_property("CPU", "SUPPORTED_PROPERTIES").items() if access == "RW"]
        if option not in known:
            return f"its options are {', '.join(name for name in known if name not in _SET_BY_FLAGS)}"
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
        compiled = core.compile_model(model, "CPU", _properties(settings))  # so that its cost is the build's
        if settings.precision == "int8":
            _require_integers(compiled)
        (folder / runtime.PROPERTIES).write_text(json.dumps(_properties(settings)))  # for a saved folder's runtime

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(settings, folder)

    def deployment(self, device: str) -> Deployment:
        return Deployment(runtime=Path(runtime.__file__), packages=["openvino"])

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Put the model's names into the IR, which people open with their own code."""
        openvino, file = runtime.library(), folder / "artefact" / runtime.MODEL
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
