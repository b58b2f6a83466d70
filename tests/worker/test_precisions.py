"""Reduced precisions and int8, on a small detector and a small classifier."""

import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.backends import registry
from harness.core import trees
from harness.export import files, quantising
from harness.sources import narrowing
from harness.worker import fresh
from suites import _catalog


def shifted(pixels):
    return lambda module: lambda x: module(x) + torch.tensor([pixels, 0, pixels, 0, 0, 0, 0])


@pytest.mark.parametrize("precision", ["fp16", "bf16", "amp"])
def test_eager_is_right_at_its_own_precision_and_a_fault_is_not(judged, detector, precision):
    enter = judged(detector, precision=precision)
    row = enter(lambda module: module).verify()["row"]
    assert row["status"] == "ok"
    assert 1e-4 < row["error"] < row["error_budget"] < 0.1  # it really is narrow, and the budget follows that
    assert row["boxes_compared"] > 10 * (row["boxes_missing"] + row["boxes_extra"])
    assert enter(shifted(4)).verify()["row"]["status"] == "wrong"


def test_the_task_decides_where_even_eagers_values_prove_nothing(judged):
    class Cancels(nn.Linear):
        def forward(self, x):
            return super().forward(x), (x + 1000) - 1000

    torch.manual_seed(0)
    module = Cancels(16, 5)
    enter = judged(Workload(module=module.eval(), inputs=(torch.randn(8, 16),)), precision="bf16")
    verdict = enter(lambda module: module).verify()
    assert (verdict["row"]["status"], "judged by the task" in verdict["notes"][-1]) == ("ok", True)
    assert enter(lambda module: lambda x: (-module(x)[0], module(x)[1])).verify()["row"]["status"] == "wrong"


def test_a_reduced_row_counts_the_boxes_that_its_budget_excuses(judged, detector):
    row = judged(detector, precision="bf16")(lambda module: module).verify()["row"]
    assert (row["status"], row["boxes_moved"] > 0) == ("ok", True)


@pytest.mark.parametrize("name", _catalog.SUITES["detection"])
@pytest.mark.parametrize("precision", ["bf16", "amp"])
@torch.no_grad()
def test_box_decoding_stays_in_fp32(name, precision):
    workload = _catalog.build(name, size=(32, 32))
    tail = narrowing.tail_of(workload)
    assert (len(tail["layers"]), len(tail["weights"])) == (3, name == "yolov7")  # the heads, and the anchors
    module = narrowing.narrowed(workload, precision, "cpu", tail).module
    kinds = set()
    for layer in (one for one in module.modules() if isinstance(one, nn.Conv2d)):
        layer.register_forward_hook(lambda _, __, output: kinds.add(output.dtype))
    boxes = trees.tensors(module(*workload.inputs))[0]
    assert kinds == {torch.bfloat16, torch.float32}
    assert (boxes != boxes.bfloat16().float()).any()  # in bf16, every one would fit it


def test_a_model_that_cannot_be_narrowed_says_why(judged, tmp_path):
    from harness.sources.spec import ModelSpec
    from harness.worker import intake
    from harness.worker.job import Job

    class Mixes(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.ones(4))

    judged(Workload(module=Mixes(4, 4).eval(), inputs=(torch.randn(2, 4),)))
    job = Job(ModelSpec("net", "script"), Settings(device="cpu", threads=1, precision="bf16"), tmp_path)
    assert "cannot run in bf16" in intake.take_in(job)["obstacle"]


@pytest.mark.parametrize(
    ("backend", "able"),
    [
        ("eager", "fp32 fp16 bf16 amp"),
        ("inductor", "fp32 fp16 bf16 amp"),
        ("onnxruntime", "fp32 int8"),
        ("openvino", "fp32 int8"),
        ("tvm", "fp32"),
    ],
)
def test_what_a_cpu_runtime_would_replace_is_declined(backend, able):
    declines = registry.create(backend).declines
    assert [
        one for one in ("fp32", "tf32", "fp16", "bf16", "amp", "int8") if not declines("cpu", one, False)
    ] == able.split()


def test_int8_boxes_are_judged_against_an_adjustable_budget(judged, detector):
    enter = judged(detector, precision="int8")
    verdict = enter(shifted(0.5)).verify()  # far beyond any budget for values, and the same objects
    assert (verdict["row"]["status"], verdict["row"]["error_budget"]) == ("ok", 0.1)
    assert "10.0% is allowed" in verdict["notes"][0]

    def timid(module):
        return lambda x: module(x) * torch.tensor([1, 1, 1, 1, 0.65, 0.65, 0.65])

    row = enter(timid).verify()["row"]
    assert (row["status"], row["boxes_missing"] > 0) == ("wrong", True)
    assert judged(detector, precision="int8", int8_budget=row["error"] + 0.01)(timid).verify()["row"]["status"] == "ok"


@pytest.mark.parametrize(("bias", "status"), [(0, "ok"), (100, "unverified")])
def test_int8_classes_are_judged_by_top_1(judged, bias, status):
    torch.manual_seed(0)
    module = nn.Linear(16, 5).eval()
    module.bias.data[0] += bias  # then every input has one class
    enter = judged(Workload(module=module, inputs=(torch.randn(8, 16),)), precision="int8")
    assert enter(lambda module: lambda x: 2 * module(x) + 1).verify()["row"]["status"] == status
    assert enter(lambda module: lambda x: module(x).roll(1, 1)).verify()["row"]["status"] == "wrong"


def test_int8_without_a_task_needs_a_tolerance(judged):
    workload = Workload(module=nn.Conv2d(3, 4, 1).eval(), inputs=(torch.randn(1, 3, 8, 8),))
    assert judged(workload, 0.05, "int8")(lambda module: module).verify()["row"]["status"] == "ok"
    row = judged(workload, None, "int8")(lambda module: module).verify()["row"]
    assert (row["status"], "--tolerance" in row["reason"]) == ("unverified", True)


def test_an_int8_runtime_that_changes_its_mind_is_wrong(judged, detector):
    calls = []

    def tiring(module):
        return lambda x: calls.append(1) or module(x) + (len(calls) > 12)

    assert "it first gave" in judged(detector, precision="int8")(tiring).verify()["row"]["reason"]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_qdq_graph_runs_in_integers_and_leaves_the_head_alone(detector, tmp_path, device):
    import onnx

    files.write(detector, "onnx", tmp_path)
    calls = (tensors for _, (_, tensors) in zip(range(4), fresh.within_range(detector.inputs), strict=False))
    quantising.quantise(tmp_path / "model.onnx", path := tmp_path / "int8.onnx", calls, device)
    (folder := tmp_path / "built").mkdir()
    settings = Settings(device="cpu", threads=1, precision="int8")
    if device == "cuda":
        pytest.importorskip("tensorrt_rtx_bindings")
        registry.create("tensorrt:build").build(path, settings, folder)
        assert (folder / "model.engine").stat().st_size
    else:
        registry.create("onnxruntime").build(path, settings, folder)
        kinds = [node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node]
        assert (kinds.count("QLinearConv"), kinds.count("Conv")) == (2, 1)
        with pytest.raises(RuntimeError, match="would run in fp32"):
            registry.create("onnxruntime").build(tmp_path / "model.onnx", settings, folder)
