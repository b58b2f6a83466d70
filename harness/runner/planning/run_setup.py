"""What is known of a run once its models are loaded: its plan for run.json, and what to warn of."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from harness.core.errors import BadInput
from harness.core.manifest import CacheKeys, Plan, PlannedBackend, PlannedModel, Setup
from harness.core.model_spec import SYNTHETIC, ModelSpec
from harness.core.notes import Note
from harness.core.rows import CONTROL_VERSION
from harness.models.spec import OPTIONS, ZOOS
from harness.results import privacy
from harness.runner.host import machine
from harness.runner.options.model_config import ModelConfig
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import cache_keys
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.planning.plan import LoadedPlan, Survey
from suites import catalog


def require_options_used(plan: LoadedPlan) -> None:
    """In a suite, an option may be meant for only some of the models."""
    for option in OPTIONS:
        given = [model for model in plan.cases if getattr(model.spec, option) is not None]
        if given and not any(option in model.info.options for model in given):
            names = ", ".join(dict.fromkeys(model.spec.name for model in given))
            raise BadInput(f"--{option.replace('_', '-')} would change nothing in {names}; leave it out")


def private_folders(options: RunOptions) -> list[Path]:
    """The user's folders, whose names are kept out of what is stored."""
    folders = [Path(file).parent for config in options.configs for file in config.files]
    environments = [Path(backend.python).parents[1] for backend in options.backends if backend.python]
    return [options.cache, options.folder, *folders, *environments]


def _weights(spec: ModelSpec) -> str:
    if spec.weights == SYNTHETIC:
        return SYNTHETIC
    return "pretrained" if spec.origin in ZOOS and not (spec.weights or spec.file) else "own"


def _model(model: LoadedModel, cases: Sequence[Case], scrub: privacy.Scrubber) -> PlannedModel:
    spec, info = model.spec, model.info
    cases = [case for case in cases if case.model is model]  # without a baseline in fp32
    synthetic_pictures = spec.has_synthetic_inputs and info.takes_images
    builds = {case.backend.name: cache_keys.build(case) for case in cases if case.info.builds}
    return PlannedModel(
        name=spec.name,
        heat=model.config.heat,
        kind=spec.origin,
        file=scrub(privacy.portable(spec.file)) if spec.file and spec.origin != "live" else None,
        summary=catalog.MODELS[spec.target].summary if spec.origin == "builtin" else None,
        weights=_weights(spec),
        pictures=SYNTHETIC if synthetic_pictures else "own",
        options={option: getattr(spec, option) for option in info.options},
        remarks=list(map(scrub, info.remarks)),
        named_backends=[case.backend.name for case in cases if case.backend.by_name],
        digest=info.digest,
        inputs=info.inputs,
        inputs_digest=info.inputs_digest,
        cache=CacheKeys(reference=cache_keys.reference(model), builds=builds),
    )


def _unloaded(config: ModelConfig) -> PlannedModel:
    spec = config.model
    return PlannedModel(
        name=spec.name, heat=config.heat, kind=spec.origin, file=None, summary=None, weights=_weights(spec)
    )


def _plan(plan: Survey, cases_by_model: Mapping[LoadedModel, Sequence[Case]], scrub: privacy.Scrubber) -> Plan:
    options, installed = plan.options, plan.capabilities.backends
    backends = dict.fromkeys(case.backend.name for cases in cases_by_model.values() for case in cases)
    tolerances = {config.tolerance for config in options.configs}
    models = [_model(model, cases, scrub) for model, cases in cases_by_model.items()]
    configs = [model.config for model in cases_by_model] or options.configs
    return Plan(
        models=models or list(map(_unloaded, configs)),
        backends=[
            PlannedBackend(name=one, version=installed[one].version, note=installed[one].note) for one in backends
        ],
        device=plan.capabilities.device,
        gpu_index=options.gpu_index,
        precision=",".join(dict.fromkeys(str(config.precision) for config in configs)),
        yardstick=CONTROL_VERSION,
        threads=options.threads,
        timeout_s=options.timeout_s,
        quick=options.quick,
        inputs=options.inputs,
        resolve=options.resolve,
        budget_s=options.time_budget_s,
        tolerance=tolerances.pop() if len(tolerances) == 1 else None,
        slowdown=options.backends[-1].slowdown or None,
        max_latency_ms=options.max_latency_ms,
    )


def describe(plan: Survey) -> Setup:
    """Return what run.json says of the run. From a mere `Survey`, it lacks what only loading the models shows."""
    cases_by_model = plan.cases if isinstance(plan, LoadedPlan) else {}
    options, cpus = plan.options, machine.usable_threads()
    scrub = privacy.Scrubber(private_folders(options))
    warnings = [
        warning.about(model.spec.name).changed(scrub) for model in cases_by_model for warning in model.info.warnings
    ]
    if options.timed and options.threads > cpus:
        crowded = f"{options.threads} threads share {cpus} CPUs, which slows some runtimes far more than others."
        warnings.append(Note(crowded))
    return Setup(
        _plan(plan, cases_by_model, scrub),
        plan.capabilities.platform,
        [*map(Note, plan.warnings), *dict.fromkeys(warnings)],
    )
