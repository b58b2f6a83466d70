"""Describe a run for run.json: its plan, its platform and the warnings that are known before any case runs."""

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
    """Raise `BadInput` if a loader option is used by none of the models that it was given for.

    One model that uses the option is enough, since in a suite an option may be meant for only some of the models.
    """
    for option in OPTIONS:
        models = [model for model in plan.cases if getattr(model.spec, option) is not None]
        if models and not any(option in model.info.options for model in models):
            names = ", ".join(dict.fromkeys(model.spec.name for model in models))
            raise BadInput(f"--{option.replace('_', '-')} would change nothing in {names}; leave it out")


def private_folders(options: RunOptions) -> list[Path]:
    """Return the user's folders, whose names must be kept out of the stored run."""
    folders = [Path(file).parent for config in options.configs for file in config.files]
    environments = [Path(backend.python).parents[1] for backend in options.backends if backend.python]
    return [options.cache, options.folder, *folders, *environments]


def _weights(spec: ModelSpec) -> str:
    """Return the stored word for where the model's weights come from: synthetic, pretrained or the user's own."""
    if spec.weights == SYNTHETIC:
        return SYNTHETIC
    return "pretrained" if spec.origin in ZOOS and not (spec.weights or spec.file) else "own"


def _planned_model(model: LoadedModel, cases: Sequence[Case], scrub: privacy.Scrubber) -> PlannedModel:
    """Return what run.json stores of a loaded model."""
    spec, info = model.spec, model.info
    cases = [case for case in cases if case.model is model]  # This leaves out the extra cases in fp32.
    synthetic_images = spec.has_synthetic_inputs and info.takes_images
    builds = {case.backend.name: cache_keys.build(case) for case in cases if case.info.builds}
    return PlannedModel(
        name=spec.name,
        heat=model.config.heat,
        kind=spec.origin,
        file=scrub(privacy.portable(spec.file)) if spec.file and spec.origin != "live" else None,
        summary=catalog.MODELS[spec.target].summary if spec.origin == "builtin" else None,
        weights=_weights(spec),
        pictures=SYNTHETIC if synthetic_images else "own",
        options={option: getattr(spec, option) for option in info.options},
        remarks=list(map(scrub, info.remarks)),
        named_backends=[case.backend.name for case in cases if case.backend.by_name],
        revision=info.revision,
        digest=info.digest,
        inputs=info.inputs,
        inputs_digest=info.inputs_digest,
        cache=CacheKeys(reference=cache_keys.reference(model), builds=builds),
    )


def _unloaded_model(config: ModelConfig) -> PlannedModel:
    """Return what run.json stores of a model that has not been loaded yet."""
    spec = config.model
    return PlannedModel(
        name=spec.name, heat=config.heat, kind=spec.origin, file=None, summary=None, weights=_weights(spec)
    )


def _plan(plan: Survey, cases_by_model: Mapping[LoadedModel, Sequence[Case]], scrub: privacy.Scrubber) -> Plan:
    options = plan.options
    installed = plan.capabilities.backends
    backends = dict.fromkeys(case.backend.name for cases in cases_by_model.values() for case in cases)
    tolerances = {config.tolerance for config in options.configs}
    models = [_planned_model(model, cases, scrub) for model, cases in cases_by_model.items()]
    configs = [model.config for model in cases_by_model] or options.configs
    return Plan(
        models=models or list(map(_unloaded_model, configs)),
        backends=[
            PlannedBackend(name=name, version=installed[name].version, note=installed[name].note) for name in backends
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
    """Return what run.json says of the run. If `plan` is only a `Survey`, the facts that loading gives are left out."""
    cases_by_model = plan.cases if isinstance(plan, LoadedPlan) else {}
    options = plan.options
    cpus = machine.usable_threads()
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
