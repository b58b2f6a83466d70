"""From a user's files to a saved folder, through the real command."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
import torch

from harness.data import checkpoints, imaging
from harness.runner.options.backend_spec import parse
from harness.runner.planning import capabilities
from harness.runner.processes.workers import WorkerPool
from suites import catalog, weights, yolov7

pytestmark = pytest.mark.slow

WITHOUT_US = """
import runpy, sys
sys.modules |= dict.fromkeys(["harness", "suites"])
sys.argv.pop(0)
sys.path[0] = sys.argv[0].rpartition("/")[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""
NOTEBOOK = """
import torch
import harness

GAIN = 3

def scaled(x):
    return GAIN * x

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 8)

    def forward(self, x):
        return scaled(self.layer(x)).relu()

net = Net()
frame = harness.run(net, torch.randn(4, 8), backends="inductor", device="cpu", quick=True, cache="cache")
assert net.training
print(frame[["model", "backend", "status"]].to_json(orient="values"))
"""


def run_saved(sandbox, folder, *files):
    command = [sys.executable, "-c", WITHOUT_US, sandbox.folder / folder / "run.py", *files]
    return list(map(json.loads, subprocess.check_output(command, cwd="/").splitlines()))


@pytest.mark.own_cache
def test_a_trained_yolov7_is_run_on_pictures_and_saved(sandbox, photos, pickle_as_upstream):
    state = yolov7.synthetic_state(weights.blank(yolov7.YOLOv7, 13), objectness_shift=3.0)
    best = pickle_as_upstream(state, sandbox.folder / "best.pt", [f'part "{number}"' for number in range(13)])
    thresholds = {"score": 0.35, "iou": 0.65, "max_boxes": 100}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in thresholds.items()]
    given = ["yolov7", "--weights=best.pt", f"--images={photos}", *flags, "--size=96x96", "--inputs=3"]
    _, rows = sandbox.race("check", *given, backends=["onnxruntime"])
    assert rows["yolov7", "onnxruntime"]["boxes_compared"] > 0

    workload = catalog.build("yolov7", (96, 96), weights=checkpoints.read(best), thresholds=thresholds)
    image = imaging.read(file := photos / "967" / "coffee.png")
    values, frame = workload.preprocess(image)
    with torch.no_grad():
        wanted = imaging.mapped_back(workload.postprocess(workload.module(values[None]))[0], frame, image.size)
    for backend in ("onnxruntime", "eager"):
        sandbox.call("save", "latest", "yolov7", backend, f"my {backend}")
        ((_, found),) = [line.values() for line in run_saved(sandbox, f"my {backend}", file)]
        assert [box["name"] for box in found] == [f'part "{label}"' for label in wanted["labels"].tolist()] != []
        np.testing.assert_allclose([box["box"] for box in found], wanted["boxes"], atol=0.05)

    assert "not empty" in sandbox.call("save", "latest", "yolov7", "eager", "my eager", status=2)[1]
    assert "did not run" in sandbox.call("save", "latest", "yolov7", "tvm", "new", status=2)[1]
    shutil.rmtree(sandbox.folder / "cache")
    assert "run it again" in sandbox.call("save", "latest", "yolov7", "eager", "new", status=2)[1]
    assert not (sandbox.folder / "new").exists()


@pytest.fixture
def other_python(sandbox):
    """An environment that has ONNX Runtime, under another version, and nothing else."""
    venv.create(folder := sandbox.folder / "next" / ".venv", symlinks=True)
    ours, (theirs,) = Path(sysconfig.get_path("purelib"), "onnxruntime"), folder.glob("lib/*/site-packages")
    shutil.copytree(ours, theirs / "onnxruntime", copy_function=os.symlink)
    (theirs / "onnxruntime" / "__init__.py").unlink()
    (theirs / "onnxruntime" / "__init__.py").write_text(f"{(ours / '__init__.py').read_text()}\n__version__ = '99.0'")
    return folder


def test_an_onnx_file_runs_on_two_versions_of_a_runtime_at_two_batches(sandbox, other_python):
    free = ({0: torch.export.Dim.DYNAMIC},)
    module = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU()).eval()
    torch.onnx.export(module, (torch.rand(2, 16),), sandbox.folder / "net.onnx", dynamic_shapes=free, verbose=False)
    sandbox.write(
        "own.toml", 'models = ["net.onnx"]\nbatch = [1, 3]\nbackends = ["onnxruntime@next/.venv", "inductor"]'
    )
    out, err = sandbox.call("run", "--suite=own.toml", "--quick", "--device=cpu", "--json")
    rows = json.loads(out)["results"]
    statuses = {"onnxruntime:unoptimised": "ok", "onnxruntime@next": "ok", "inductor": "unavailable"}
    assert [(row["heat"], row["backend"], row["status"]) for row in rows] == [
        (f"net.onnx, batch {batch}", *pair) for batch in (1, 3) for pair in statuses.items()
    ]
    assert [row["baseline"] for row in rows[3:5]] == [rows[3]["case"]] * 2
    assert "net.onnx, batch 3: onnxruntime" in err
    (info,) = sandbox.folder.glob("results/*/run.json")
    versions = [backend["version"] for backend in json.loads(info.read_text())["plan"]["backends"]]
    assert (versions[0] in {one.version for one in metadata.distributions()}, versions[1]) == (True, "99.0")
    assert str(sandbox.folder) not in info.read_text()

    assert "name one of" in sandbox.call("save", "latest", "net.onnx", "onnxruntime@next/.venv", "kept", status=2)[1]
    saving = "save", "latest", "net.onnx, batch 3", "onnxruntime@next/.venv", "kept"
    assert "--quick" in sandbox.call(*saving, status=2)[1]
    sandbox.call(*saving, "--force")
    assert run_saved(sandbox, "kept") == [{"shapes": [[3, 16]]}]
    assert (sandbox.folder / "kept" / "requirements.txt").read_text().split()[1:] == ["onnxruntime==99.0"]


def test_another_python_gets_no_compiler_from_ours(other_python):
    with WorkerPool(threads=1) as pool:
        found = capabilities.describe_machine(
            pool, [parse(f"{name}@{other_python}") for name in ("tvm", "inductor")], "cpu"
        ).backends
    assert "No module named 'tvm'" in found["tvm@next"].unavailable
    assert "no torch of its own" in found["inductor@next"].unavailable


def test_a_class_from_main_is_run(sandbox):
    out = subprocess.check_output([sys.executable, "-c", NOTEBOOK], cwd=sandbox.folder)
    assert json.loads(out) == [["Net", "eager", "ok"], ["Net", "inductor", "ok"]]
