"""Take a stored run's artefact out of the cache, into a folder that runs without torchderby."""

import re
import secrets
import shutil
from dataclasses import dataclass, replace
from operator import attrgetter
from pathlib import Path

from harness.core import recipes
from harness.core.backend import Deployment, Settings
from harness.core.errors import BadInput, Failure
from harness.core.manifest import PlannedModel
from harness.core.model_spec import SYNTHETIC
from harness.core.protocol import DeploymentInfo, DescribeDeployment, VerifyBundle
from harness.core.rows import Row
from harness.deploy import bundle
from harness.deploy import folder as folders
from harness.programs import registry
from harness.results.cache import Cache
from harness.results.runs import Run
from harness.runner.options import backend_spec
from harness.runner.options.backend_spec import BackendSpec
from harness.runner.options.run_options import DEFAULT_TIMEOUT_S
from harness.runner.processes import environments
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import Worker, WorkerPool
from harness.runner.progress import Progress


@dataclass(frozen=True)
class Saved:
    row: Row
    folder: Path
    files: list[str]
    operand: str | None  # as in `Bundle`


def _model(run: Run, name: str) -> PlannedModel:
    """By its title, or by its name with enough of the title's other parts. The shapes of a dynamic build are one."""
    models = run.manifest.plan.models
    found = [one for one in models if one.title == name]
    first, *parts = name.split(", ")
    found = found or [one for one in models if name in (one.name, one.file)]
    found = found or [one for one in models if first in (one.name, one.file) and {*parts} <= {*one.title.split(", ")}]
    titles = {one.title for one in found}
    builds = {(row.model, row.dynamic, row.heat_precision, row.threads) for row in run.rows if row.title in titles}
    if len(builds) == 1 and next(iter(builds))[1]:
        found = found[:1]
    if len(found) != 1:
        choices = ", ".join(repr(one.title) for one in found or models)
        raise BadInput(f"{run.id} has {'several' if found else 'no model'} {name!r}: name one of {choices}")
    return found[0]


def _row(run: Run, model: PlannedModel, argument: str) -> tuple[Row, BackendSpec]:
    rows = {row.backend: row for row in run.rows if row.title == model.title}
    scripts = [one.name for one in run.manifest.plan.backends if one.is_script]
    if argument.lower().endswith(".onnx"):
        raise BadInput(f"{argument} is your own file, and can be deployed as it is; name another backend")
    if argument in scripts or argument.lower().endswith(".py"):
        raise BadInput(f"{argument} cannot be saved: a FILE.py backend writes no build to save; name another backend")
    if "@" in argument and argument in rows and not Path(argument.partition("@")[2]).exists():
        raise BadInput(f"give {argument} with its Python, as the run did: {argument.partition('@')[0]}@PATH")
    backend = backend_spec.parse(argument)
    if (row := rows.get(backend.name)) is None:
        raise BadInput(f"{backend.name} did not run {model.title} in {run.id}; {', '.join(rows) or 'none'} did")
    if row.status != "ok":
        raise BadInput(f"{row.title} on {row.backend} is {row.status}, and only what is ok is saved: {row.reason}")
    return row, backend


def _deployment(info: DeploymentInfo, row: Row) -> Deployment:
    if info.deployment is None:
        raise BadInput(
            f"{row.backend} cannot be saved: it declares no runtime in Backend.deployment; name another backend"
        )
    if refusal := registry.named(row.program).save_refusals.get(info.reads):
        raise BadInput(f"{row.backend} cannot be saved: {refusal}")
    return info.deployment


def _reason_not_to_deploy(run: Run, model: PlannedModel, row: Row) -> str | None:
    """With what to do about it."""
    if model.weights == SYNTHETIC:
        return "has synthetic weights, so its answers mean nothing; run it with --weights"
    if run.manifest.plan.quick:
        return (
            "comes from a --quick run, which may shrink the model's input and proves no speed; run it without --quick"
        )
    build = attrgetter("model", "backend", "precision", "threads")
    shapes = [other for other in run.rows if row.dynamic and build(other) == build(row)]
    if bad := next((other for other in shapes if other.status != "ok"), None):
        return f"is one build with {bad.title}, where it is {bad.status}; run it without --dynamic"
    made_by = attrgetter("recipe", "export_recipe")
    if rebuilt := next((other for other in shapes if made_by(other) != made_by(row)), None):
        return f"has another recipe than {rebuilt.title}, so no one build serves both; run it without --dynamic"
    return None


