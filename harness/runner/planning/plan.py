"""The load stage. Every model is loaded and run on its example first, so that bad input is found before any build."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from harness.core.backend import Settings
from harness.core.errors import BadInput, Failure
from harness.core.job import Job, TuningStep
from harness.core.protocol import DYNAMO, LoadModel
from harness.programs import registry
from harness.results import files
from harness.runner.host.lock import MachineLock
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.options.model_config import ModelConfig, with_onnx_precisions
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import cache_keys, capabilities, cases
from harness.runner.planning.capabilities import Capabilities
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress

# A short --timeout is meant for compilers, and should not cut off loading the model or working out its reference.
LEAST_TIMEOUT_S = 60.0
# A run is long if it has more models than this, counting each batch, size, precision and number of threads.
_LONG_RUN_MODELS = 8
# The vector extensions of which a CPU needs one in order to compute in each half precision.
_HALVES_ON_A_CPU = {"bf16": ("avx512_bf16", "amx_bf16", "svebf16"), "fp16": ("avx512_fp16", "amx_fp16", "asimdhp")}
_REDUCED_ON_A_GPU = ("fp16", "int8", "bf16", "tf32")


@dataclass(frozen=True)
class Survey:
    """What this machine can do, and the run's options with the machine's choices, such as the device, filled in."""

    options: RunOptions
    capabilities: Capabilities
    warnings: list[str]

    @property
    def is_long(self) -> bool:
        """Return whether the models take so long to load that the run should be stored and shown before that."""
        return len(self.options.configs) > _LONG_RUN_MODELS


@dataclass(frozen=True)
class LoadedPlan(Survey):
    """The survey, with every model loaded and paired with its backends."""

    cases: dict[LoadedModel, list[Case]]  # in the order in which they run, with each model's baseline first


class _Loader:
    """Loads each model in a new worker, and reports the progress."""

    def __init__(self, survey: Survey, pool: WorkerPool, progress: Progress) -> None:
        self._options = survey.options
        self._capabilities = survey.capabilities
        self._pool = pool
        self._lock = MachineLock(survey.options.lock, progress, pool.wait_until_idle)
        self._say = progress.stage if survey.is_long else progress.preparing
        self._environment = cache_keys.environment(survey.capabilities.platform)
        self._load_count = 0
        self._libraries: dict[str, tuple[str, ...]] = {}  # the slow imports that each model needs, by the model's name
        self._duplicates = files.Duplicates()

    def _load(self, config: ModelConfig, shared_with: LoadedModel | None) -> LoadedModel:
        """Load one model and run it on its example. Raise `BadInput` if the model cannot be used.

        `shared_with` is the model whose builds this model will share, if any.
        """
        assert config.precision is not None
        self._load_count += 1
        count = len(self._options.configs)
        self._say(f"{config.title}: loading" + (f", {self._load_count} of {count}" if count > 1 else ""))
        spec = config.model
        folder = Path(tempfile.mkdtemp(dir=self._pool.scratch))
        settings = Settings(device=self._capabilities.device, threads=config.threads, mix=config.mix).at(
            config.precision
        )
        load_settings = settings
        if self._capabilities.backends[config.backends[0].name].unavailable:
            # The baseline cannot run, as when the device is missing, so the model is loaded on the CPU.
            load_settings = replace(settings.at("fp32"), device="cpu")
        tuning: TuningStep | None = "verdict" if self._options.verb == "tune" else None
        job = Job(spec, load_settings, folder, held_out=config.precision == "int8", tuning=tuning)
        interpreter = Interpreter(config.threads, libraries=self._libraries.get(spec.name, ()))
        try:
            with (
                self._lock.building(),
                self._pool.start(folder / "load.log", interpreter=interpreter) as worker,
            ):
                shared_folder = shared_with.folder if shared_with else None
                request = LoadModel(job=job, shared_with=shared_folder, onnx_files=config.onnx_files)
                info = worker.call(request, max(self._options.timeout_s, LEAST_TIMEOUT_S))
        except Failure as failure:
            name = spec.name if spec.origin == "live" else spec.file or spec.name
            raise BadInput(f"cannot use {name}: {failure.reason}") from failure
        if refusal := registry.named(info.program.kind).refusals.get(self._options.verb):
            raise BadInput(f"cannot {self._options.verb} {spec.name}: {refusal}")
        if tuning and not info.program.task and config.tolerance is None:
            raise BadInput(
                f"cannot tune {spec.name}: it has no known task, so no reduced precision could be called right; "
                "say what matters with --task, or give --tolerance, which judges the values"
            )
        self._libraries[spec.name] = tuple(info.libraries or ())
        if info.saved_in and config.precision == "fp32" and not config.precision_asked:
            # The weights are in half precision and the user chose no precision, so reload the model in that precision.
            self._load_count -= 1
            return self._load(replace(config, precision=info.saved_in), shared_with)
        if sum(listed.model.name == spec.name for listed in self._options.configs) > 1:
            # The model is loaded several times, so identical snapshots are hard-linked to save disk space.
            self._duplicates.link(job.snapshot_file, files.checksum(job.snapshot_file))
        if config.precision == "fp32" and info.precision != "fp32":  # An ONNX file fixes its own precision.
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
            tuning=tuning,
        )

    def load_build_group(self, configs: Sequence[ModelConfig]) -> list[LoadedModel]:
        """Load models that share their builds. Each build is made from the first model, and serves all the shapes.

        Those include the shapes of the user's examples, so a build may have free axes even without `--dynamic`.
        """
        first = self._load(configs[0], None)
        rest = [self._load(config, first) for config in configs[1:]]
        shapes = tuple(model.info.shapes for model in (first, *rest))
        ranks = {tuple(map(len, call)) for call in shapes}
        if len(ranks) > 1 or len(set(shapes)) < len(shapes):
            cause = "the number of its input tensors changes" if len(ranks) > 1 else "its inputs do not change"
            raise BadInput(f"--dynamic cannot serve {first.spec.name}, since {cause} with the batch, the size or --dim")
        shapes = tuple(dict.fromkeys([*shapes, *(call for model in (first, *rest) for call in model.info.data_shapes)]))
        if first.spec.dynamic and len(shapes) == 1:
            raise BadInput(
                f"--dynamic needs several shapes for {first.spec.name}, and all of its examples have the same shape; "
                "leave it out, or add a list such as --batch 1,6,12"
            )
        first = replace(first, settings=replace(first.settings, shapes=shapes))
        return [
            first,
            *(replace(model, settings=replace(model.settings, shapes=shapes), shared_with=first) for model in rest),
        ]


def _with_tuned_precisions(options: RunOptions, machine: Capabilities) -> RunOptions:
    """Return the options of `tune`, with a config for each reduced precision that at least one backend runs.

    By default those are the precisions that the hardware has, since PyTorch only emulates the others.
    """
    extensions = set(machine.platform.machine.vector_extensions)
    native = [name for name, needed in _HALVES_ON_A_CPU.items() if not extensions.isdisjoint(needed)]
    options = options.on(machine.device, ["int8", *native] if machine.device == "cpu" else _REDUCED_ON_A_GPU)

    def is_run_at(backend: BackendSpec, precision: str | None) -> bool:
        info = machine.backends[backend.name].at(precision)
        declines = any((declined.precision, declined.dynamic) == (precision, False) for declined in info.declined)
        return info.runs and not (info.unavailable or declines or backend.implied)

    configs = tuple(
        config
        for config in options.configs
        if config.precision != "fp32" and any(is_run_at(backend, config.precision) for backend in config.backends)
    )
    if not configs:
        precisions = " or ".join(str(config.precision) for config in options.configs if config.precision != "fp32")
        raise BadInput(
            f"there is nothing to tune, since none of these backends runs in {precisions or 'a reduced precision'} "
            "here; see 'torchderby list', and change --backend or --precision"
        )
    return replace(options, configs=configs)


def survey_machine(options: RunOptions, pool: WorkerPool, progress: Progress) -> Survey:
    """Ask a worker which devices and backends this machine has, and choose the device and the precisions."""
    progress.preparing("finding the backends")
    with MachineLock(options.lock, progress, pool.wait_until_idle).building():
        machine = capabilities.describe_machine(
            pool, options.backends, options.device, options.options, progress.waiting
        )
        if any(info.libraries or info.reads != "module" for info in machine.backends.values() if not info.unavailable):
            # Dynamo is imported in the background while the models load.
            pool.preload([Interpreter(options.configs[0].threads, libraries=(DYNAMO,))])
    warnings = []
    if options.device is None:
        capabilities.require_no_unusable_gpu(machine.platform.torch)
        warnings = capabilities.unused_gpu_warnings(machine.platform.torch)
    # The memory limit does not apply to the worker above, since that worker imported every compiler.
    pool.memory_limit_mb = options.memory_limit_mb
    options = _with_tuned_precisions(options, machine) if options.verb == "tune" else options.on(machine.device)
    precisions = {name: info.file_precision for name, info in machine.backends.items() if info.file_precision}
    return Survey(replace(options, configs=with_onnx_precisions(precisions, options.configs)), machine, warnings)


def load_models(survey: Survey, pool: WorkerPool, progress: Progress) -> LoadedPlan:
    """Load each model in a worker of its own, and return the plan with every model's cases."""
    options = survey.options
    build_groups: dict[object, list[ModelConfig]] = {}
    for config in sorted(options.configs, key=lambda config: not config.has_build_shape):
        build_groups.setdefault(config.build_group, []).append(config)
    loader = _Loader(survey, pool, progress)
    loaded: dict[str, LoadedModel] = {}  # by the config's title, since loading may change a title's precision
    refusals: dict[str, BadInput] = {}  # by the model's name
    for configs in build_groups.values():
        if configs[0].model.name in refusals:
            continue
        try:
            loaded |= zip((config.title for config in configs), loader.load_build_group(configs), strict=True)
        except BadInput as error:  # The other models are still loaded, so that the user learns of every fault at once.
            refusals[configs[0].model.name] = error
    if len(refusals) > 1:
        causes = " ".join(f"({number}) {str(error).rstrip('.')}." for number, error in enumerate(refusals.values(), 1))
        raise BadInput(f"{len(refusals)} models cannot be used, so none was run: {causes}")
    if refusals:
        raise next(iter(refusals.values()))
    # An int8 file is one model, even if both fp32 and int8 were asked for.
    models = {loaded[config.title].title: loaded[config.title] for config in options.configs}
    cases_by_model = {model: cases.cases_of(model, survey.capabilities) for model in models.values()}
    return LoadedPlan(options, survey.capabilities, survey.warnings, cases_by_model)
