"""ONNX Runtime. The artefact is the graph as it came, or with the addition `saved_graph` the optimised one."""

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
    Reproduction,
    Runnable,
    Settings,
    Step,
)
from harness.core.recipes import PLAIN, Recipe, combinations

_PACKAGES = ["onnxruntime", "onnxruntime-gpu"]
_CURAND = "nvidia-curand"  # the CUDA provider links it, and torch does not install it
_ON_TENSOR_CORES = ("tf32", "fp16")  # whose convolutions are channels last; that layout has no kernels for bf16


def _step(event: dict[str, Any], device: str) -> Step:
    on_cpu = event["args"].get("provider") == PROVIDERS["cpu"]
    return Step(event["args"]["op_name"], event["dur"] / 1e3, [event["name"]], fell_back=on_cpu and device != "cpu")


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
        """On a CPU, the arrays that a session takes and gives are its own buffers."""
        given = [*inputs, *state]
        if self._device == "cpu":
            first, *grown = self._session.run(None, {name: given[place] for name, place in self._positions.items()})
            return first, grown
        binding = self._new_binding({})
        for name, place in self._positions.items():
            (binding.bind_cpu_input if place < len(inputs) else binding.bind_ortvalue_input)(name, given[place])
        self._session.run_with_iobinding(binding)
        first, *grown = binding.get_outputs()
        return first.numpy(), grown

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = inputs
        tensors = {input_name(index): tensor for index, tensor in enumerate(inputs)}
        self.bind_buffers({name: _buffer(tensors[name]) for name in self._input_names})

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[Step]]:
        with tempfile.TemporaryDirectory() as folder:
            options = runtime.library().SessionOptions()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            self._open(options, captures=False)  # a graph's replay shows no operators
            self.bind(self._inputs, {})
            for _ in range(calls):
                self()
            events = json.loads(Path(self._session.end_profiling()).read_bytes())
        found: list[list[Step]] = [[]]
        for event in events:
            if event["name"] == "model_run":
                found.append([])
            elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
                found[-1].append(_step(event, self._device))
        return found[:-1]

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
    from onnxscript import ir

    model = ir.load(file)
    graph, wanted = model.graph, {*renamed.values(), *output_names}
    ours = [(value, renamed[str(value.name)]) for value in graph.inputs if value.name in renamed]
    for place, value in enumerate(graph.outputs):
        if value.producer() is None or value in graph.outputs[:place]:  # one value cannot have two names
            graph.append(copy := ir.node("Identity", [value]))
            graph.outputs[place], copy.outputs[0].type = copy.outputs[0], value.type
    made = (value for node in ir.traversal.RecursiveGraphIterator(graph) for value in node.outputs)
    for value in [*made, *graph.initializers.values()]:
        if value.name in wanted:
            value.name = f"{value.name}:inner"
    for value, name in (*ours, *zip(graph.outputs, output_names, strict=True)):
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
        """A release may be built for another CUDA than torch is, so its extras bring the libraries that it links."""
        return ["onnxruntime-gpu[cuda,cudnn]" if device == "cuda" else "onnxruntime"]

    def unavailable(self, device: str) -> str | None:
        if lacking := needs.gpu(device):
            return lacking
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
            return "--precision sets that"
        if option.startswith((*CONFIG_ENTRIES, FOR_CUDA)):
            return None
        known = {cuda_graphs.OPTION: bool, fusion.OPTION: bool} | SWITCHES
        found = needs.option(option, value, known)
        return found if option in known else f"{found}, {', '.join(f'{one}*' for one in CONFIG_ENTRIES)} and cuda.*"

    def recipes(self, settings: Settings) -> list[Recipe]:
        """On a GPU the optimised graph holds its placement, and is not meant to be loaded again."""
        if settings.device == "cpu":
            return combinations([fusion.OPTION, SAVED_GRAPH] if fusion.suits(settings) else [SAVED_GRAPH])
        graphs = [cuda_graphs.OPTION] if cuda_graphs.suit(settings) else []
        return combinations([*graphs, CHANNELS_LAST] if settings.precision in _ON_TENSOR_CORES else graphs)

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        building.build(source, settings, folder)

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(folder, settings)

    def deployment(self, device: str) -> Deployment:
        substitutes = {"onnxruntime-gpu": "onnxruntime"} if device == "cpu" else {}  # a twentieth of the size
        packages = [*_PACKAGES, _CURAND] if device == "cuda" else _PACKAGES
        return Deployment(runtime=Path(runtime.__file__), packages=packages, substitutes=substitutes)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Put the model's names into the ONNX file, which people open with their own code."""
        file = folder / "artefact" / runtime.read_setup(folder / "artefact").file
        _rename(file, {input_name(index): name for index, name in enumerate(inputs)}, outputs)

    def reproduction(self, device: str) -> Reproduction:
        return Reproduction(
            template=Path(__file__).with_name("reproduction.py.jinja"),
            files={"backend.py": Path(runtime.__file__)},
            packages=_PACKAGES,
        )


class Unoptimised(OnnxRuntime):
    """The baseline for an ONNX file."""

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return None if precision == "fp32" else "Without its optimisations it is only a baseline, in fp32."

    def refuses(self, option: str, value: Any) -> str | None:
        return "it takes no options"

    def recipes(self, settings: Settings) -> list[Recipe]:
        return [PLAIN]

    def note(self, device: str) -> str | None:
        return "This is ONNX Runtime with its graph optimisations off."

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        building.copy_model(source, folder)
        building.write_setup(building.setup_for(source.name, settings, optimise=False), folder)
