"""Copy a stored run's build from the cache into a folder that runs without torchderby."""

import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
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
from harness.deploy import bundle, data_search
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

_DRAFT = re.compile(r"\.saving-[0-9a-f]{8}")


@dataclass(frozen=True)
class Saved:
    """The result of `save`: the row that was saved, and the folder with the names of its files."""

    row: Row
    folder: Path
    files: list[str]
    usage: str  # a sentence on how to use the folder, in which {folder} stands for its path


def _find_model(run: Run, name: str) -> PlannedModel:
    """Return the model of the run that `name` refers to, or raise `BadInput` unless exactly one matches.

    `name` is the model's full title, or its name or file. It may be followed by enough of the title's comma-separated
    parts to make it unique. The shapes that share a `--dynamic` build count as one model.
    """
    models = run.manifest.plan.models
    matches = [model for model in models if model.title == name]
    base_name, *parts = name.split(", ")
    matches = matches or [model for model in models if name in (model.name, model.file)]
    matches = matches or [
        model for model in models if base_name in (model.name, model.file) and {*parts} <= {*model.title.split(", ")}
    ]
    titles = {model.title for model in matches}
    builds = {(row.model, row.dynamic, row.group_precision, row.threads) for row in run.rows if row.title in titles}
    if len(builds) == 1 and next(iter(builds))[1]:
        matches = matches[:1]
    if len(matches) != 1:
        choices = ", ".join(repr(model.title) for model in matches or models)
        raise BadInput(
            f"{run.id} has {'several models that match' if matches else 'no model'} {name!r}: name one of {choices}"
        )
    return matches[0]


def _find_row(run: Run, model: PlannedModel, argument: str) -> tuple[Row, BackendSpec]:
    """Return the model's row on the backend that `argument` names, and that backend. The row's status must be `ok`."""
    rows = {row.backend: row for row in run.rows if row.title == model.title and not row.stands_in_for}
    if refusal := next(filter(None, (registry.named(row.program).refusals.get("save") for row in rows.values())), None):
        raise BadInput(f"{model.title} cannot be saved: {refusal}")
    scripts = [planned.name for planned in run.manifest.plan.backends if planned.is_script]
    if argument.lower().endswith(".onnx"):
        raise BadInput(f"{argument} is your own file, and can be deployed as it is; name another backend")
    if argument in scripts or argument.lower().endswith(".py"):
        raise BadInput(f"{argument} cannot be saved: a FILE.py backend writes no build to save; name another backend")
    if "@" in argument and argument in rows and not Path(argument.partition("@")[2]).exists():
        raise BadInput(
            f"{argument} ran in another Python; give the path to that Python, as in {argument.partition('@')[0]}@PATH"
        )
    backend = backend_spec.parse(argument)
    if (row := rows.get(backend.name)) is None:
        choices = f"name one of {', '.join(rows)}" if rows else "no backend did"
        raise BadInput(f"{backend.name} did not run {model.title} in {run.id}; {choices}")
    if row.status != "ok":
        raise BadInput(f"{row.title} on {row.backend} is {row.status}, and only an ok row can be saved: {row.reason}")
    return row, backend


def _deployment(info: DeploymentInfo, row: Row) -> Deployment:
    """Return the backend's `Deployment`, or raise `BadInput` if the backend cannot be saved for this row."""
    if info.deployment is None:
        raise BadInput(
            f"{row.backend} cannot be saved: it declares no runtime in Backend.deployment; name another backend"
        )
    if refusal := registry.named(row.program).save_refusals.get(info.reads):
        raise BadInput(f"{row.backend} cannot be saved: {refusal}")
    return info.deployment


def reason_not_to_deploy(run: Run, model: PlannedModel, row: Row) -> str | None:
    """Return why the row's build should not be deployed and what to do about it, or None if there is no reason."""
    if model.weights == SYNTHETIC:
        return "has synthetic weights, so its answers mean nothing; run it with --weights"
    if run.manifest.plan.quick:
        return (
            "comes from a --quick run, which may shrink the model's input and proves no speed; run it without --quick"
        )
    build_of = attrgetter("model", "backend", "precision", "threads")
    shape_rows = [shape_row for shape_row in run.rows if row.dynamic and build_of(shape_row) == build_of(row)]
    if faulty := next((shape_row for shape_row in shape_rows if shape_row.status != "ok"), None):
        return f"shares its build with the shape {faulty.title}, where it is {faulty.status}; run it without --dynamic"
    recipes_of = attrgetter("recipe", "export_recipe")
    if rebuilt := next((shape_row for shape_row in shape_rows if recipes_of(shape_row) != recipes_of(row)), None):
        return f"uses another recipe than {rebuilt.title}, so the two share no build; run it without --dynamic"
    return None


def _cached_folder(cache: Path, key: str | None, row: Row) -> Path:
    """Return the folder of the cache entry with this key, or raise `BadInput` if the cache lacks it."""
    entry = Cache(cache).find(key, thorough=True) if key and re.fullmatch(r"\w+-\w+", key) else None
    if entry is None:
        raise BadInput(f"{cache} does not hold {row.title} on {row.backend}; give the run's --cache, or run it again")
    return entry.folder


