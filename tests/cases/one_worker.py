"""Every stage of every case in one process. The command starts ten for each, which would take minutes longer."""

import json
import sys
import tempfile
from pathlib import Path

import torch

from harness.core.errors import one_line
from harness.runner.heat import INPUTS
from harness.worker.service import Service

ROOT = Path(sys.argv[1])
service = Service(lambda stage: None)


def folder():
    return tempfile.mkdtemp(dir=ROOT)


def as_new():
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


def check(name):
    for module in [key for key in sys.modules if key.startswith("_torchderby_")]:
        del sys.modules[module]
    spec = {
        "name": name,
        "kind": "script",
        "target": "build",
        "file": str(Path(__file__).parent / "models" / f"{name}.py"),
    }
    job = {
        "spec": spec,
        "settings": {"device": "cpu", "threads": 1, "shapes": []},
        "folder": folder(),
        "held_out": False,
    }
    notes = service.take_in(job)["notes"]
    service.reference(job, reference := folder(), INPUTS, None)
    for backend in ("eager", "inductor", "onnxruntime", "tvm"):
        export = folder() if backend in ("onnxruntime", "tvm") else None
        try:
            as_new()
            if export:
                service.export(job, "onnx", export)
            service.build(job, backend, export, built := folder())
            as_new()
            service.load(job, backend, None, export, built, reference, 0.0)
            verified = service.verify()
            yield backend, verified["row"] | {"note": " ".join(notes + verified["notes"])}
        except Exception as error:
            yield backend, {"status": "failed", "reason": one_line(error)}


(ROOT / "rows.json").write_text(json.dumps({name: dict(check(name)) for name in sys.argv[2:]}))
