"""Run a model in ONNX Runtime. An optimised graph may hold layouts for the kind of CPU that it was built on."""

import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

RECIPE = "recipe.json"
PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


@dataclass(frozen=True)
class SessionSetup:
    """How to make a session for `file`."""

    file: str
    optimise: bool = True
    switches: dict[str, bool] = field(default_factory=dict)  # attributes of SessionOptions
    entries: dict[str, str] = field(default_factory=dict)  # its config entries
    provider: dict[str, str] = field(default_factory=dict)  # the execution provider's options
    cuda_graph: bool = False
    # The places of constant outputs. They lie in host memory, and copying them to the GPU would stop a graph's capture.
    host_outputs: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Buffer(NamedTuple):
    """An input in the device's memory. `dtype` is NumPy's."""

    address: int
    dtype: Any
    shape: tuple[int, ...]


def library() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # on by default, and read at import
    import onnxruntime

    return onnxruntime


def read_setup(folder: Path) -> SessionSetup:
    return SessionSetup(**json.loads((folder / RECIPE).read_bytes()))


def create_session(folder: Path, setup: SessionSetup, device: str, threads: int, options: Any) -> Any:
    """An `InferenceSession`. `options` is a `SessionOptions`, to which the setup's are added."""
    provider, levels = PROVIDERS[device], library().GraphOptimizationLevel
    if device == "cuda":
        library().preload_dlls()  # the provider finds CUDA's libraries in pip's packages only if they are loaded
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if setup.optimise else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    for name, value in setup.switches.items():
        setattr(options, name, value)
    for name, entry in setup.entries.items():
        options.add_session_config_entry(name, entry)
    providers = [(provider, setup.provider)]
    session = library().InferenceSession(str(folder / setup.file), options, providers=providers, enable_fallback=False)
    # A provider that cannot load is replaced by the CPU's, whatever `enable_fallback` says.
    if (actual := session.get_providers()[0]) != provider:
        raise RuntimeError(f"ONNX Runtime could not load {provider}, and fell back to {actual}")
    return session


def _varying_outputs(session: Any) -> list[str]:
    """Those whose shape may depend on the data, so that one call's buffer need not fit the next."""
    known = {side for argument in session.get_inputs() for side in argument.shape if side is not None}
    results = session.get_outputs()
    return [one.name for one in results if not all(isinstance(side, int) or side in known for side in one.shape)]


class Session:
    """Either `run` it, or `bind_buffers` once and then call it and read its `outputs`.

    `stream` is the handle of a CUDA stream for its kernels.
    """

    def __init__(self, folder: Path, setup: SessionSetup, device: str, threads: int, stream: int | None = None) -> None:
        self._folder, self._setup, self._device, self._threads = folder, setup, device, threads
        self._stream_handle = stream
        self._open(library().SessionOptions(), setup.cuda_graph)

    def _open(self, options: Any, captures: bool) -> None:
        provider = dict(self._setup.provider)
        if self._device == "cuda":
            provider["enable_cuda_graph"] = str(int(captures))
        if self._stream_handle is not None:
            provider["user_compute_stream"] = str(self._stream_handle)
        setup = replace(self._setup, provider=provider)
        self._session = create_session(self._folder, setup, self._device, self._threads, options)
        self._input_names = [argument.name for argument in self._session.get_inputs()]  # it drops unused ones
        self._captures = captures
        self._varying = [] if captures else _varying_outputs(self._session)
        self._run_options: Any = None
        self._graphs: dict[tuple[Buffer, ...], tuple[Any, Any]] = {}  # each one's binding and run options
        self._device_inputs: dict[tuple[Any, ...], dict[str, Any]] = {}  # those of `run`, by their shapes and types

    def _new_binding(self, buffers: Mapping[str, Buffer]) -> Any:
        binding = self._session.io_binding()
        for name, buffer in buffers.items():
            binding.bind_input(name, self._device, 0, buffer.dtype, buffer.shape, buffer.address)
        # The first call allocates these on the device, and later ones write into the same buffers.
        for place, result in enumerate(self._session.get_outputs()):
            binding.bind_output(result.name, "cpu" if place in self._setup.host_outputs else self._device)
        return binding

    def bind_buffers(self, buffers: Mapping[str, Buffer]) -> None:
        """A CUDA graph holds the addresses of its inputs and outputs, so each set of buffers has a graph of its own."""
        if not self._captures:
            self._binding = self._new_binding(buffers)
            return
        key = tuple(buffers.values())
        if key not in self._graphs:
            run_options = library().RunOptions()
            run_options.add_run_config_entry("gpu_graph_id", str(len(self._graphs) + 1))
            self._graphs[key] = self._new_binding(buffers), run_options
        self._binding, self._run_options = self._graphs[key]

    def __call__(self) -> None:
        for name in self._varying:
            self._binding.bind_output(name, self._device)
        self._session.run_with_iobinding(self._binding, self._run_options)  # waits for the device

    def outputs(self) -> Any:
        return self._binding.copy_outputs_to_cpu()

    def run(self, arrays: Mapping[str, Any]) -> list[Any]:
        feed = {name: arrays[name] for name in self._input_names}
        if not self._captures:
            return list(self._session.run(None, feed))
        key = tuple((array.shape, array.dtype) for array in feed.values())
        if key not in self._device_inputs:
            to_device = library().OrtValue.ortvalue_from_numpy
            self._device_inputs[key] = {name: to_device(array, self._device, 0) for name, array in feed.items()}
        buffers = {}
        for name, value in self._device_inputs[key].items():
            value.update_inplace(feed[name])
            buffers[name] = Buffer(value.data_ptr(), feed[name].dtype, feed[name].shape)
        self.bind_buffers(buffers)
        self._binding.synchronize_inputs()
        self()
        return list(self.outputs())


def load(folder: Path, device: str, threads: int) -> Callable[[list[Any]], list[Any]]:
    session = Session(folder / "artefact", read_setup(folder / "artefact"), device, threads)
    listed = json.loads((folder / "interface.json").read_bytes())["inputs"]
    return lambda inputs: session.run({one["name"]: inputs[one["position"]] for one in listed})
