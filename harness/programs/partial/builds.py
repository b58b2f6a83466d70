"""Build one module with a backend, and run that build on a call."""

import copy
import json
import pickle
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from harness.backends.export import files as exports
from harness.backends.export.graph import as_in_file, input_name
from harness.core import records, user_code
from harness.core.backend import Backend, Runnable, Settings
from harness.core.clock import Clock
from harness.core.errors import one_line
from harness.core.job import Job
from harness.core.recipes import PLAIN
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.deploy.bundle import Bundle, NamedInput
from harness.deploy.packer import Packer
from harness.models import outputs
from harness.programs.partial import swapping
from harness.programs.partial.saving import ARTEFACT, BUNDLE
from harness.programs.partial.swapping import Call, Part

_EXPORT = "export"
_EXPORTED, _BUILT = "exported.json", "built.json"  # Each holds a `Built`, and is written when its step has finished.


@dataclass(frozen=True)
class Built:
    """A finished build's cost, and what its export requires of the inputs' shapes."""

    seconds: float
    conditions: list[str]
    is_plain: bool = False


class _TakesWeights(torch.nn.Module):
    """Runs a module with the weights that it is given, so that one build serves every module of that structure."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network
        self.names = list(swapping.weights_of(network))

    def forward(self, arguments: Any, weights: Sequence[torch.Tensor]) -> Any:
        return torch.func.functional_call(self.network, dict(zip(self.names, weights, strict=True)), *arguments)


def bare(module: torch.nn.Module, path: str, job: Job) -> torch.nn.Module:
    """Return a module that shares this module's layers and weights, and runs only its `forward`.

    The module's own hooks stay in PyTorch, around the build. The model itself gives only the outputs that count.
    """
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    vars(twin).update({name: empty for name, empty in vars(torch.nn.Module()).items() if "hook" in name})
    return twin if path else outputs.with_counted(Workload(module=twin, inputs=()), job.program.outputs).module


def _workload(part: Part, module: torch.nn.Module, call: Call) -> Workload:
    inputs, kwargs = trees.with_tensors(call.arguments, [tensor.contiguous().clone() for tensor in call.tensors])
    if part.takes_weights:
        weights = [weight.clone() for weight in swapping.weights_of(module).values()]
        return Workload(module=_TakesWeights(module).eval(), inputs=((inputs, kwargs), weights))
    return Workload(module=module, inputs=inputs, kwargs=kwargs)


def _settings(part: Part, module: torch.nn.Module, job: Job) -> Settings:
    weights = swapping.weights_of(module).values() if part.takes_weights else ()
    served = [(*map(tuple, call), *(tuple(weight.shape) for weight in weights)) for call in part.shapes]
    recipe = PLAIN if part.is_plain else job.settings.recipe
    return replace(job.settings, shapes=tuple(served), integers={}, interleaved=bool(part.module), recipe=recipe)


def _write_bundle(job: Job, workload: Workload, settings: Settings, layout: Any, folder: Path, pickles: bool) -> None:
    """Write what `save` needs beside the artefact. With `pickles`, the backend's runtime loads the module too."""
    packer = Packer(job, folder)
    entries = []
    for position, tensor in enumerate(trees.tensors((workload.inputs, workload.kwargs))):
        lengths = list(zip(*(call[position] for call in settings.shapes), strict=True))
        least, most = list(map(min, lengths)), list(map(max, lengths))
        dtype = str(tensor.dtype).removeprefix("torch.")
        entries.append(NamedInput(input_name(position), dtype, list(tensor.shape), position, least, most))
    names = [f"output_{position}" for position in range(len(trees.results(layout)))]
    Bundle(inputs=entries, outputs=names, module_refusal=packer.write_module(workload) if pickles else None).write(
        folder
    )


def _write_layout(layout: Any, folder: Path) -> None:
    """Store the nesting of an output, without the values that the module computed."""

    def blank(_: str, leaf: Any) -> Any:
        return leaf.new_empty(0) if isinstance(leaf, torch.Tensor) else leaf if isinstance(leaf, str | None) else 0

    try:
        with user_code.with_own_code():
            (folder / swapping.LAYOUT).write_bytes(cloudpickle.dumps(trees.map_leaves(blank, layout)))
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(f"its output cannot be pickled ({one_line(error)})") from error


def _finished(file: Path) -> Built | None:
    return Built(**json.loads(file.read_bytes())) if file.exists() else None


