"""Finds what differs between two runs apart from their results: hardware, versions, settings, models and inputs."""

import re
from collections.abc import Iterator
from typing import TypedDict

from harness.core.manifest import GpuSettings, PlannedModel
from harness.core.rows import RACES
from harness.results.runs import Run

# If any of these versions changes, eager's own speed may change, so eager cannot serve as a control.
_AFFECT_EAGER = ("torch", "torch commit", "cuda", "cudnn", "driver", "torchvision", "python")
_COMPILERS = r"torch|torchvision|(pytorch-)?triton|onnx|onnxscript|onnxruntime(-gpu)?|apache-tvm|tensorrt"

Titles = tuple[str, str]  # a model's title in the old run and in the new run


class VersionChange(TypedDict):
    """A package's version in the old and the new run, as `compare --json` prints it. None means absent."""

    old: str | None
    new: str | None


def _gpu(run: Run) -> GpuSettings | None:
    """Return the settings of the GPU, or None if the run used no GPU or did not record its settings."""
    return None if run.manifest.plan.device == "cpu" else run.manifest.gpu


def _versions(run: Run) -> dict[str, str]:
    """Return the versions of the run's packages, Python, torch's commit and the GPU's software, keyed by name.

    A backend is listed as "backend NAME", but only if no package has the same version number.
    """
    manifest = run.manifest
    torch = manifest.torch
    by_name: dict[str, str | int | None] = dict(manifest.packages)
    package_versions = {version.partition("+")[0] for version in manifest.packages.values()}
    for backend in manifest.plan.backends:
        if backend.version and backend.version.partition("+")[0] not in package_versions and not backend.is_script:
            by_name[f"backend {backend.name}"] = backend.version
    by_name |= {"python": manifest.machine.python, "torch commit": torch.commit, "cuda": torch.cuda}
    if gpu := _gpu(run):
        by_name |= {"cudnn": torch.cudnn, "driver": gpu.driver}
    return {name: str(version) for name, version in by_name.items() if version}


def _is_compiler(name: str) -> bool:
    return bool(re.fullmatch(_COMPILERS, name)) or name.startswith(("backend ", "torch "))


def compilers(run: Run) -> dict[str, str]:
    """Return the versions of the compilers and of the packages that belong with them, such as torch and ONNX."""
    return {name: version for name, version in _versions(run).items() if _is_compiler(name)}


def versions(old: Run, new: Run) -> dict[str, VersionChange]:
    """Return the versions that differ between the runs, with the compilers first."""
    before, after = _versions(old), _versions(new)
    names = sorted(before.keys() | after.keys(), key=lambda name: (not _is_compiler(name), name))
    return {
        name: {"old": before.get(name), "new": after.get(name)} for name in names if before.get(name) != after.get(name)
    }


def hardware(old: Run, new: Run) -> str | None:
    """Describe how the hardware differs between the runs, or return None if it is the same."""
    before, after = old.manifest.machine, new.manifest.machine
    pairs: dict[str, tuple[object, object]] = {
        "CPU": (before.cpu, after.cpu),
        "usable CPUs": (before.cpus, after.cpus),
        "GPU": (before.gpu or "none", after.gpu or "none"),
        "architecture": (before.architecture, after.architecture),
    }
    old_gpu, new_gpu = _gpu(old), _gpu(new)
    if old_gpu and new_gpu:
        pairs["GPU power limit in W"] = old_gpu.power_limit_w, new_gpu.power_limit_w
        pairs["GPU clock in MHz"] = old_gpu.max_sm_mhz, new_gpu.max_sm_mhz
        pairs["MIG"] = old_gpu.mig, new_gpu.mig
    if differing := [
        f"{label} {old_value} → {new_value}"
        for label, (old_value, new_value) in pairs.items()
        if old_value != new_value
    ]:
        return ", ".join(differing)
    if (before.name, before.vector_extensions) != (after.name, after.vector_extensions):
        return f"{before.name} → {after.name}"
    return None


