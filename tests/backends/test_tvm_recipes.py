import importlib.util

import psutil
import pytest
import torch
import tvm
from torch import nn
from tvm.s_tir import meta_schedule

from harness import Workload
from harness.backends.export import files
from harness.backends.tvm import Stock, Tuned, Tvm, runtime, stock, tuning
from harness.core.backend import Settings

needs_xgboost = pytest.mark.skipif(importlib.util.find_spec("xgboost") is None, reason="needs the 'tuning' extra")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(5, 6, 3), nn.ReLU()).eval()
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


@needs_xgboost
def test_the_budget_ends_the_search_and_all_its_processes(model, tmp_path):
    before = set(psutil.Process().children(recursive=True))
    assert "replaced 0 of 3 kernels" in built(Tuned(), model, tmp_path, budget_s=0.1)
    assert set(psutil.Process().children(recursive=True)) <= before


@needs_xgboost
@pytest.mark.slow
def test_a_real_search_fills_the_cache_and_a_later_build_uses_it(model, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHDERBY_BACKEND_CACHE", str(tmp_path / "cache"))
    wait = tuning._wait

    def until_a_record(process, _):  # so that a slow machine does not run out of budget, nor a quick one wait for it
        records = tmp_path / "first/artefact/tuning/database_tuning_record.json"
        for _ in range(1500):
            if (status := wait(process, 0.2)) is not None or (records.exists() and records.read_text().count("\n") > 1):
                break
        return status

    with monkeypatch.context() as patch:
        patch.setattr(tuning, "_wait", until_a_record)
        assert "had schedules for 1" in built(Tuned(), model, tmp_path / "first", budget_s=1)
    [shared] = (tmp_path / "cache").iterdir()
    assert tvm.__version__ in shared.name
    assert len(meta_schedule.database.JSONDatabase(work_dir=str(shared))) > 1

    monkeypatch.setattr(tuning, "_clearly_faster", lambda *_: True)
    assert "replaced 1 of 3 kernels" in built(Tuned(), model, tmp_path / "second", budget_s=0.1)


@pytest.mark.parametrize(
    ("times", "replaced"), [([0.5] * 5, True), ([0.95] * 5, False), ([0.5, 0.5, 1.2, 0.5, 0.5], False)]
)
def test_only_a_clear_and_steady_gain_counts(monkeypatch, times, replaced):
    clocks = {"theirs": iter(times).__next__, "ours": lambda: 1.0}
    monkeypatch.setattr(tuning, "_timer", lambda name, _: clocks[name])
    assert tuning._clearly_faster("theirs", "ours", stock.host(2)) == replaced


def test_options():
    assert Tuned().refuses("budget_s", 2.5) is None
    assert "above 0" in Tuned().refuses("budget_s", 0)
    assert "budget_s" in Tuned().refuses("trials", 5)
    assert Tvm().refuses("budget_s", 5)


def test_tuning_without_xgboost_names_the_command(monkeypatch):
    monkeypatch.setattr("harness.backends.needs.find_spec", lambda _: None)
    assert Tuned().unavailable("cpu").endswith("pip install xgboost-cpu")


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("device", "accepted"), [("cpu", ["fp32"]), ("cuda", ["fp32", "fp16"])])
def test_precisions(device, accepted, dynamic):
    precisions = ["fp32", "tf32", "fp16", "bf16", "amp", "int8"]
    assert [one for one in precisions if Tvm().declines(device, one, dynamic) is None] == accepted
