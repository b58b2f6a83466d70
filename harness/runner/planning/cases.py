"""Pair a loaded model with each of its backends. Each pair is a case."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from harness.backends import registry as backends
from harness.core import digest
from harness.core.backend import Settings
from harness.core.errors import Failure
from harness.core.job import Job, TuningStep
from harness.core.mix import DYNAMIC, LAYERS, STATIC, WEIGHTS, Mix
from harness.core.model_spec import ModelSpec
from harness.core.notes import Note
from harness.core.parts import PARTIAL
from harness.core.protocol import DYNAMO, BackendInfo, BackendSource, ModelInfo
from harness.core.recipes import PLAIN, PLAIN_NAME, Recipe
from harness.core.rows import BASELINE, Row, options_in_case
from harness.programs import registry
from harness.programs.kind import Kind
from harness.runner.options.backend_spec import BackendSpec, names_a_file
from harness.runner.options.model_config import ModelConfig
from harness.runner.planning.capabilities import Capabilities
from harness.runner.processes.launcher import Interpreter

INPUTS = 8  # the default number of inputs that a model is verified on
# Thresholds on the number of values in a model's example. A large example makes the float64 reference slow, so the
# number of inputs is halved for each threshold that the example exceeds.
_LARGE_EXAMPLE_VALUES = (1_000_000, 4_000_000)
_MAX_NAMES_TEXT = 40  # In a case's id, a longer list of names is replaced by its hash.


def default_inputs(info: ModelInfo) -> int:
    """Return the number of inputs to verify the model on if the user gives no `--inputs`."""
    values = sum(map(math.prod, info.shapes))
    inputs = INPUTS
    for threshold in _LARGE_EXAMPLE_VALUES:
        if values > threshold:
            inputs //= 2
    return inputs


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedModel:
    """A model that has run its example, at one batch, size, number of threads and precision."""

    config: ModelConfig
    info: ModelInfo
    settings: Settings
    folder: Path  # the folder of the model's snapshot and logs
    inputs: int  # the number of inputs that the model is verified on
    environment: str  # a hash of the platform and of our own code, for cache keys
    shared_with: "LoadedModel | None"  # with --dynamic, the model whose exports and builds this model uses
    stands_in_for: str | None = None  # the run's precision, if this is the fp32 copy that serves as the baseline
    tuning: TuningStep | None = None  # the step of `tune` whose examples judge the model

    @property
    def title(self) -> str:
        return self.config.title

    @property
    def spec(self) -> ModelSpec:
        return self.config.model

    @property
    def built_as(self) -> "LoadedModel":
        """Return the model from which this model's exports and builds are made. Without `--dynamic` it is `self`."""
        return self.shared_with or self

    @property
    def judged_as(self) -> "LoadedModel":
        """Return the model from which this model's reference is made.

        The reference for int8 comes from the float model alone, so all mixes share it. In the search of `tune`, every
        precision is judged by that reference.
        """
        if self.settings.precision != "int8" and self.tuning != "search":
            return self
        return replace(self, settings=replace(self.settings, precision="int8", mix=Mix()))

    @property
    def kind(self) -> Kind:
        """Return the model's kind of workload."""
        return registry.named(self.info.program.kind)

    @property
    def has_free_axes(self) -> bool:
        """Return whether one build must serve several shapes, as for `--dynamic`, varied data or a generation."""
        return len(self.settings.shapes) > 1 or self.kind.is_chained

    def job(self, options: dict[str, Any], recipe: Recipe = PLAIN) -> Job:
        """Return what a worker needs to know to run this model with these backend options and this recipe."""
        settings = replace(self.settings, options=options, recipe=recipe)
        held_out = self.config.precision == "int8" or self.tuning is not None
        return Job(self.spec, settings, self.folder, held_out, self.info.program, self.tuning)

    def interpreter(self, libraries: Sequence[str] = (), python: str | None = None) -> Interpreter:
        """Return the interpreter for a worker that restores this model.

        Its fork server imports the model's libraries and `libraries` in advance, unless the model's own code must run
        before any such import.
        """
        preloaded = [] if self.info.libraries is None else [*self.info.libraries, *libraries]
        return Interpreter(self.settings.threads, python, tuple(dict.fromkeys(preloaded)))

    def log(self, step: str) -> Path:
        """Return the path of the log for a step, such as "reference"."""
        name = digest.of(step, self.stands_in_for, self.settings.precision, self.settings.mix.flags())
        return self.folder / f"{name[:10]}.log"

    def in_parts(self) -> "LoadedModel":
        """Return this forward pass as `--partial` would load it."""
        return replace(
            self,
            config=replace(self.config, model=replace(self.spec, partial=True)),
            info=replace(self.info, program=replace(self.info.program, kind=PARTIAL)),
            shared_with=self.shared_with and self.shared_with.in_parts(),
        )

    def in_fp32(self) -> "LoadedModel":
        """Return a copy of this model in fp32, to serve as the baseline of a run at another precision."""
        return replace(
            self,
            settings=self.settings.at("fp32"),
            shared_with=self.shared_with.in_fp32() if self.shared_with else None,
            stands_in_for=self.settings.precision,
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Case:
    """One model on one backend. `info` says what the backend can do with this model."""

    model: LoadedModel
    backend: BackendSpec
    info: BackendInfo
    import_failure: Failure | None  # set if the backend is installed, but cannot be imported
    options: dict[str, Any]  # the user's options for the backend
    row: Row  # the case's row, with only the fields that are known before any work
    recipes: list[Recipe]  # the recipes that the case may be built with, from the fastest to the plain recipe
    recipe: Recipe  # the recipe that is being tried or was chosen
    plain_export: bool  # whether the exporter must use its plain recipe, instead of its first recipe that works
    dropped: tuple[str, ...] = ()  # a sentence on each recipe that was tried and not kept

    @property
    def source(self) -> BackendSource:
        return BackendSource(name=self.backend.variant, file=self.backend.file)

    @property
    def job(self) -> Job:
        return self.model.job(self.options, self.recipe)

    @property
    def dynamic_int8(self) -> bool:
        """Return whether the backend needs a dynamically quantized export for this case."""
        return self.info.dynamic_int8 and self.model.settings.precision == "int8"

    @property
    def needs_integers(self) -> bool:
        """Return whether the build is given the values of the model's small integer inputs."""
        return self.model.info.takes_integers and self.info.reads == "onnx"

    @property
    def build_needs_reference(self) -> bool:
        return self.needs_integers or self.info.searches

    def interpreter(self, building: bool = False) -> Interpreter:
        """Return the interpreter for a worker that loads the backend, or that builds if `building` is true.

        A worker that builds imports its compiler itself, so that no two builds share a compiler's cache. A backend that
        reads an export gets no libraries imported in advance, except for ONNX while it builds in our own Python.
        """
        if building and self.info.reads == "onnx" and self.backend.python is None:
            return Interpreter(self.model.settings.threads, libraries=("onnx",))
        interpreter = self.model.interpreter([] if building else self.info.libraries, self.backend.python)
        return interpreter if self.info.reads == "module" else replace(interpreter, libraries=())

    @property
    def may_autotune(self) -> bool:
        """Return whether the compiler itself may time kernels. Any option of the user's might turn autotuning on."""
        return self.info.times_kernels or bool(self.options)

    @property
    def times_kernels(self) -> bool:
        """Return whether building or loading may time kernels, so that other work on the device would mislead it.

        On a GPU, running a PyTorch module may time kernels too, since cuDNN and Triton both search for the fastest.
        """
        searches = self.model.settings.device != "cpu" and self.info.reads != "onnx"
        return self.may_autotune or searches

    @property
    def may_keep_worker(self) -> bool:
        """Return whether a worker may serve several trials, since it would choose the same kernels as any other."""
        return self.model.settings.device == "cpu" and not self.may_autotune

    @property
    def shares_gpu_while_building(self) -> bool:
        """Return whether the build times kernels only outside Dynamo's compilations, which take most of its time."""
        return self.times_kernels and not self.may_autotune and DYNAMO in self.info.libraries

    @property
    def log(self) -> Path:
        """Return the path of the log of the workers that load the backend."""
        return self.model.log(f"backend {self.backend.name} {self.recipe} {self.plain_export}")

    @property
    def build_log(self) -> Path:
        return self.model.built_as.log(f"build for {self.backend.name} {self.recipe} {self.plain_export}")


def _takes_mix(info: BackendInfo, settings: Settings) -> bool:
    """Return whether the backend's int8 can be made with the method and the calibration that the settings name."""
    mix = settings.mix
    if info.reads == "onnx":
        on_a_cpu = [LAYERS, WEIGHTS, *([DYNAMIC] if info.dynamic_int8 else [])]
        return mix.int8_method in (None, STATIC, *(on_a_cpu if settings.device == "cpu" else ()))
    if info.reads == "exported":
        return mix.int8_method in (None, STATIC, DYNAMIC) and not mix.calibration
    return mix == Mix() or settings.precision != "int8"


def _reason_unavailable(model: LoadedModel, backend: BackendSpec, info: BackendInfo) -> str | Note | None:
    """Return why a backend that works on this machine cannot run this model, or None if it can."""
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
        return f"It is only the baseline in this run; to run it in int8 too, add --backend {BASELINE}."
    for declined in info.declined:
        if (declined.precision, declined.dynamic) == (precision, model.has_free_axes):
            takes_one_shape = not any(other.precision == precision and not other.dynamic for other in info.declined)
            if takes_one_shape and model.info.data_shapes and not (model.spec.dynamic or model.kind.is_chained):
                return f"{declined.reason} Your examples differ in length; --dim NAME=SIZE builds for a single length."
            return declined.reason
    if (mix := model.settings.mix) != Mix() and backend.file and info.file_precision:
        return f"It is your own file, so {' and '.join(mix.flags())} cannot change it."
    if not _takes_mix(info, model.settings):
        flags = replace(mix, keep_float=()).flags() or mix.flags()
        return f"On this device it has no int8 with {' '.join(word for pair in flags.items() for word in pair)}."
    return None if model.stands_in_for else model.info.cannot_run


def _dims(model: LoadedModel) -> str | None:
    """Return the sizes of the model's named axes as "NAME=SIZE,...", or None if `--dim` set none."""
    return ",".join(f"{name}={size}" for name, size in sorted(model.spec.dims.items())) or None


def _short(names: Sequence[str]) -> str:
    text = ",".join(names)
    return text if len(text) <= _MAX_NAMES_TEXT else digest.of(text)[:8]


def _case_id(model: LoadedModel, backend: BackendSpec, options: dict[str, Any]) -> str:
    """Return the id that identifies the case among a run's rows and samples."""
    settings, info = model.settings, model.info
    parts = [model.spec.name, backend.name, settings.device, settings.precision]
    parts += [f"{flag.removeprefix('--')}={_short([value])}" for flag, value in settings.mix.flags().items()]
    if info.batch:
        parts.append(f"b{info.batch}")
    if info.size:
        parts.append(info.size)
    if dims := _dims(model):
        parts.append(dims)
    parts.append(f"t{settings.threads}")
    parts += filter(None, [model.kind.case_word])
    if model.spec.dynamic:
        parts.append("dynamic")
    if model.spec.end_to_end:
        parts.append("end-to-end")
    if model.spec.partial:
        parts.append(f"keep={_short(model.spec.keep)}" if model.spec.keep else "partial")
    if info.scope.dropped_outputs:
        parts.append(f"outputs={_short(info.scope.outputs)}")
    stand_in = f"/baseline-for-{model.stands_in_for}" if model.stands_in_for else ""
    return "/".join(parts) + options_in_case(options) + stand_in


def _recipes(model: LoadedModel, info: BackendInfo, options: dict[str, Any]) -> list[Recipe]:
    """Return the backend's recipes for this model, without the additions that the user's options turn off."""
    if model.config.recipe == PLAIN_NAME:
        return [PLAIN]
    key = model.settings.precision, model.kind.is_chained
    offered = next((listed.recipes for listed in info.recipes if (listed.precision, listed.chained) == key), [])
    allowed = (tuple(addition for addition in recipe if options.get(addition, True)) for recipe in offered)
    return [*dict.fromkeys(filter(None, allowed)), PLAIN]


def case_of(model: LoadedModel, backend: BackendSpec, capabilities: Capabilities) -> Case:
    """Return the case of this model on this backend. If the case cannot run, its `info.unavailable` says why."""
    backend = replace(backend, python=capabilities.pythons.get(backend.name, backend.python))
    installed = capabilities.backends[backend.name]
    info = model.kind.adapt_backend(backend.variant, installed.at(model.settings.precision))
    if not info.unavailable and (reason := _reason_unavailable(model, backend, info)):
        info = BackendInfo(unavailable=Note.of(reason).text, redacted=Note.of(reason).redacted)
    if info.unavailable and not (backend.file or backends.is_built_in(backend.variant)):
        info = replace(info, redacted="This plug-in cannot run the model here.")  # Its reason may be private.
    options = capabilities.options_for(backend, model.config.options)
    shown_options = {name: Path(value).name if names_a_file(name) else value for name, value in options.items()}
    row = Row(
        case=_case_id(model, backend, shown_options),
        model=model.spec.name,
        heat=model.config.heat,
        backend=backend.name,
        device=model.settings.device,
        precision=model.settings.precision,
        int8_method=model.settings.mix.int8_method,
        calibration=model.settings.mix.calibration,
        keep_float=",".join(model.settings.mix.keep_float) or None,
        stands_in_for=model.stands_in_for,
        program=model.kind.name,
        batch=model.info.batch,
        size=model.info.size,
        dims=_dims(model),
        task=model.info.program.task,
        threads=model.settings.threads,
        options=shown_options,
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
    import_failure = capabilities.broken.get(backend.name)
    recipes = _recipes(model, info, options)
    return Case(
        model=model,
        backend=backend,
        info=info,
        import_failure=import_failure,
        options=options,
        row=row,
        recipes=recipes,
        recipe=recipes[0],
        plain_export=model.config.recipe == PLAIN_NAME,
    )


def cases_of(model: LoadedModel, capabilities: Capabilities) -> list[Case]:
    """Return the model's cases, with the baseline first.

    An extra fp32 case of the baseline backend comes first if that backend lacks the run's precision and another backend
    has it. An int8 run always gets this case, since the baseline's int8 may fail or lose accuracy like any other.
    """
    cases = [
        case_of(model, backend, capabilities)
        for backend in model.config.backends
        if backend.by_name or model.kind.lists_declined or not model.kind.declines(capabilities.backends[backend.name])
    ]
    baseline = cases[0]
    any_runs = any(case.info.runs and not case.info.unavailable for case in cases)
    needs_stand_in = baseline.info.unavailable or model.settings.precision == "int8"
    if needs_stand_in and model.info.precision == "fp32" and any_runs:
        stand_in = case_of(model.in_fp32(), baseline.backend, capabilities)
        if not stand_in.info.unavailable:
            return [stand_in, *cases]
    return cases