def _cached(cache: Path, key: str | None, row: Row) -> Path:
    entry = Cache(cache).find(key, thorough=True) if key and re.fullmatch(r"\w+-\w+", key) else None
    if entry is None:
        raise BadInput(f"{cache} does not hold {row.title} on {row.backend}; give the run's --cache, or run it again")
    return entry.folder


def _bundle(reference: Path, row: Row, deployment: Deployment) -> bundle.Bundle:
    folder = bundle.folder_in(reference)
    packed = bundle.Bundle.read(folder) if folder.is_dir() else None
    if packed is None or packed.program is None:
        raise BadInput(f"{row.title} was cached by another version of torchderby; run it again")
    refusal = packed.refusal
    if deployment.loads_module and not refusal:
        refusal = packed.module_refusal
    if refusal:
        raise BadInput(f"{row.title} on {row.backend} cannot be saved: {refusal}")
    return packed


def _not_saved(row: Row, reason: str) -> RuntimeError:
    return RuntimeError(f"the copy of {row.title} on {row.backend} did not pass, so nothing was saved: {reason}")


def _verify(
    worker: Worker, folder: Path, reference: Path, artefact: Path | None, row: Row, backend: BackendSpec
) -> None:
    recipe = recipes.parse(row.recipe)
    settings = Settings(
        device=row.device, threads=row.threads, precision=row.precision, options=row.options, recipe=recipe
    )
    request = VerifyBundle(
        folder=folder, reference=reference, artefact=artefact, backend=backend.variant, settings=settings
    )
    try:
        fault = worker.call(request, DEFAULT_TIMEOUT_S).fault
    except Failure as failure:
        raise _not_saved(row, failure.reason) from failure
    if fault:
        raise _not_saved(row, fault)


def _describe(worker: Worker, row: Row, backend: BackendSpec) -> DeploymentInfo:
    try:
        return worker.call(
            DescribeDeployment(backend=backend.variant, device=row.device, precision=row.precision), DEFAULT_TIMEOUT_S
        )
    except Failure as failure:
        raise RuntimeError(f"{row.backend} cannot be loaded, so nothing was saved: {failure.reason}") from failure


def save(run: Run, model_name: str, backend_name: str, folder: Path, cache: Path, force: bool) -> Saved:
    """The folder is assembled under another name, and gets its files only once a worker has verified them."""
    if len(run.parts) > 1:
        raise BadInput(f"{run.id} ran on several platforms: name one of {', '.join(part.id for part in run.parts)}")
    model = _model(run, model_name)
    row, backend = _row(run, model, backend_name)
    if folder.is_dir() and any(folder.iterdir()):
        raise BadInput(f"{folder} is not empty, and nothing is overwritten; name a new folder")
    with WorkerPool(row.threads, cache=cache, gpu_index=run.manifest.plan.gpu_index) as pool:
        if backend.version:
            with pool.start(pool.scratch / "packages.log") as worker:
                python = environments.python_of(pool, worker, backend, row.device, Progress().waiting)
            backend = replace(backend, python=python)
        worker = pool.start(pool.scratch / "save.log", interpreter=Interpreter(row.threads, backend.python))
        info = _describe(worker, row, backend)
        deployment = _deployment(info, row)
        if not force and (reason := _reason_not_to_deploy(run, model, row)):
            raise BadInput(f"{row.title} on {row.backend} {reason}, or pass --force to save it as it is")

        reference = _cached(cache, model.cache.reference if model.cache else None, row)
        build_keys = model.cache.builds if model.cache else {}
        artefact = _cached(cache, build_keys.get(row.backend), row) if info.builds else None
        packed = _bundle(reference, row, deployment)
        versions = run.manifest.packages
        if backend.python:
            versions = folders.in_other_python(versions, deployment.packages, row.version)

        draft = (folder if folder.is_dir() else folder.parent) / f".saving-{secrets.token_hex(4)}"
        try:
            folders.assemble(draft, row, deployment, bundle.folder_in(reference), artefact, versions)
            with worker:  # it must have stopped before the draft is moved or deleted
                _verify(worker, draft, reference, artefact, row, backend)
            folder.mkdir(exist_ok=True)
            for path in list(draft.iterdir()):
                path.rename(folder / path.name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return Saved(row, folder, sorted(path.name for path in folder.iterdir()), packed.operand)
