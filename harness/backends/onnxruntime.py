"""ONNX Runtime. The artefact is the fully optimised graph."""

import os
import shutil
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.core.backend import Backend, Runnable, Settings
from harness.export.graph import input_name

_ARTEFACT = "optimised.onnx"
_PROVIDERS = {"cpu": "CPUExecutionProvider", "cuda": "CUDAExecutionProvider"}


def _runtime() -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # on by default, and read at import
    import onnxruntime

    return onnxruntime


def _session(model: Path, settings: Settings, options: Any) -> Any:
    provider = _PROVIDERS[settings.device]
    options.intra_op_num_threads = settings.threads
    session = _runtime().InferenceSession(
        str(model),
        options,
        providers=[(provider, {"use_tf32": "0"} if settings.device == "cuda" else {})],
        enable_fallback=False,
    )
    # A provider that cannot load is replaced by the CPU's, whatever `enable_fallback` says.
    if (actual := session.get_providers()[0]) != provider:
        raise RuntimeError(f"ONNX Runtime could not load {provider}, and fell back to {actual}")
    return session


class _Session(Runnable):
    def __init__(self, session: Any, device: str) -> None:
        self._session = session
        self._device = device

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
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
        self._session.run_with_iobinding(self._binding)  # waits for the device

    def outputs(self) -> Any:
        return self._binding.copy_outputs_to_cpu()

    def effective(self) -> Mapping[str, Any]:
        provider = self._session.get_providers()[0]
        tf32 = self._session.get_provider_options()[provider].get("use_tf32") == "1"
        return {
            "device": next((device for device, name in _PROVIDERS.items() if name == provider), provider),
            "threads": self._session.get_session_options().intra_op_num_threads,
            "precision": "tf32" if tf32 else "fp32",
        }


def _as_it_is(model: Path, settings: Settings) -> Runnable:
    options = _runtime().SessionOptions()
    options.graph_optimization_level = _runtime().GraphOptimizationLevel.ORT_DISABLE_ALL
    return _Session(_session(model, settings, options), settings.device)


class OnnxRuntime(Backend):
    reads = "onnx"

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

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        runtime = _runtime()
        options = runtime.SessionOptions()
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.optimized_model_filepath = str(folder / _ARTEFACT)
        # One ONNX file holds 2 GB at most.
        options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights.data")
        _session(source, settings, options)

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _as_it_is(folder / _ARTEFACT, settings)  # `build` did it all


class Unoptimised(OnnxRuntime):
    """The baseline for an ONNX file."""

    def note(self, device: str) -> str | None:
        return "This is ONNX Runtime with its graph optimisations off."

    def build(self, source: Path, settings: Settings, folder: Path) -> None:
        shutil.copytree(source.parent, folder, dirs_exist_ok=True)

    def load(self, source: Path, settings: Settings, folder: Path) -> Runnable:
        return _as_it_is(folder / source.name, settings)
