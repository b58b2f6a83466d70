"""Build and load the `tvm` and `tvm:stock` backends through the backend interface."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from harness import Workload
from harness.backends.export import files
from harness.backends.tvm import Stock, Tvm, runtime
from harness.core.backend import Settings
from tests.in_process import with_first_recipe


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(5, 101, 3), nn.ReLU(), nn.Conv2d(101, 45, 1)).eval()
    workload = Workload(module=module, inputs=(torch.randn(1, 5, 9, 9),))
    files.write(workload, "onnx", folder := tmp_path_factory.mktemp("model"))
    return workload, folder / "model.onnx"


def build_and_check(backend, model, folder, **options):
    """Build the model, check its output both in the backend and in the saved folder's runtime, and return the note."""
    workload, path = model
    artefact = folder / "artefact"
    settings = with_first_recipe(backend, Settings(device="cpu", threads=2, options=options))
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
def test_a_variant_runs_and_says_whose_schedules_it_has(model, tmp_path, backend, whose):
    assert whose in build_and_check(backend, model, tmp_path)


class TopTwo(nn.Module):
    def forward(self, x):
        return x.topk(2)[0]


@pytest.mark.parametrize("sorts", [False, True])
def test_the_weights_lie_beside_the_library_and_a_worker_loads_the_compiler_only_to_sort(model, tmp_path, sorts):
    module = nn.Sequential(model[0].module, TopTwo() if sorts else nn.Identity()).eval()
    files.write(workload := Workload(module=module, inputs=model[0].inputs), "onnx", tmp_path)
    build_and_check(Tvm(), (workload, tmp_path / "model.onnx"), tmp_path)
    assert (tmp_path / "artefact" / runtime.WEIGHTS).stat().st_size >= 4 * (5 * 101 * 9 + 101 * 45)
    probe = f"""
import sys, pathlib, torch, harness, harness.backends.tvm as ours
settings = harness.Settings(device="cpu", threads=1)
loaded = ours.Tvm().load(None, settings, pathlib.Path({str(tmp_path / "artefact")!r}))
loaded.bind((torch.ones(1, 5, 9, 9),), {{}})
loaded()
assert ("tvm.relax" in sys.modules) == {sorts}"""
    subprocess.run([sys.executable, "-c", probe], check=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("device", "accepted"), [("cpu", ["fp32"]), ("cuda", ["fp32", "fp16"])])
def test_precisions(device, accepted, dynamic):
    precisions = ["fp32", "tf32", "fp16", "bf16", "amp", "int8"]
    assert [precision for precision in precisions if Tvm().declines(device, precision, dynamic) is None] == accepted
