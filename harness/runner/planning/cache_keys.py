"""The cache's keys: hashes of all that goes into a reference, an export or a build."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from harness.core import digest
from harness.core.manifest import Platform, as_json
from harness.core.paths import ROOT
from harness.runner.options.backend_spec import names_a_file
from harness.runner.planning.cases import Case, LoadedModel

# Our own code that decides what an entry holds. A plug-in's code is in its `BackendInfo.digest`.
_CODE = ("core", "data", "backends", "deploy", "models", "programs", "verify", "worker")


def environment(platform: Platform) -> str:
    code = digest.of_sources(ROOT / "harness" / package for package in _CODE)
    return digest.of(as_json(replace(platform, gpu=None)), code)  # no build depends on the GPU's power limit


def _key(step: str, model: LoadedModel, *more: Any) -> str:
    program = model.info.program
    parts = [
        model.environment,
        model.info.cache_digest,
        program.kind,
        program.cache_parts,
        asdict(model.settings),
        *more,
    ]
    if model.settings.precision == "int8":
        parts.append({"calibrated_on": model.info.data_digest})
    return f"{step}-{digest.of(*parts)}"


def reference(model: LoadedModel) -> str:
    config = model.config
    asked = model.inputs, config.tolerance, config.int8_budget, model.info.program.task
    return _key("reference", model, *asked, model.info.data_digest)


def export(case: Case) -> str:
    content = case.info.digest if case.source.onnx_file else case.dynamic_int8
    return _key(case.info.reads, case.model.built_as, content, case.plain_export)


def build(case: Case) -> str:
    model, info = case.model.built_as, case.info
    files = [digest.of_sources([Path(value)]) for name, value in case.options.items() if names_a_file(name)]
    inputs = reference(model) if case.needs_integers else None
    options = case.options, case.recipe, case.plain_export
    return _key("build", model, case.backend.variant, info.version, info.digest, options, files, inputs)
