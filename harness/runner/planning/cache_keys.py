"""Compute cache keys. A key is a hash of everything that affects a reference, an export, a build or a status."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.core import digest
from harness.core.manifest import Platform, as_json
from harness.core.paths import ROOT
from harness.runner.options.backend_spec import names_a_file
from harness.runner.planning.cases import Case, LoadedModel

# The packages whose code affects what a cache entry holds. A plug-in's code is hashed in its `BackendInfo.digest`.
_HASHED_PACKAGES = ("core", "data", "backends", "deploy", "models", "programs", "verify", "worker")


def environment(platform: Platform) -> str:
    """Return a hash of the platform and of torchderby's own code, which is part of every key."""
    code = digest.of_sources(ROOT / "harness" / package for package in _HASHED_PACKAGES)
    # `platform.gpu` is left out, since it holds settings such as the power limit, on which no build depends.
    return digest.of(as_json(replace(platform, gpu=None)), code)


def _key(step: str, model: LoadedModel, *extra_parts: Any) -> str:
    """Return the key "STEP-HASH", where the hash covers the model, its settings, its environment and `extra_parts`."""
    program = model.info.program
    parts = [
        model.environment,
        model.info.cache_digest,
        program.kind,
        program.cache_parts,
        [output.path for output in program.outputs if not output.counts],
        asdict(model.settings),
        *extra_parts,
    ]
    if model.settings.precision == "int8":
        parts.append({"calibrated_on": model.info.data_digest})
    return f"{step}-{digest.of(*parts)}"


def reference(model: LoadedModel) -> str:
    """Return the key of the model's reference outputs."""
    model = model.judged_as
    config = model.config
    if kind := model.kind.verified_as:
        model = replace(model, info=replace(model.info, program=replace(model.info.program, kind=kind, cache_parts={})))
    verification_options = model.inputs, config.tolerance, config.int8_budget, model.info.program.task
    return _key("reference", model, *verification_options, model.info.data_digest, model.job({}).held_out, model.tuning)


def export(case: Case) -> str:
    """Return the key of the export that the case's backend reads. Backends that share an export share its key."""
    content = case.info.digest if case.source.onnx_file else case.dynamic_int8
    return _key(case.info.reads, case.model.built_as, content, case.plain_export)


def build(case: Case) -> str:
    """Return the key of the case's build with its current recipe."""
    model, info = case.model.built_as, case.info
    files = [digest.of_sources([Path(value)]) for name, value in case.options.items() if names_a_file(name)]
    inputs = reference(model) if case.build_needs_reference else None
    options = case.options, case.recipe, case.plain_export
    return _key("build", model, case.backend.variant, info.version, info.digest, options, files, inputs)


def status(case: Case, surroundings: str) -> str:
    """Return the key of the case's status. `surroundings` hashes the machine's set-up, on which kernels may depend."""
    model = case.model
    spec = replace(model.spec, file=None)  # The file's content is in every key, and a module's file is temporary.
    return _key("status", model, reference(model), build(case), repr(spec), case.row.case, surroundings)
