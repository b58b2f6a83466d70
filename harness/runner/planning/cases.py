"""A loaded model, and its cases: one for each backend that it is to run on."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.backends import registry as backends
from harness.core import digest
from harness.core.backend import Settings
from harness.core.errors import Failure
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.core.notes import Note
from harness.core.protocol import BackendInfo, BackendSource, ModelInfo
from harness.core.recipes import PLAIN, PLAIN_NAME, Recipe
from harness.core.rows import BASELINE, Row
from harness.programs import registry
from harness.programs.kind import Kind
from harness.runner.options.backend_spec import BackendSpec, names_a_file
from harness.runner.options.model_config import ModelConfig
from harness.runner.planning.capabilities import Capabilities
from harness.runner.processes.launcher import Interpreter

INPUTS = 8  # that a model is verified on
# Values in the example. Such a model is slow in float64, and gets half as many inputs for each that it passes.
_LARGE_EXAMPLES = (1_000_000, 4_000_000)


def default_inputs(info: ModelInfo) -> int:
    values = sum(map(math.prod, info.shapes))
    inputs = INPUTS
    for large in _LARGE_EXAMPLES:
        if values > large:
            inputs //= 2
    return inputs


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedModel:
    """A model that has run its example, at one batch, size, number of threads and precision."""

    config: ModelConfig
    info: ModelInfo
    settings: Settings
    folder: Path  # holds its snapshot and its logs
    inputs: int  # how many it is verified on
    environment: str  # a hash of the platform and of our own code, for cache keys
    shared_with: "LoadedModel | None"  # with --dynamic, the one whose exports and builds it uses
    stands_in_for: str | None = None  # the precision of the run, if this is its baseline in fp32

    @property
    def title(self) -> str:
        return self.config.title

    @property
    def spec(self) -> ModelSpec:
        return self.config.model

    @property
    def built_as(self) -> "LoadedModel":
        """The model that its exports and builds are made from."""
        return self.shared_with or self

    @property
    def kind(self) -> Kind:
        """Return the model's kind of workload."""
        return registry.named(self.info.program.kind)

    @property
    def has_free_axes(self) -> bool:
        return self.spec.dynamic or self.kind.is_chained

    def job(self, options: dict[str, Any], recipe: Recipe = PLAIN) -> Job:
        settings = replace(self.settings, options=options, recipe=recipe)
        return Job(self.spec, settings, self.folder, self.config.precision == "int8", self.info.program)

    def interpreter(self, libraries: Sequence[str] = (), python: str | None = None) -> Interpreter:
        """For a worker that restores this model, and needs these libraries too."""
        wanted = [] if self.info.libraries is None else [*self.info.libraries, *libraries]
        return Interpreter(self.settings.threads, python, tuple(dict.fromkeys(wanted)))

    def log(self, step: str) -> Path:
        return self.folder / f"{digest.of(step, self.stands_in_for)[:10]}.log"

    def in_fp32(self) -> "LoadedModel":
        return replace(
            self,
            settings=replace(self.settings, precision="fp32"),
            shared_with=self.shared_with.in_fp32() if self.shared_with else None,
            stands_in_for=self.settings.precision,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """One model on one backend. `info` says what the backend can do with this model."""

    model: LoadedModel
    backend: BackendSpec
    info: BackendInfo
    broken: Failure | None
    options: dict[str, Any]  # the user's
    row: Row  # with the fields that are known before any work
    recipes: list[Recipe]  # that it may be built with, from the fastest to the plain one
    recipe: Recipe  # the one that it is built with now
    plain_export: bool  # if not, it reads the export of the first recipe that works
    dropped: tuple[str, ...] = ()  # a sentence on each recipe that was tried and not kept

    @property
    def source(self) -> BackendSource:
        return BackendSource(name=self.backend.variant, file=self.backend.file)

    @property
    def job(self) -> Job:
        return self.model.job(self.options, self.recipe)

    @property
    def dynamic_int8(self) -> bool:
        return self.info.dynamic_int8 and self.model.settings.precision == "int8"

    @property
    def needs_integers(self) -> bool:
        """Whether its build is told the values of the small integer inputs."""
        return self.model.info.takes_integers and self.info.reads == "onnx"

    def interpreter(self, building: bool = False) -> Interpreter:
        """A build imports its compiler itself, so that it shares no cache with another."""
        interpreter = self.model.interpreter([] if building else self.info.libraries, self.backend.python)
        return interpreter if self.info.reads == "module" else replace(interpreter, libraries=())

    @property
    def may_autotune(self) -> bool:
        """Whether the compiler itself may time kernels. Any option might turn that on."""
        return self.info.times_kernels or bool(self.options)

    @property
    def times_kernels(self) -> bool:
        """Whether it may time kernels on its device as it builds or loads, so that other work there would mislead it.

        On a GPU, running the module may do so too: cuDNN and Triton both search.
        """
        searches = self.model.settings.device != "cpu" and self.info.reads != "onnx"
        return self.may_autotune or searches

    @property
    def log(self) -> Path:
        """Of the workers that load the backend."""
        return self.model.log(f"backend {self.backend.name} {self.recipe} {self.plain_export}")

    @property
    def build_log(self) -> Path:
        return self.model.built_as.log(f"build for {self.backend.name} {self.recipe} {self.plain_export}")


def _why_not(model: LoadedModel, backend: BackendSpec, info: BackendInfo) -> str | Note | None:
    """Why a backend that works on this machine cannot take this model, if so."""
    precision = model.settings.precision
    if reason := model.kind.declines(info):
        return reason
    if (fit := model.info.file_fits.get(backend.file or "")) and fit.misfit:
        return fit.misfit
    if model.info.has_torchscript and not info.takes_torchscript:
        return "It needs the model's Python code, and cannot take TorchScript."
    if backend.variant == model.kind.baseline and precision == model.info.precision:
        return None  # The baseline always runs a model at the model's own precision.
    if backend.implied and precision == "int8" and backend.variant == BASELINE:
        return f"It is only the baseline here; for its own int8, add --backend {BASELINE}."
    for declined in info.declined:
        if (declined.precision, declined.dynamic) == (precision, model.has_free_axes):
            return declined.reason
    return None if model.stands_in_for else model.info.cannot_run


def _dims(model: LoadedModel) -> str | None:
    return ",".join(f"{name}={size}" for name, size in sorted(model.spec.dims.items())) or None


def _case_id(model: LoadedModel, backend: BackendSpec, options: dict[str, Any]) -> str:
    settings, info = model.settings, model.info
    parts = [model.spec.name, backend.name, settings.device, settings.precision]
    if info.batch:
        parts.append(f"b{info.batch}")
    if info.size:
        parts.append(info.size)
    if dims := _dims(model):
        parts.append(dims)
    parts.append(f"t{settings.threads}")
    if model.spec.dynamic:
        parts.append("dynamic")
    if model.spec.end_to_end:
        parts.append("end-to-end")
    parts += [f"{name}={value}" for name, value in sorted(options.items())]
    if model.stands_in_for:
        parts.append(f"baseline-for-{model.stands_in_for}")
    return "/".join(parts)


def _recipes(model: LoadedModel, info: BackendInfo, options: dict[str, Any]) -> list[Recipe]:
    """Return the backend's recipes for this model, without the additions that the user's options turn off."""
    if model.config.recipe == PLAIN_NAME:
        return [PLAIN]
    wanted = model.settings.precision, model.kind.is_chained
    offered = next((listed.recipes for listed in info.recipes if (listed.precision, listed.chained) == wanted), [])
    allowed = (tuple(addition for addition in recipe if options.get(addition, True)) for recipe in offered)
    return [*dict.fromkeys(filter(None, allowed)), PLAIN]


def _case(model: LoadedModel, backend: BackendSpec, capabilities: Capabilities) -> Case:
    backend = replace(backend, python=capabilities.pythons.get(backend.name, backend.python))
    info = installed = capabilities.backends[backend.name]
    if model.settings.precision == "int8":
        info = installed.at_int8 or installed
    if not info.unavailable and (reason := _why_not(model, backend, info)):
        info = BackendInfo(unavailable=Note.of(reason).text, redacted=Note.of(reason).redacted)
    if info.unavailable and not (backend.file or backends.is_built_in(backend.variant)):
        info = replace(info, redacted="This plug-in cannot run the model here.")  # Its own words may quote anything.
    options = capabilities.options_for(backend, model.config.options)
    shown = {name: Path(value).name if names_a_file(name) else value for name, value in options.items()}
    row = Row(
        case=_case_id(model, backend, shown),
        model=model.spec.name,
        heat=model.config.heat,
        backend=backend.name,
        device=model.settings.device,
        precision=model.settings.precision,
        stands_in_for=model.stands_in_for,
        program=model.kind.name,
        batch=model.info.batch,
        size=model.info.size,
        dims=_dims(model),
        task=model.info.program.task,
        threads=model.settings.threads,
        options=shown,
        dynamic=model.spec.dynamic,
        end_to_end=model.spec.end_to_end,
        machine=capabilities.platform.machine.name,
        platform=capabilities.platform.name,
        version=installed.version,
        status="unavailable",
        note=info.note,
        public_note=info.note,
        tolerance=model.config.tolerance,
    )
    broken = capabilities.broken.get(backend.name)
    recipes = _recipes(model, info, options)
    return Case(
        model=model,
        backend=backend,
        info=info,
        broken=broken,
        options=options,
        row=row,
        recipes=recipes,
        recipe=recipes[0],
        plain_export=model.config.recipe == PLAIN_NAME,
    )


def cases_of(model: LoadedModel, capabilities: Capabilities) -> list[Case]:
    """The baseline first. It runs in fp32 too if it lacks a precision that another backend has, and for int8.

    Its own int8 may fail or lose accuracy like any other.
    """
    cases = [
        _case(model, backend, capabilities)
        for backend in model.config.backends
        if backend.by_name or model.kind.lists_declined or not model.kind.declines(capabilities.backends[backend.name])
    ]
    baseline, any_runs = cases[0], any(case.info.runs and not case.info.unavailable for case in cases)
    unfit = baseline.info.unavailable or model.settings.precision == "int8"
    if unfit and model.info.precision == "fp32" and any_runs:
        stand_in = _case(model.in_fp32(), baseline.backend, capabilities)
        if not stand_in.info.unavailable:
            return [stand_in, *cases]
    return cases
