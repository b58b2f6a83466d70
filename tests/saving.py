"""Build and save a loaded model in this process, without a worker."""

import dataclasses
from types import SimpleNamespace

from harness.backends import registry
from harness.core import protocol
from harness.core.rows import Row
from harness.deploy import bundle, folder
from harness.runner.preparing.backend_process import Artefacts
from harness.runner.preparing.scopes import scope_of
from harness.worker.service import Service


def save_in_process(job, info, name, root):
    """Save the job's model for the backend with this name, in new folders under `root`. Return the saved folder."""
    settings, precision = job.settings, job.settings.precision
    reference, export, build, saved = (root / part for part in ("reference", "export", "build", "saved"))
    for made in (reference, export, build):
        made.mkdir()
    answer = Service(lambda stage: None).answer
    answer(protocol.BuildReference(job=job, folder=reference, inputs=2, tolerance=None, int8_budget=None))
    backend = registry.create(name)
    if backend.reads == "module":
        export = None
    else:
        answer(protocol.Export(job=job, folder=export, form=backend.reads, dynamic_int8=False))
    answer(protocol.Build(job=job, backend=name, folder=build, export=export, reference=reference, integers=False))

    case = SimpleNamespace(model=SimpleNamespace(info=info, settings=settings))
    made = Artefacts(export=export and SimpleNamespace(folder=export), build=SimpleNamespace(folder=build))
    required = {field.name: "" for field in dataclasses.fields(Row) if field.default is dataclasses.MISSING}
    known = {"device": "cpu", "threads": settings.threads, "precision": precision, "scope": scope_of(case, made)}
    folder.assemble(saved, Row(**required | known), backend.deployment("cpu"), bundle.folder_in(reference), build, {})
    check = protocol.VerifyBundle(
        folder=saved,
        reference=reference,
        artefact=build,
        backend=name,
        settings=settings,
        program=info.program.kind,
    )
    assert answer(check).fault is None
    return saved
