"""ONNX Runtime. The artefact is the graph as it came, or with the addition `saved_graph` the optimised one."""

import json
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.backends import cuda_graphs, needs
from harness.backends.export.graph import input_name, position_of
from harness.backends.onnxruntime import fusion, runtime
from harness.backends.onnxruntime.runtime import PROVIDERS, Buffer, SessionSetup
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
from harness.core.errors import CannotRun, one_line
from harness.core.recipes import EXPORT_REPORT, PLAIN, Recipe, combinations

_OPTIMISED = "optimised.onnx"
_PACKAGES = ["onnxruntime", "onnxruntime-gpu"]
_CURAND = "nvidia-curand"  # the CUDA provider links it, and torch does not install it
_SWITCHES = {"enable_cpu_mem_arena": bool, "enable_mem_pattern": bool, "enable_mem_reuse": bool}
_CONFIG_ENTRIES = ("session.", "optimization.", "mlas.")
_FOR_CUDA = "cuda."
_SAVED_GRAPH, _CHANNELS_LAST = "saved_graph", "cuda.prefer_nhwc"  # additions of its recipes
_ON_TENSOR_CORES = ("tf32", "fp16")  # whose convolutions are channels last; that layout has no kernels for bf16
_DATA_DEPENDENT = ("If", "Loop", "Scan", "NonZero", "Compress", "NonMaxSuppression")
_IN_INTEGERS = (
    *("QLinearConv", "QLinearMatMul", "QGemm", "QAttention", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
)


def _recipe(file: str, settings: Settings, optimise: bool) -> SessionSetup:
    """The options, sorted by where ONNX Runtime takes them."""
    if settings.device != "cuda" and any(name.startswith("cuda") and on for name, on in settings.options.items()):
        raise ValueError("its CUDA options would change nothing on a CPU; leave them out, or pass --device cuda")
    texts = {name: str(int(value) if isinstance(value, bool) else value) for name, value in settings.options.items()}
    cuda = {"prefer_nhwc": str(int(settings.uses(_CHANNELS_LAST)))}
    cuda |= {name.removeprefix(_FOR_CUDA): text for name, text in texts.items() if name.startswith(_FOR_CUDA)}
    cuda |= {"use_tf32": str(int(settings.precision == "tf32"))}
    entries = {name: text for name, text in texts.items() if name.startswith(_CONFIG_ENTRIES)}
    if settings.chained and settings.recipe:  # or one session's threads would spin on the cores that the next needs
        entries.setdefault("session.force_spinning_stop", "1")
    return SessionSetup(
        file=file,
        optimise=optimise,
        switches={name: value for name, value in settings.options.items() if name in _SWITCHES},
        entries=entries,
        provider=cuda if settings.device == "cuda" else {},
    )


def _write_recipe(recipe: SessionSetup, folder: Path) -> None:
    (folder / runtime.RECIPE).write_text(json.dumps(asdict(recipe)))


def _optimise(source: Path, settings: Settings, folder: Path) -> Sequence[Any]:
    """Write the optimised graph, and return its nodes."""
    import onnx

    options = runtime.library().SessionOptions()
    options.optimized_model_filepath = str(folder / _OPTIMISED)
    # One ONNX file holds 2 GB at most.
    options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.data")
    recipe = _recipe(source.name, settings, optimise=True)
    runtime.create_session(source.parent, recipe, settings.device, settings.threads, options)
    return list(onnx.load(folder / _OPTIMISED, load_external_data=False).graph.node)


def _require_session(source: Path, settings: Settings) -> None:
    """Open the graph as it came. Many operators have no kernel for bf16, which is a limit and not a failure."""
    recipe = _recipe(source.name, settings, optimise=True)
    try:
        runtime.create_session(
            source.parent, recipe, settings.device, settings.threads, runtime.library().SessionOptions()
        )
    except Exception as error:
        if settings.precision == "bf16" and "NOT_IMPLEMENTED" in str(error):
            raise CannotRun(
                f"ONNX Runtime lacks a bf16 kernel for this model ({one_line(error)}); use fp16."
            ) from error
        raise


def _planned_nodes(source: Path, settings: Settings) -> Sequence[Any] | None:
    """Return the nodes that a session would run, or None if it works but cannot write its optimised graph."""
    try:
        with tempfile.TemporaryDirectory() as scratch:
            return _optimise(source, settings, Path(scratch))
    except Exception:
        _require_session(source, settings)
        return None


def _on_the_cpu(nodes: Sequence[Any]) -> list[str]:
    """The operators for which values are copied to the host or from it, in a graph that was placed on a GPU."""
    copied = {name for node in nodes if node.op_type == "MemcpyToHost" for name in node.output}
    copied |= {name for node in nodes if node.op_type == "MemcpyFromHost" for name in node.input}
    beside = (node.op_type for node in nodes if not copied.isdisjoint([*node.input, *node.output]))
    return sorted({kind for kind in beside if not kind.startswith("Memcpy")})


def _recipe_for_cuda(file: str, nodes: Sequence[Any], settings: Settings) -> SessionSetup:
    on_cpu, captures = _on_the_cpu(nodes), cuda_graphs.wanted(settings)
    notes = [f"ONNX Runtime leaves the GPU for {', '.join(on_cpu)}."] if on_cpu else []
    if captures and (on_cpu or any(node.op_type in _DATA_DEPENDENT for node in nodes)):
        cause = "a part of it runs on the CPU" if on_cpu else "its shapes or its branches depend on the data"
        notes.append(cuda_graphs.give_up(settings, "ONNX Runtime cannot capture a CUDA graph", cause))
        captures = False
    return replace(_recipe(file, settings, optimise=True), cuda_graph=captures, notes=notes)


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
        super().__init__(folder, runtime.read_recipe(folder), settings.device, settings.threads, handle)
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
        return " ".join(self._recipe.notes) or None

    def effective(self) -> Mapping[str, Any]:
        provider, tf32 = self._session.get_providers()[0], self._provider_has("use_tf32")
        return {
            "device": next((device for device, name in PROVIDERS.items() if name == provider), provider),
            "threads": self._session.get_session_options().intra_op_num_threads,
            "precision": self._settings.effective_precision(tf32),
        }


def _copy_model(source: Path, folder: Path) -> None:
    for file in filter(Path.is_file, source.parent.iterdir()):  # with its external weights
        if file.name != EXPORT_REPORT:
            shutil.copyfile(file, folder / file.name)


def _require_integers(nodes: Sequence[Any]) -> None:
    """A QDQ pattern that it has no kernel for is computed in floats, with no warning."""
    if not any(node.op_type.startswith(_IN_INTEGERS) for node in nodes):
        raise RuntimeError("ONNX Runtime has no integer kernel for any layer of this graph, so it would run in fp32")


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
    may_be_slower = (_CHANNELS_LAST,)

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
        if option == f"{_FOR_CUDA}use_tf32":
            return "--precision sets that"
        if option.startswith((*_CONFIG_ENTRIES, _FOR_CUDA)):
            return None
        known = {cuda_graphs.OPTION: bool, fusion.OPTION: bool} | _SWITCHES
        found = needs.option(option, value, known)
        return found if option in known else f"{found}, {', '.join(f'{one}*' for one in _CONFIG_ENTRIES)} and cuda.*"

    def recipes(self, settings: Settings) -> list[Recipe]:
        """On a GPU the optimised graph holds its placement, and is not meant to be loaded again."""
        if settings.device == "cpu":
            return combinations([fusion.OPTION, _SAVED_GRAPH] if fusion.suits(settings) else [_SAVED_GRAPH])
        graphs = [cuda_graphs.OPTION] if cuda_graphs.suit(settings) else []
        return combinations([*graphs, _CHANNELS_LAST] if settings.precision in _ON_TENSOR_CORES else graphs)

    def _build_from(self, source: Path, settings: Settings, folder: Path) -> SessionSetup:
        nodes: Sequence[Any] | None = None
        if settings.uses(_SAVED_GRAPH):
            nodes = _optimise(source, settings, folder)
            setup = _recipe(_OPTIMISED, settings, optimise=False)
        elif settings.device == "cuda":
            setup = _recipe_for_cuda(source.name, _planned_nodes(source, settings) or (), settings)
        else:
            nodes = _planned_nodes(source, settings)
            setup = _recipe(source.name, settings, optimise=True)
        if settings.precision == "int8" and nodes is not None:
            _require_integers(nodes)
        if not settings.uses(_SAVED_GRAPH):
            _copy_model(source, folder)
        return setup

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        if fusion.suits(settings) and settings.uses(fusion.OPTION):
            with tempfile.TemporaryDirectory() as scratch:
                fusion.write(source, fused := Path(scratch, source.name))
                setup = self._build_from(fused, settings, folder)
            setup.notes.append(fusion.NOTE)
        else:
            setup = self._build_from(source, settings, folder)
        _write_recipe(setup, folder)

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Runnable(folder, settings)

    def deployment(self, device: str) -> Deployment:
        substitutes = {"onnxruntime-gpu": "onnxruntime"} if device == "cpu" else {}  # a twentieth of the size
        packages = [*_PACKAGES, _CURAND] if device == "cuda" else _PACKAGES
        return Deployment(runtime=Path(runtime.__file__), packages=packages, substitutes=substitutes)

    def finish_saving(self, folder: Path, settings: Settings, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Put the model's names into the ONNX file, which people open with their own code."""
        file = folder / "artefact" / runtime.read_recipe(folder / "artefact").file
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
        _copy_model(source, folder)
        _write_recipe(_recipe(source.name, settings, optimise=False), folder)
