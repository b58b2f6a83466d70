"""Run a model in OpenVINO, on the CPU."""

import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

MODEL = "model.xml"
PROPERTIES = "properties.json"


def library() -> Any:
    """Import and return OpenVINO. It sends telemetry if it can import its telemetry module, so block that import."""
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    return openvino


class InferRequest:
    """A compiled model with an inference request.

    Use `run` for a single call. To reuse the input arrays, call `bind_arrays` once, and then call this object and read
    `outputs` as often as needed.
    """

    def __init__(self, file: Path, properties: Mapping[str, Any]) -> None:
        self._file = file
        self._properties = dict(properties)
        self._compile()

    def _compile(self, **more_properties: Any) -> None:
        core = library().Core()
        self._model = core.compile_model(core.read_model(self._file), "CPU", self._properties | more_properties)
        self._request = self._model.create_infer_request()

    def _by_port(self, arrays: Mapping[str, Any]) -> dict[Any, Any]:
        """Return the arrays by input port instead of by name. An input that the model does not use has no port."""
        by_port = {}
        for port in self._model.inputs:
            (name,) = port.get_names() & arrays.keys()
            by_port[port] = arrays[name]
        return by_port

    def bind_arrays(self, arrays: Mapping[str, Any]) -> None:
        for port, array in self._by_port(arrays).items():
            self._request.set_tensor(port, library().Tensor(array, shared_memory=bool(array.ndim)))

    def __call__(self) -> None:
        self._request.infer(share_outputs=True)

    def outputs(self) -> Any:
        """Return the outputs as views of the request's buffers, which the next call overwrites."""
        return [tensor.data for tensor in self._request.output_tensors]

    def run(self, arrays: Mapping[str, Any]) -> list[Any]:
        return list(self._request.infer(self._by_port(arrays), share_inputs=True).to_tuple())


def load(folder: Path, device: str, threads: int) -> Callable[[list[Any]], list[Any]]:
    """Load a saved folder, and return a function from a list of input arrays to the outputs."""
    properties = json.loads((folder / "artefact" / PROPERTIES).read_bytes()) | {"INFERENCE_NUM_THREADS": threads}
    request = InferRequest(folder / "artefact" / MODEL, properties)
    entries = json.loads((folder / "interface.json").read_bytes())["inputs"]
    return lambda inputs: request.run({entry["name"]: inputs[entry["position"]] for entry in entries})
