"""A third party's backend is one file and one entry point. Saving and reproductions are optional."""

import json
import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.fresh]

PLUG_IN = """
from pathlib import Path
import torch
from harness import Backend, Deployment, Runnable

class Call(Runnable):
    def __init__(self, module): self.module = module
    def bind(self, inputs, kwargs): self.inputs = inputs
    def __call__(self): self.result = self.module(*self.inputs)
    def outputs(self): return self.result
    def effective(self): return {}

class Minimal(Backend):
    def version(self): return "1"
    def load(self, source, settings, folder): return Call(source.module)

class Faulty(Minimal):
    def load(self, source, settings, folder):
        if any(isinstance(layer, torch.nn.Mish) for layer in source.module.modules()):
            raise ValueError("cannot lower Mish")
        return Call(source.module)

class Saveable(Minimal):
    def deployment(self, device):
        return Deployment(runtime=Path(__file__).with_name("mine_runtime.py"), packages=["scipy"], loads_module=True)
"""
RUNTIME = """
import torch

def load(folder, device, threads):
    module = torch.load(folder / "model.pt", weights_only=False)
    return lambda inputs: module(*inputs)
"""
MODEL = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.Mish()).eval(), (torch.randn(2, 4),)
"""


@pytest.fixture
def installed(sandbox):
    """The environment variables with which the plug-in is found."""
    entry_points = "".join(f"{name.lower()} = mine:{name}\n" for name in ("Minimal", "Faulty", "Saveable"))
    sandbox.write("site/mine.py", PLUG_IN)
    sandbox.write("site/mine_runtime.py", RUNTIME)
    sandbox.write("site/mine-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: mine\nVersion: 1\n")
    sandbox.write("site/mine-1.dist-info/entry_points.txt", f"[torchderby.backends]\n{entry_points}")
    sandbox.write("net.py", MODEL)
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(sandbox.folder / "site"), os.environ.get("PYTHONPATH")]))}


def test_it_races_and_is_saved_only_if_it_declares_a_runtime(sandbox, installed):
    script = sandbox.write("script.py", "def compile(module, example_inputs): return module")
    _, rows = sandbox.race("check", "net.py", backends=["minimal", "saveable", script], **installed)
    assert {row["status"] for row in rows.values()} == {"ok"}
    for name in ("minimal", "script", "script.py"):
        assert "cannot be saved" in sandbox.call("save", "latest", "net", name, "kept", status=2, **installed)[1]
    assert not (sandbox.folder / "kept").exists()

    sandbox.call("save", "latest", "net", "saveable", "kept", **installed)
    assert json.loads(subprocess.check_output([sys.executable, sandbox.folder / "kept/run.py"])) == {"shapes": [[2, 3]]}
    assert "scipy==" in (sandbox.folder / "kept" / "requirements.txt").read_text()


def test_explain_finds_the_layer_and_says_why_there_is_no_reproduction(sandbox, installed):
    folder, rows = sandbox.race("explain", "net.py", backends=["faulty"], **installed)
    row = rows["net", "faulty"]
    assert (row["status"], row["culprit"], row["repro"]) == ("failed", "1", None)
    assert "no script that calls this backend" in json.loads((folder / row["diagnosis"]).read_text())["remark"]