def untimed(run: Run) -> str | None:
    """Return a phrase such as "a quick run" if this run's times cannot be compared, and otherwise None."""
    if run.manifest.kind not in RACES:
        return f"a {run.manifest.kind} run"
    if run.manifest.plan.quick:
        return "a quick run"
    return None if run.manifest.finished else "an unfinished run"


def control_of(run: Run) -> str:
    """Return a text that identifies the run's control workload. Runs timed the same work only if their texts match."""
    manifest = run.manifest
    python = manifest.machine.python.rpartition(".")[0]
    return f"version {manifest.plan.yardstick} on NumPy {manifest.packages.get('numpy')}, Python {python}"


def _models(old: Run, new: Run, titles: Titles) -> tuple[PlannedModel, PlannedModel] | None:
    """Return the model's entry in the plan of each run, or None unless both runs recorded the model's digest."""
    before, after = old.manifest.plan.model(titles[0]), new.manifest.plan.model(titles[1])
    return (before, after) if before and after and before.digest and after.digest else None


def input_shapes(old: Run, new: Run, titles: Titles) -> str | None:
    """Describe how the types and shapes of the model's inputs differ, or return None if no difference is known."""
    models = _models(old, new, titles)
    if models is None or models[0].inputs == models[1].inputs:
        return None
    return " → ".join(", ".join(model.inputs or ()) for model in models)


def why_eager_may_differ(old: Run, new: Run, titles: Titles) -> str | None:
    """Return why eager may have done different work on this model in the two runs, or None if nothing suggests so."""
    differing = versions(old, new)
    if changed := [name for name in _AFFECT_EAGER if name in differing]:
        return f"{changed[0].removesuffix(' commit')} changed"
    model = new.manifest.plan.model(titles[1])
    if model and model.kind == "onnx":
        return "it cannot run an ONNX file"
    if (models := _models(old, new, titles)) is None:
        return "one of the runs does not record what the model was"
    before, after = models
    if before.digest != after.digest:
        return "the model changed"
    return "the inputs changed" if before.inputs_digest != after.inputs_digest else None


def _model_warnings(old: Run, new: Run, title: str) -> Iterator[str]:
    """Yield a warning if the model's inputs differ between the runs, and another if the model itself differs."""
    if (models := _models(old, new, (title, title))) is None:
        return
    before, after = models
    if shapes := input_shapes(old, new, (title, title)):
        yield f"{title}: the inputs differ ({shapes}), so times get no verdict."
    elif before.inputs_digest != after.inputs_digest:
        yield f"{title}: the inputs have different values, which matters if the model's work depends on them."
    if before.digest != after.digest:
        yield f"{title}: the model's source or weights differ, so a change may come from the model itself."


def warnings(old: Run, new: Run) -> Iterator[str]:
    """Yield a warning for each difference between the runs that limits the comparison or could explain a change."""
    for run in {old.id: old, new.id: new}.values():
        if why := untimed(run):
            yield f"{run.id} is {why}, so the runs are compared by status only."
    if differing := hardware(old, new):
        yield f"The hardware differs ({differing}), so times get no verdict."
    before, after = old.manifest.plan, new.manifest.plan
    if {row.case for row in old.rows}.isdisjoint(row.case for row in new.rows):
        settings = {
            "threads": (before.threads, after.threads),
            "device": (before.device, after.device),
            "precision": (before.precision, after.precision),
        }
        for setting, (old_value, new_value) in settings.items():
            if old_value != new_value:
                yield f"The runs differ in {setting} ({old_value} → {new_value}), so they have no case in common."
    if before.tolerance != after.tolerance:
        tolerances = f"{before.tolerance or 'none'} → {after.tolerance or 'none'}"
        yield f"The runs differ in --tolerance ({tolerances}), which can change a status."
    for model in after.models:
        yield from _model_warnings(old, new, model.title)
