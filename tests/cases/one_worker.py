"""Every stage of every case in one process. The command starts ten for each, which would take minutes longer."""

import json
import sys
import tempfile
from dataclasses import asdict, replace
from pathlib import Path

import torch
import torch._inductor.config

from harness import Settings
from harness.backends import registry
from harness.core import protocol
from harness.core.errors import one_line
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.runner.planning.cases import INPUTS
from harness.worker.service import Service

ROOT = Path(sys.argv[1])
call = Service(lambda stage: None).answer


def folder():
    return Path(tempfile.mkdtemp(dir=ROOT))


def as_new():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def verdict(job, reference, backend):
    export, build = folder() if backend in ("onnxruntime", "tvm") else None, folder()
    as_new()
    torch._inductor.config.freezing = torch._inductor.config.cpp_wrapper = False
    if export:
        call(protocol.Export(job=job, folder=export, form="onnx", dynamic_int8=False))
    call(protocol.Build(job=job, folder=build, backend=backend, export=export, integers=False, reference=None))
    as_new()
    source = protocol.BackendSource(name=backend, file=None)
    call(protocol.LoadBackend(job=job, backend=source, reference=reference, export=export, build=build))
    return call(protocol.Verify()).verdict


def check(name):
    for module in [key for key in sys.modules if key.startswith("_torchderby_")]:
        del sys.modules[module]
    spec = ModelSpec(name, "script", "build", str(Path(__file__).parent / "models" / f"{name}.py"))
    job, reference = Job(spec, Settings(device="cpu", threads=1), folder(), held_out=False), folder()
    info = call(protocol.LoadModel(job=job, shared_with=None))
    job, notes = replace(job, program=info.program), info.notes
    call(protocol.BuildReference(job=job, folder=reference, inputs=INPUTS, tolerance=None, int8_budget=None))
    for backend in ("eager", "inductor", "onnxruntime", "tvm"):
        first, *_, plain = registry.create(backend).recipes(job.settings)
        for recipe in (first, plain):
            try:
                found = verdict(replace(job, settings=replace(job.settings, recipe=recipe)), reference, backend)
                row = asdict(found) | {
                    "note": " ".join(note.text for note in (*notes, *found.notes)),
                    "recipe": list(recipe),
                }
            except Exception as error:
                row = {"status": "failed", "reason": one_line(error)}
            if row["status"] == "ok":
                break
        yield backend, row


(ROOT / "rows.json").write_text(json.dumps({name: dict(check(name)) for name in sys.argv[2:]}))