def reached_backend(backend: Backend, folder: Path) -> bool:
    """Return whether the part with this folder got past its export, so that the backend's recipe may be at fault."""
    return backend.reads == "module" or (folder / _EXPORTED).exists()


def _export(backend: Backend, workload: Workload, settings: Settings, folder: Path) -> Built:
    if not (exported := _finished(folder / _EXPORTED)):
        started = Clock.seconds()
        (folder / _EXPORT).mkdir(exist_ok=True)
        report = exports.write(workload, backend.reads, folder / _EXPORT, settings.shapes)
        exported = Built(Clock.seconds() - started, report.conditions)
        (folder / _EXPORTED).write_text(records.dumps(exported))
    return exported


def build(
    backend: Backend, job: Job, part: Part, module: torch.nn.Module, call: Call, output: Any, root: Path
) -> Built:
    """Export and build a `bare` module in the part's folder under `root`, unless an earlier worker has done so.

    `call` has the part's first shapes, and `output` is the module's answer to it.
    """
    folder = root / part.build
    if (built := _finished(folder / _BUILT)) and (built.is_plain or not part.is_plain):
        return built
    for name in (ARTEFACT, BUNDLE):
        shutil.rmtree(folder / name, ignore_errors=True)
    (folder / ARTEFACT).mkdir(parents=True)
    # An exporter or a compiler may change the module, which still has to give eager's answers.
    source: Any = _workload(part, copy.deepcopy(module), call)
    settings = replace(_settings(part, module, job), integers=shapes.integers([call.tensors]))
    exported = Built(0.0, [])
    if backend.reads != "module":
        exported = _export(backend, source, settings, folder)
        source = exports.path_of(backend.reads, folder / _EXPORT)
    started = Clock.seconds()
    backend.build(source, settings, folder / ARTEFACT)
    _write_layout(output, folder)
    pickles = bool((deployment := backend.deployment(settings.device)) and deployment.loads_module)
    _write_bundle(job, _workload(part, module, call), settings, output, folder / BUNDLE, pickles)
    built = Built(exported.seconds + Clock.seconds() - started, exported.conditions, part.is_plain)
    (folder / _BUILT).write_text(records.dumps(built))
    return built


class Loaded:
    """A part's build, ready to answer calls. `module` is the part's `bare` module.

    A backend that reads a module needs example inputs, so it is loaded in the first call.
    """

    def __init__(self, backend: Backend, job: Job, part: Part, module: torch.nn.Module, root: Path) -> None:
        self._backend = backend
        self._part = part
        self._module = module
        self._folder = root / part.build
        self._settings = _settings(part, module, job)
        self._layout = swapping.read_layout(self._folder)
        self._weights = list(swapping.weights_of(module).values()) if part.takes_weights else []
        self._buffers: list[torch.Tensor] = []
        self.runnable: Runnable | None = None
        if backend.reads != "module":
            self._load(exports.path_of(backend.reads, self._folder / _EXPORT))

    def _load(self, source: Any) -> Runnable:
        self.runnable = self._backend.load(source, self._settings, self._folder / ARTEFACT)
        return self.runnable

    def bind(self, call: Call, tensors: Sequence[torch.Tensor]) -> Runnable:
        """Bind contiguous tensors that stand for the call's own and for any weights, and return the runnable."""
        runnable = self.runnable or self._load(_workload(self._part, self._module, call))
        self._buffers = []
        if self._backend.reads != "module":
            runnable.bind(tuple(map(as_in_file, tensors) if self._backend.reads == "onnx" else tensors), {})
        elif self._part.takes_weights:
            runnable.bind(trees.with_tensors((call.arguments, self._weights), tensors), {})
        else:
            runnable.bind(*trees.with_tensors(call.arguments, tensors))
        return runnable

    def output(self) -> Any:
        """Return the last call's output, as the module would give it."""
        assert self.runnable is not None
        return swapping.nested(self._layout, list(trees.results(self.runnable.outputs()).values()))

    def __call__(self, call: Call) -> Any:
        tensors = [*call.tensors, *self._weights]
        # An application may run under inference mode, and a buffer made there could not be written to outside it.
        with torch.inference_mode(False), torch.no_grad():
            if [buffer.shape for buffer in self._buffers] == [tensor.shape for tensor in tensors]:
                for buffer, tensor in zip(self._buffers, tensors, strict=True):
                    buffer.copy_(tensor)
            else:
                buffers = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
                self.bind(call, buffers)
                self._buffers = buffers
            assert self.runnable is not None
            self.runnable()
            return self.output()