def _read_bundle(reference: Path, row: Row, deployment: Deployment) -> bundle.Bundle:
    """Read the bundle that is cached with the reference. Raise `BadInput` if it is missing or refuses to be saved."""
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
    return RuntimeError(f"the copy of {row.title} on {row.backend} failed its check, so nothing was saved: {reason}")


def _verify(
    worker: Worker, folder: Path, reference: Path, artefact: Path | None, row: Row, backend: BackendSpec
) -> None:
    """Have the worker check the assembled folder against the reference, and raise `RuntimeError` if it fails."""
    recipe = recipes.parse(row.recipe)
    settings = Settings(
        device=row.device, threads=row.threads, precision=row.precision, options=row.options, recipe=recipe
    )
    request = VerifyBundle(
        folder=folder,
        reference=reference,
        artefact=artefact,
        backend=backend.variant,
        settings=settings,
        program=row.program,
    )
    try:
        fault = worker.call(request, DEFAULT_TIMEOUT_S).fault
    except Failure as failure:
        raise _not_saved(row, failure.reason) from failure
    if fault:
        raise _not_saved(row, fault)


def _require_no_user_data(folder: Path, packed: bundle.Bundle, row: Row) -> None:
    """Raise `BadInput` if the module or the backend has put values of the user's first example into the folder."""
    if file := data_search.file_with(folder, list(map(bytes.fromhex, packed.excerpts))):
        raise BadInput(
            f"{row.title} on {row.backend} was not saved, since {file} would hold values from your data; make sure "
            "that the model and the backend do not keep their inputs, or run it on other examples"
        )


def _describe(worker: Worker, row: Row, backend: BackendSpec) -> DeploymentInfo:
    """Ask the worker how the backend is deployed."""
    try:
        return worker.call(
            DescribeDeployment(backend=backend.variant, device=row.device, precision=row.precision), DEFAULT_TIMEOUT_S
        )
    except Failure as failure:
        raise RuntimeError(f"{row.backend} cannot be loaded, so nothing was saved: {failure.reason}") from failure


def is_free(folder: Path) -> bool:
    """Return whether the folder is new, or holds nothing but what a killed `save` left there."""
    return all(_DRAFT.fullmatch(path.name) for path in folder.iterdir()) if folder.is_dir() else not folder.exists()


@contextmanager
def _draft_in(folder: Path) -> Iterator[Path]:
    """Yield the path of a hidden folder to write into. If the block succeeds, move its content up into `folder`."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    for stale in [path for path in folder.iterdir() if _DRAFT.fullmatch(path.name)]:
        shutil.rmtree(stale)
    draft = folder / f".saving-{secrets.token_hex(4)}"
    try:
        yield draft
        for path in list(draft.iterdir()):
            path.rename(folder / path.name)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
        if is_new and not any(folder.iterdir()):
            folder.rmdir()


def save(run: Run, model_name: str, backend_name: str, folder: Path, cache: Path, force: bool) -> Saved:
    """Save one model's build for one backend into `folder`, which must be new or empty.

    The files are assembled in a temporary folder, and are moved into `folder` only after a worker has verified them.
    """
    if len(run.parts) > 1:
        raise BadInput(f"{run.id} ran on several platforms: name one of {', '.join(part.id for part in run.parts)}")
    model = _find_model(run, model_name)
    row, backend = _find_row(run, model, backend_name)
    if not is_free(folder):
        raise BadInput(f"{folder} is not empty, and nothing is overwritten; name a new folder")
    with WorkerPool(row.threads, cache=cache, gpu_index=run.manifest.plan.gpu_index) as pool:
        if backend.version:
            with pool.start(pool.scratch / "packages.log") as worker:
                python = environments.python_of(pool, worker, backend, row.device, Progress().waiting)
            backend = replace(backend, python=python)
        worker = pool.start(pool.scratch / "save.log", interpreter=Interpreter(row.threads, backend.python))
        info = _describe(worker, row, backend)
        deployment = _deployment(info, row)
        if not force and (reason := reason_not_to_deploy(run, model, row)):
            raise BadInput(f"{row.title} on {row.backend} {reason}, or pass --force to save it as it is")
        if row.scope is None:
            raise BadInput(
                f"{row.title} on {row.backend} comes from a version of torchderby that did not record which inputs "
                "a build is verified for; run it again"
            )

        reference = _cached_folder(cache, model.cache.reference if model.cache else None, row)
        build_keys = model.cache.builds if model.cache else {}
        artefact = _cached_folder(cache, build_keys.get(row.backend), row) if info.builds or row.parts else None
        packed = _read_bundle(reference, row, deployment)
        versions = run.manifest.packages
        if backend.python:
            versions = folders.in_other_python(versions, deployment.packages, row.version)

        with _draft_in(folder) as draft:
            usage = registry.named(row.program).assemble(
                draft, row, deployment, bundle.folder_in(reference), artefact, versions
            )
            with worker:  # The worker must have stopped before the draft is moved or deleted.
                _verify(worker, draft, reference, artefact, row, backend)
            _require_no_user_data(draft, packed, row)
    return Saved(row, folder, sorted(path.name for path in folder.iterdir()), usage)
