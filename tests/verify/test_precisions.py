"""Reduced precisions, on a small detector and a small classifier."""

import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.backends import registry
from harness.core.tensors import trees
from harness.models import mixed_precision
from suites import catalog

pytestmark = pytest.mark.slow


def shifted(pixels):
    return lambda module: lambda x: module(x) + torch.tensor([pixels, 0, pixels, 0, 0, 0, 0])


@pytest.mark.parametrize("precision", ["fp16", "bf16", "amp"])
def test_eager_is_right_at_its_own_precision_and_a_fault_is_not(backends_for, detector, precision):
    load_backend = backends_for(detector, precision=precision)
    row = load_backend(lambda module: module).verify().verdict
    assert row.status == "ok"
    assert 1e-4 < row.error < row.error_budget < 0.1  # The precision is reduced, and the error budget follows it.
    assert row.boxes.compared > 10 * (row.boxes.missing + row.boxes.extra)
    assert load_backend(shifted(4)).verify().verdict.status == "wrong"


def test_the_task_decides_where_even_eagers_values_prove_nothing(backends_for):
    class Cancels(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return torch.cat([y, (y[:, :1] + 1000) - 1000 - y[:, :1] - 1.5], 1), *(
                [(x + 1000) - 1000] if self.more else []
            )

    torch.manual_seed(0)
    module, names = Cancels(16, 5).eval(), list("abcdef")
    workload, module.more = Workload(module=module, inputs=(torch.randn(8, 16),), names=names), False
    load_backend = backends_for(workload, precision="bf16")
    verified = load_backend(lambda module: module).verify()
    assert (verified.verdict.status, "judged by the task" in verified.verdict.notes[-1].text) == ("ok", True)
    assert load_backend(lambda module: lambda x: (-module(x)[0],)).verify().verdict.status == "wrong"
    module.more = True
    assert (
        "does not judge output[1]"
        in backends_for(workload, precision="bf16", outputs=("all",))(lambda module: module).verify().verdict.reason
    )


def test_a_reduced_row_counts_the_boxes_that_its_budget_excuses(backends_for, detector):
    row = backends_for(detector, precision="bf16")(lambda module: module).verify().verdict
    assert (row.status, row.boxes.moved > 0) == ("ok", True)


@pytest.mark.parametrize("name", catalog.SUITES["detection"])
@pytest.mark.parametrize("precision", ["bf16", "amp"])
@torch.no_grad()
def test_box_decoding_stays_in_fp32(name, precision):
    workload = catalog.build(name, size=(32, 32))
    tail = mixed_precision.tail_of(workload)
    assert (len(tail.layers), len(tail.weights)) == (3, name == "yolov7")  # the heads, and the anchors
    module = mixed_precision.at_precision(workload, Settings(device="cpu", threads=1, precision=precision), tail).module
    dtypes = set()
    for layer in (child for child in module.modules() if isinstance(child, nn.Conv2d)):
        layer.register_forward_hook(lambda _, __, output: dtypes.add(output.dtype))
    boxes = trees.tensors(module(*workload.inputs))[0]
    assert dtypes == {torch.bfloat16, torch.float32}
    assert (boxes != boxes.bfloat16().float()).any()  # Boxes that were decoded in bf16 would all survive this cast.


def test_a_model_that_cannot_run_at_a_reduced_precision_says_why(backends_for, tmp_path):
    from harness.core.job import Job
    from harness.models.spec import ModelSpec
    from harness.worker import load_model

    class Mixes(nn.Linear):
        def forward(self, x):
            return super().forward(x + torch.ones(4))

    backends_for(Workload(module=Mixes(4, 4).eval(), inputs=(torch.randn(2, 4),)))
    job = Job(ModelSpec("net", "script"), Settings(device="cpu", threads=1, precision="bf16"), tmp_path, False)
    assert "cannot run in bf16" in load_model.load(job, None).cannot_run.text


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
        precision
        for precision in ("fp32", "tf32", "fp16", "bf16", "amp", "int8")
        if not declines("cpu", precision, False)
    ] == able.split()
