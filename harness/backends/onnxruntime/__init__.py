"""The ONNX Runtime backends.

The artefact is a copy of the exported graph, or the optimised graph if the recipe has the addition `saved_graph`.
"""

import json
import tempfile
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.backends import cuda_graphs, needs
from harness.backends.export.graph import input_name, position_of
from harness.backends.onnxruntime import building, fusion, runtime
from harness.backends.onnxruntime.building import CHANNELS_LAST, CONFIG_ENTRIES, FOR_CUDA, SAVED_GRAPH, SWITCHES
from harness.backends.onnxruntime.runtime import PROVIDERS, Buffer
from harness.core.backend import (
    Backend,
    Chained,
    Deployment,
    OnGpu,
    Profiled,
    ProfileStep,
    Reproduction,
    Runnable,
    Settings,
)
from harness.core.recipes import PLAIN, Recipe, combinations

_PACKAGES = ["onnxruntime", "onnxruntime-gpu"]
_CURAND = "nvidia-curand"  # a library that the CUDA provider links, and that torch does not install
# The precisions whose convolutions run channels last on tensor cores. ONNX Runtime has no bf16 kernels for that layout.
_ON_TENSOR_CORES = ("tf32", "fp16")


def _step(event: dict[str, Any], device: str) -> ProfileStep:
    on_cpu = event["args"].get("provider") == PROVIDERS["cpu"]
    return ProfileStep(
        event["args"]["op_name"], event["dur"] / 1e3, [event["name"]], fell_back=on_cpu and device != "cpu"
    )


def _buffer(tensor: torch.Tensor) -> Buffer:
    return Buffer(tensor.data_ptr(), torch.empty(0, dtype=tensor.dtype).numpy().dtype, tuple(tensor.shape))


class _Runnable(runtime.Session, Runnable, Chained, Profiled, OnGpu):
    def __init__(self, folder: Path, settings: Settings) -> None:
        self._settings = settings
        self._stream = torch.cuda.Stream() if settings.device == "cuda" else None
        handle = None if self._stream is None else self._stream.cuda_stream
        super().__init__(folder, runtime.read_setup(folder), settings.device, settings.threads, handle)
        self._positions = {name: position_of(name) for name in self._input_names if settings.chained}

    def advance(self, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
        """Pass the state on without a copy: as NumPy arrays on a CPU, and as values that stay in memory on a GPU."""
        arguments = [*inputs, *state]
        if self._device == "cpu":
            feed = {name: arguments[position] for name, position in self._positions.items()}
            first, *new_state = self._session.run(None, feed)
            return first, new_state
        binding = self._new_binding({})
        for name, position in self._positions.items():
            bind_input = binding.bind_cpu_input if position < len(inputs) else binding.bind_ortvalue_input
            bind_input(name, arguments[position])
        self._session.run_with_iobinding(binding)
        first, *new_state = binding.get_outputs()
        return first.numpy(), new_state

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = inputs
        tensors = {input_name(index): tensor for index, tensor in enumerate(inputs)}
        self.bind_buffers({name: _buffer(tensors[name]) for name in self._input_names})

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[ProfileStep]]:
        with tempfile.TemporaryDirectory() as folder:
            options = runtime.library().SessionOptions()
            options.enable_profiling = True
            options.profile_file_prefix = f"{folder}/profile"
            self._open(options, captures=False)  # The replay of a CUDA graph would show no operators.
            self.bind(self._inputs, {})
            for _ in range(calls):
                self()
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
        steps_by_call: list[list[ProfileStep]] = [[]]
        for event in events:
            if event["name"] == "model_run":
                steps_by_call.append([])
            elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                steps_by_call[-1].append(_step(event, self._device))
        return steps_by_call[:-1]

    def stream(self) -> torch.cuda.Stream | None:
        return self._stream

    def _provider_has(self, option: str) -> bool:
        return bool(self._session.get_provider_options()[self._session.get_providers()[0]].get(option) == "1")

    def replays_graph(self) -> bool:
        return self._provider_has("enable_cuda_graph")

    def note(self) -> str | None:
        return " ".join(self._setup.notes) or None

    def effective(self) -> Mapping[str, Any]:
        provider = self._session.get_providers()[0]
        tf32 = self._provider_has("use_tf32") and self._settings.precision not in building.HALF
        return {
            "device": next((device for device, name in PROVIDERS.items() if name == provider), provider),
            "threads": self._session.get_session_options().intra_op_num_threads,
            "precision": self._settings.effective_precision(tf32),
        }


