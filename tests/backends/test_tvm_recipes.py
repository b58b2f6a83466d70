import subprocess
import sys

import pytest
import torch
from torch import nn

from harness import Workload
from harness.backends.export import files
from harness.backends.tvm import Stock, Tvm, runtime
from harness.core.backend import Settings


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(5, 101, 3), nn.ReLU(), nn.Conv2d(101, 45, 1)).eval()
    workload = Workload(module=module, inputs=(torch.randn(1, 5, 9, 9),))
    files.write(workload, "onnx", folder := tmp_path_factory.mktemp("model"))
    return workload, folder / "model.onnx"


def built(backend, model, folder, **options):
    """Checks the result, here and as a saved folder loads it, and gives the note."""
    (workload, path), artefact = model, folder / "artefact"
    settings = Settings(device="cpu", threads=2, options=options)
    artefact.mkdir(parents=True)
    backend.build(path, settings, artefact)
    runnable = backend.load(path, settings, artefact)
    runnable.bind(workload.inputs, {})
    runnable()
    expected = workload.module(*workload.inputs).detach()
    torch.testing.assert_close(torch.from_numpy(runnable.outputs()[0]), expected)
    torch.testing.assert_close(runtime.load(folder, "cpu", 2)(list(workload.inputs))[0], expected.numpy())
    return runnable.note()


@pytest.mark.parametrize(("backend", "whose"), [(Tvm(), "torchderby's"), (Stock(), "TVM's own defaults")])
def test_a_recipe_runs_and_says_whose_schedules_it_has(model, tmp_path, backend, whose):
    assert built(backend, model, tmp_path) is None
    assert whose in backend.note("cpu")


def test_the_weights_lie_beside_the_library_and_a_worker_loads_no_compiler(model, tmp_path):
    built(Tvm(), model, tmp_path)
    assert (tmp_path / "artefact" / runtime.WEIGHTS).stat().st_size >= 4 * (5 * 101 * 9 + 101 * 45)
    probe = f"""
import sys, pathlib, harness, harness.backends.tvm as ours
ours.Tvm().load(None, harness.Settings(device="cpu", threads=1), pathlib.Path({str(tmp_path / "artefact")!r}))
assert "tvm" in sys.modules and "tvm.relax" not in sys.modules"""
    subprocess.run([sys.executable, "-c", probe], check=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("device", "accepted"), [("cpu", ["fp32"]), ("cuda", ["fp32", "fp16"])])
def test_precisions(device, accepted, dynamic):
    precisions = ["fp32", "tf32", "fp16", "bf16", "amp", "int8"]
    assert [one for one in precisions if Tvm().declines(device, one, dynamic) is None] == accepted
