"""The load stage. Every model is loaded and run on its example first, so that bad input comes before any build."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.backend import Settings
from harness.core.errors import BadInput, Failure
from harness.core.job import Job
from harness.core.protocol import DYNAMO, LoadModel
from harness.programs import registry
from harness.results import files
from harness.runner.host.lock import MachineLock
from harness.runner.options.model_config import ModelConfig, with_files_at
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import cache_keys, capabilities, cases
from harness.runner.planning.capabilities import Capabilities
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

# A short --timeout is meant for compilers, and should not cut off loading the model or working out its reference.
LEAST_TIMEOUT_S = 60.0
_LONG = 8  # models, counting each batch, size, precision and number of threads


@dataclass(frozen=True)
class Survey:
    """What this machine can do, and the options with the choices filled in that the user left to the machine."""

    options: RunOptions
    capabilities: Capabilities
    warnings: list[str]

    @property
    def is_long(self) -> bool:
        """Return whether the models take so long to load that the run should be stored and shown before that."""
        return len(self.options.configs) > _LONG


@dataclass(frozen=True)
class LoadedPlan(Survey):
    """The survey, with every model loaded and paired with its backends."""

    cases: dict[LoadedModel, list[Case]]  # in the order in which they run, with each model's baseline first


class _Loader:
    def __init__(self, survey: Survey, pool: WorkerPool, progress: Progress) -> None:
        self._options, self._found, self._pool = survey.options, survey.capabilities, pool
        self._lock = MachineLock(survey.options.lock, progress, pool.wait_until_idle)
        self._say = progress.stage if survey.is_long else progress.preparing
        self._environment = cache_keys.environment(survey.capabilities.platform)
        self._loaded = 0
        self._libraries: dict[str, tuple[str, ...]] = {}  # by the model's name
        self._duplicates = files.Duplicates()

    def _model(self, config: ModelConfig, shared_with: LoadedModel | None) -> LoadedModel:
        assert config.precision is not None
        self._loaded, count = self._loaded + 1, len(self._options.configs)
        self._say(f"{config.title}: loading" + (f", {self._loaded} of {count}" if count > 1 else ""))
        spec, folder = config.model, Path(tempfile.mkdtemp(dir=self._pool.scratch))
        settings = tried = Settings(device=self._found.device, threads=config.threads, precision=config.precision)
        if self._found.backends[config.backends[0].name].unavailable:  # as on a device that is not there
            tried = replace(settings, device="cpu", precision="fp32")
        job = Job(spec, tried, folder, held_out=config.precision == "int8")
        interpreter = Interpreter(config.threads, libraries=self._libraries.get(spec.name, ()))
        try:
            with (
                self._lock.building(),
                self._pool.start(folder / "load.log", interpreter=interpreter) as worker,
            ):
                folder_shared = shared_with.folder if shared_with else None
                request = LoadModel(job=job, shared_with=folder_shared, onnx_files=config.onnx_files)
                info = worker.call(request, max(self._options.timeout_s, LEAST_TIMEOUT_S))
        except Failure as failure:
            name = spec.name if spec.origin == "live" else spec.file or spec.name
            raise BadInput(f"cannot use {name}: {failure.reason}") from failure
        if refusal := registry.named(info.program.kind).refusals.get(self._options.verb):
            raise BadInput(f"cannot {self._options.verb} {spec.name}: {refusal}")
        self._libraries[spec.name] = tuple(info.libraries or ())
        if info.saved_in and config.precision == "fp32" and not config.precision_asked:
            self._loaded -= 1
            return self._model(replace(config, precision=info.saved_in), shared_with)
        if sum(other.model.name == spec.name for other in self._options.configs) > 1:
            self._duplicates.link(job.snapshot_file, files.checksum(job.snapshot_file))
        if config.precision == "fp32" and info.precision != "fp32":  # an ONNX file has its own types
            config = replace(config, precision=info.precision)
            settings = replace(settings, precision=info.precision)
        inputs = self._options.inputs or cases.default_inputs(info)
        return LoadedModel(
            config=config,
            info=info,
            settings=settings,
            folder=folder,
            inputs=inputs,
            environment=self._environment,
            shared_with=None,
        )

    def build_group(self, configs: Sequence[ModelConfig]) -> list[LoadedModel]:
        """Models that share their builds, which are made for the first and serve the shapes of all."""
        first = self._model(configs[0], None)
        others = [self._model(config, first) for config in configs[1:]]
        shapes = tuple(model.info.shapes for model in (first, *others))
        ranks = {tuple(map(len, call)) for call in shapes}
        if len(ranks) > 1 or len(set(shapes)) < len(shapes):
            cause = "the number of its input tensors changes" if len(ranks) > 1 else "its inputs do not change"
            raise BadInput(f"--dynamic cannot serve {first.spec.name}, since {cause} with the batch, the size or --dim")
        first = replace(first, settings=replace(first.settings, shapes=shapes))
        return [
            first,
            *(replace(one, settings=replace(one.settings, shapes=shapes), shared_with=first) for one in others),
        ]


def survey_machine(options: RunOptions, pool: WorkerPool, progress: Progress) -> Survey:
    """Ask a worker which devices and backends this machine has, and choose the device and the precisions."""
    progress.preparing("finding the backends")
    with MachineLock(options.lock, progress, pool.wait_until_idle).building():
        found = capabilities.take(pool, options.backends, options.device, options.options, progress.waiting)
        if any(info.libraries or info.reads != "module" for info in found.backends.values() if not info.unavailable):
            pool.preload([Interpreter(options.configs[0].threads, libraries=(DYNAMO,))])  # while the models load
    warnings = []
    if options.device is None:
        capabilities.require_no_unusable_gpu(found.platform.torch)
        warnings = capabilities.unused_gpu_warnings(found.platform.torch)
    pool.memory_limit_mb = options.memory_limit_mb  # only now, since the worker above held every compiler
    options = options.on(found.device)
    precisions = {name: info.file_precision for name, info in found.backends.items() if info.file_precision}
    return Survey(replace(options, configs=with_files_at(precisions, options.configs)), found, warnings)


def load_models(survey: Survey, pool: WorkerPool, progress: Progress) -> LoadedPlan:
    """Load each model in a worker of its own, and return the cases that follow from the models."""
    options = survey.options
    build_groups: dict[object, list[ModelConfig]] = {}
    for config in sorted(options.configs, key=lambda config: not config.has_build_shape):
        build_groups.setdefault(config.build_group, []).append(config)
    loader = _Loader(survey, pool, progress)
    loaded: dict[str, LoadedModel] = {}  # by the title that was asked for
    for configs in build_groups.values():
        loaded |= {config.title: model for config, model in zip(configs, loader.build_group(configs), strict=True)}
    # An int8 file is one model, even if both fp32 and int8 were asked for.
    models = {loaded[config.title].title: loaded[config.title] for config in options.configs}
    cases_by_model = {model: cases.cases_of(model, survey.capabilities) for model in models.values()}
    return LoadedPlan(options, survey.capabilities, survey.warnings, cases_by_model)
