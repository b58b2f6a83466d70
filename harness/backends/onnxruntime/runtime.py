"""Run a model in ONNX Runtime. An optimised graph may use layouts specific to the type of CPU that built it."""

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
    """The settings of a session for the ONNX file named `file`."""

    file: str
    optimise: bool = True
    switches: dict[str, bool] = field(default_factory=dict)  # attributes of SessionOptions
    entries: dict[str, str] = field(default_factory=dict)  # the session's config entries
    provider: dict[str, str] = field(default_factory=dict)  # the execution provider's options
    cuda_graph: bool = False
    # The positions of constant outputs. They stay in host memory, since a copy to the GPU would prevent graph capture.
    host_outputs: list[int] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


class Buffer(NamedTuple):
    """An input in the device's memory. `dtype` is a NumPy type."""

    address: int
    dtype: Any
    shape: tuple[int, ...]


def library() -> Any:
    """Import and return ONNX Runtime, with its telemetry turned off."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # ONNX Runtime reads this variable when it is imported.
    import onnxruntime

    return onnxruntime


def read_setup(folder: Path) -> SessionSetup:
    return SessionSetup(**json.loads((folder / RECIPE).read_bytes()))


def create_session(folder: Path, setup: SessionSetup, device: str, threads: int, options: Any) -> Any:
    """Return an `InferenceSession`, after adding the settings in `setup` to the `SessionOptions` in `options`."""
    provider = PROVIDERS[device]
    levels = library().GraphOptimizationLevel
    if device == "cuda":
        library().preload_dlls()  # The provider finds CUDA libraries from pip only if they are already loaded.
    options.graph_optimization_level = levels.ORT_ENABLE_ALL if setup.optimise else levels.ORT_DISABLE_ALL
    options.intra_op_num_threads = threads
    for name, value in setup.switches.items():
        setattr(options, name, value)
    for name, entry in setup.entries.items():
        options.add_session_config_entry(name, entry)
    providers = [(provider, setup.provider)]
    session = library().InferenceSession(str(folder / setup.file), options, providers=providers, enable_fallback=False)
    # ONNX Runtime replaces a provider that cannot load with the CPU provider, whatever `enable_fallback` says.
    if (actual := session.get_providers()[0]) != provider:
        raise RuntimeError(f"ONNX Runtime could not load {provider}, and fell back to {actual}")
    return session


def _varying_outputs(session: Any) -> list[str]:
    """Return the names of the outputs whose shape may depend on the data, so that their buffers cannot be reused."""
    input_sides = {side for argument in session.get_inputs() for side in argument.shape if side is not None}
    outputs = session.get_outputs()
    return [
        output.name
        for output in outputs
        if not all(isinstance(side, int) or side in input_sides for side in output.shape)
    ]


class Session:
    """An ONNX Runtime session.

    Use `run` for NumPy arrays. For inputs that are already on the device, call `bind_buffers` once, and then call the
    session and read `outputs` as often as needed. `stream` is the handle of the CUDA stream to run the kernels on.
    """

    def __init__(self, folder: Path, setup: SessionSetup, device: str, threads: int, stream: int | None = None) -> None:
        self._folder = folder
        self._setup = setup
        self._device = device
        self._threads = threads
        self._stream_handle = stream
        self._open(library().SessionOptions(), setup.cuda_graph)

    def _open(self, options: Any, captures: bool) -> None:
        """Create the underlying session. With `captures`, its calls replay CUDA graphs."""
        provider = dict(self._setup.provider)
        if self._device == "cuda":
            provider["enable_cuda_graph"] = str(int(captures))
        if self._stream_handle is not None:
            provider["user_compute_stream"] = str(self._stream_handle)
        setup = replace(self._setup, provider=provider)
        self._session = create_session(self._folder, setup, self._device, self._threads, options)
        self._input_names = [argument.name for argument in self._session.get_inputs()]  # only the inputs in use
        self._captures = captures
        self._varying = [] if captures else _varying_outputs(self._session)
        self._run_options: Any = None
        self._graphs: dict[tuple[Buffer, ...], tuple[Any, Any]] = {}  # each CUDA graph's binding and run options
        self._device_inputs: dict[tuple[Any, ...], dict[str, Any]] = {}  # the buffers of `run`, by shapes and types

    def _new_binding(self, buffers: Mapping[str, Buffer]) -> Any:
        binding = self._session.io_binding()
        for name, buffer in buffers.items():
            binding.bind_input(name, self._device, 0, buffer.dtype, buffer.shape, buffer.address)
        # The first call allocates the outputs on the device, and later calls write into the same buffers.
        for position, output in enumerate(self._session.get_outputs()):
            binding.bind_output(output.name, "cpu" if position in self._setup.host_outputs else self._device)
        return binding

    def bind_buffers(self, buffers: Mapping[str, Buffer]) -> None:
        """Use these buffers as the inputs of the calls that follow.

        A CUDA graph records the addresses of its inputs and outputs, so each set of buffers gets its own graph.
        """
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
        self._session.run_with_iobinding(self._binding, self._run_options)  # This waits for the device.

    def outputs(self) -> Any:
        return self._binding.copy_outputs_to_cpu()

    def run(self, arrays: Mapping[str, Any]) -> list[Any]:
        """Run the model once on NumPy arrays, which are given by input name, and return the outputs as NumPy arrays."""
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
    """Load a saved folder, and return a function from a list of input arrays to the outputs."""
    session = Session(folder / "artefact", read_setup(folder / "artefact"), device, threads)
    entries = json.loads((folder / "interface.json").read_bytes())["inputs"]
    return lambda inputs: session.run({entry["name"]: inputs[entry["position"]] for entry in entries})