def _rename(file: Path, renamed: dict[str, str], output_names: Sequence[str]) -> None:
    """Rename the inputs and outputs of an ONNX file in place. `renamed` maps each input's name to its new name.

    An inner value that already has one of the new names gets a suffix.
    """
    from onnxscript import ir

    model = ir.load(file)
    graph = model.graph
    new_names = {*renamed.values(), *output_names}
    named_inputs = [(value, renamed[str(value.name)]) for value in graph.inputs if value.name in renamed]
    for position, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:position]:  # A value cannot have two names.
            graph.append(copy := ir.node("Identity", [value]))
            graph.outputs[position], copy.outputs[0].type = copy.outputs[0], value.type
    node_outputs = (value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs)
    for value in [*node_outputs, *graph.initializers.values()]:
        if value.name in new_names:
            value.name = f"{value.name}:inner"
    for value, name in (*named_inputs, *zip(graph.outputs, output_names, strict=True)):
        value.name = name
    ir.save(model, file)


class OnnxRuntime(Backend):
    reads = "onnx"
    times_kernels = False
    dynamic_int8 = True
    may_be_slower = (CHANNELS_LAST,)

    def version(self) -> str:
        return str(runtime.library().__version__)

    def packages(self, device: str) -> list[str]:
        """For a GPU, include the extras that install CUDA's libraries, since torch may use another CUDA version."""
        return ["onnxruntime-gpu[cuda,cudnn]" if device == "cuda" else "onnxruntime"]

    def unavailable(self, device: str) -> str | None:
        if reason := needs.gpu(device):
            return reason
        if all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
            return (
                "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files; "
                "uninstall both, then install one."
            )
        if PROVIDERS[device] not in runtime.library().get_available_providers():
            return "This ONNX Runtime has no CUDA provider; uninstall onnxruntime, then install onnxruntime-gpu."
        return None

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        supported = ("fp32", "int8") if device == "cpu" else ("fp32", "tf32", "fp16", "bf16")
        return needs.precision(device, precision, supported)

    def refuses(self, option: str, value: Any) -> str | None:
        if option == f"{FOR_CUDA}use_tf32":
            return "use --precision instead"
        if option.startswith((*CONFIG_ENTRIES, FOR_CUDA)):
            return None
        option_types = {cuda_graphs.OPTION: bool, fusion.OPTION: bool} | SWITCHES
        refusal = needs.option(option, value, option_types)
        patterns = ", ".join(f"{prefix}*" for prefix in CONFIG_ENTRIES)
        return refusal if option in option_types else f"{refusal}, {patterns} and cuda.*"

    def recipes(self, settings: Settings) -> list[Recipe]:
        """Return the recipes for the device.

        Only a CPU gets `saved_graph`. A graph that was optimised for a GPU records where each node runs, and is not
        meant to be loaded again.
        """
        if settings.device == "cpu":
            return combinations([fusion.OPTION, SAVED_GRAPH] if fusion.suits(settings) else [SAVED_GRAPH])
        graphs = [cuda_graphs.OPTION] if cuda_graphs.suit(settings) else []
        return combinations([*graphs, CHANNELS_LAST] if settings.precision in _ON_TENSOR_CORES else graphs)

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        building.build(source, settings, folder)

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(folder, settings)

    def deployment(self, device: str) -> Deployment:
        # A folder for a CPU requires the CPU package, which is a twentieth of the size of the GPU package.
        substitutes = {"onnxruntime-gpu": "onnxruntime"} if device == "cpu" else {}
        packages = [*_PACKAGES, _CURAND] if device == "cuda" else _PACKAGES
        return Deployment(runtime=Path(runtime.__file__), packages=packages, substitutes=substitutes)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Give the ONNX file the model's own input and output names, for users who open it with their own code."""
        file = folder / "artefact" / runtime.read_setup(folder / "artefact").file
        _rename(file, {input_name(index): name for index, name in enumerate(inputs)}, outputs)

    def reproduction(self, device: str) -> Reproduction:
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            files={"backend.py": Path(runtime.__file__)},
            packages=_PACKAGES,
        )


class Unoptimised(OnnxRuntime):
    """ONNX Runtime without graph optimisations, which is the baseline when the model is an ONNX file."""

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return None if precision == "fp32" else "Unoptimised ONNX Runtime is a baseline, and runs only in fp32."

    def refuses(self, option: str, value: Any) -> str | None:
        return "it takes no options"

    def recipes(self, settings: Settings) -> list[Recipe]:
        return [PLAIN]

    def note(self, device: str) -> str | None:
        return "This is ONNX Runtime with its graph optimisations off."

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        building.copy_model(source, folder)
        building.write_setup(building.setup_for(source.name, settings, optimise=False), folder)
