"""ONNX Runtime. The artefact is the fully optimised graph."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs, precisions
from harness.backends.options import fault
from harness.core.backend import Backend, Runnable, Settings
from harness.core.profiles import Profiled, Step
from harness.export.graph import input_name

_ARTEFACT = "optimised.onnx"
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}

_SWITCHES = {"cuda_graph": bool, "enable_cpu_mem_arena": bool, "enable_mem_pattern": bool, "enable_mem_reuse": bool}
_CONFIG_ENTRIES = ("session.", "optimization.", "mlas.")
_FOR_CUDA = "cuda."
_IN_INTEGERS = (
    *("QLinearConv", "QLinearMatMul", "QGemm", "QAttention", "MatMulInteger", "ConvInteger"),
    *("DynamicQuantizeMatMul", "DynamicQuantizeLSTM"),
)


def _runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # on by default, and read at import
    import onnxruntime

    return onnxruntime


def _recipe(settings: Settings) -> dict[str, dict[str, Any]]:
    """The options, sorted by where ONNX Runtime takes them."""
    words = {name: str(int(value) if isinstance(value, bool) else value) for name, value in settings.options.items()}
    cuda = {name.removeprefix(_FOR_CUDA): word for name, word in words.items() if name.startswith(_FOR_CUDA)}
    switches = {name: value for name, value in settings.options.items() if name in _SWITCHES}
    cuda |= {"use_tf32": str(int(settings.precision == "tf32"))}
    if switches.pop("cuda_graph", False):
        cuda |= {"enable_cuda_graph": "1"}
    entries = {name: word for name, word in words.items() if name.startswith(_CONFIG_ENTRIES)}
    return {"switches": switches, "entries": entries, "provider": cuda if settings.device == "cuda" else {}}


def _session(model: Path, settings: Settings, options: Any) -> Any:
    provider, recipe = _PROVIDERS[settings.device], _recipe(settings)
    if settings.device != "cuda" and any(name.startswith("cuda") and on for name, on in settings.options.items()):
        raise ValueError("its CUDA options would change nothing on a CPU; leave them out, or pass --device cuda")
    options.intra_op_num_threads = settings.threads
    for name, value in recipe["switches"].items():
        setattr(options, name, value)
    for name, word in recipe["entries"].items():
        options.add_session_config_entry(name, word)
    providers = [(provider, recipe["provider"])]
    session = _runtime().InferenceSession(str(model), options, providers=providers, enable_fallback=False)
    # A provider that cannot load is replaced by the CPU's, whatever `enable_fallback` says.
    if (actual := session.get_providers()[0]) != provider:
        raise RuntimeError(f"ONNX Runtime could not load {provider}, and fell back to {actual}")
    return session


def _step(event: dict[str, Any], device: str) -> Step:
    on_cpu = event["args"].get("provider") == _PROVIDERS["cpu"]
    return Step(event["args"]["op_name"], event["dur"] / 1e3, [event["name"]], fell_back=on_cpu and device != "cpu")


def _unoptimised() -> Any:
    options = _runtime().SessionOptions()
    options.graph_optimization_level = _runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    return options


class _Session(Runnable, Profiled):
    """It runs the graph as it is."""

    def __init__(self, model: Path, settings: Settings) -> None:
        self._model, self._settings, self._device = model, settings, settings.device
        self._session = _session(model, settings, _unoptimised())
        self._bound: list[tuple[int, torch.Size]] | None = None
        self._graphs = 0
        self._run_options = _runtime().RunOptions() if settings.options.get("cuda_graph") else None

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = inputs
        if self._run_options is not None:  # a captured graph holds the addresses of its inputs and outputs
            if (places := [(tensor.data_ptr(), tensor.shape) for tensor in inputs]) == self._bound:
                return
            self._bound, self._graphs, self._run_options = places, self._graphs + 1, _runtime().RunOptions()
            self._run_options.add_run_config_entry("gpu_graph_id", str(self._graphs))
        tensors = {input_name(index): tensor for index, tensor in enumerate(inputs)}
        self._binding = self._session.io_binding()
        for name in (argument.name for argument in self._session.get_inputs()):
            tensor = tensors[name]
            kind = torch.empty(0, dtype=tensor.dtype).numpy().dtype
            self._binding.bind_input(name, self._device, 0, kind, tuple(tensor.shape), tensor.data_ptr())
        # The first call allocates these on the device, and later ones write into the same buffers.
        for result in self._session.get_outputs():
            self._binding.bind_output(result.name, self._device)

    def __call__(self) -> None:
        self._session.run_with_iobinding(self._binding, self._run_options)  # waits for the device

    def outputs(self) -> Any:
        return self._binding.copy_outputs_to_cpu()

    def profile(self, calls: int, clock: Callable[[], float]) -> list[list[Step]]:
        with tempfile.TemporaryDirectory() as folder:
            options = _unoptimised()
            options.enable_profiling, options.profile_file_prefix = True, f"{folder}/profile"
            self._session, self._bound = _session(self._model, self._settings, options), None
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

    def effective(self) -> Mapping[str, Any]:
        provider = self._session.get_providers()[0]
        tf32 = self._session.get_provider_options()[provider].get("use_tf32") == "1"
        return {
            "device": next((device for device, name in _PROVIDERS.items() if name == provider), provider),
            "threads": self._session.get_session_options().intra_op_num_threads,
            "precision": precisions.read_back(self._settings, tf32),
        }


def _require_integers(model: Path) -> None:
    """A QDQ pattern that it has no kernel for is computed in floats, without a word."""
    import onnx

    kinds = {node.op_type for node in onnx.load(model, load_external_data=False).graph.node}
    if not any(kind.startswith(_IN_INTEGERS) for kind in kinds):
        raise RuntimeError("ONNX Runtime has no integer kernel for any layer of this graph, so it would run in fp32")


class OnnxRuntime(Backend):
    reads = "onnx"
    dynamic_int8 = True

    def version(self) -> str:
        return str(_runtime().__version__)

    def unavailable(self, device: str) -> str | None:
        if lacking := needs.gpu(device):
            return lacking
        if all(any(metadata.distributions(name=name)) for name in ("onnxruntime", "onnxruntime-gpu")):
            return (
                "onnxruntime and onnxruntime-gpu are both installed, and overwrite each other's files; "
                "uninstall both, then install one."
            )
        if _PROVIDERS[device] not in _runtime().get_available_providers():
            return "This ONNX Runtime has no CUDA provider; uninstall onnxruntime, then install onnxruntime-gpu."
        return None

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        able = ("fp32", "int8") if device == "cpu" else ("fp32", "tf32", "fp16", "bf16")
        return precisions.declined(device, precision, able)

    def refuses(self, option: str, value: Any) -> str | None:
        if option == f"{_FOR_CUDA}use_tf32":
            return "--precision sets that"
        if option.startswith((*_CONFIG_ENTRIES, _FOR_CUDA)):
            return None
        found = fault(option, value, _SWITCHES)
        return (
            found if option in _SWITCHES else f"{found}, {', '.join(f'{one}*' for one in _CONFIG_ENTRIES)} and cuda.*"
        )

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        runtime = _runtime()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.optimized_model_filepath = str(folder / _ARTEFACT)
        # One ONNX file holds 2 GB at most.
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.data")
        _session(source, settings, options)
        if settings.precision == "int8":
            _require_integers(folder / _ARTEFACT)
        (folder / "recipe.json").write_text(json.dumps(_recipe(settings)))  # for a saved folder's runtime

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Session(folder / _ARTEFACT, settings)  # `build` did it all


class Unoptimised(OnnxRuntime):
    """The baseline for an ONNX file."""

    def declines(self, device: str, precision: str, dynamic: bool) -> str | None:
        return None if precision == "fp32" else "Without its optimisations it is only a baseline, in fp32."

    def refuses(self, option: str, value: Any) -> str | None:
        return "it takes no options"

    def note(self, device: str) -> str | None:
        return "This is ONNX Runtime with its graph optimisations off."

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        shutil.copytree(source.parent, folder, dirs_exist_ok=True)
        (folder / "recipe.json").write_text(json.dumps(_recipe(settings)))

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _Session(folder / source.name, settings)
