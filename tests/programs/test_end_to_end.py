"""Tests of `--end-to-end`, which puts a detector's thresholds and NMS inside the model."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from harness import BadInput, Settings, Workload
from harness.backends import registry
from harness.backends.export import files
from harness.core.tensors import detections, fixed_size_nms
from harness.core.tensors.thresholds import thresholds_of
from harness.models import mixed_precision
from harness.programs.end_to_end.comparator import perturbed
from harness.programs.end_to_end.module import with_nms
from harness.verify.boxes import compare_end_to_end
from suites import catalog
from suites.yolov7 import steps

pytestmark = pytest.mark.slow


def changed(change):
    return lambda module: lambda x: change(*module(x))


FAULTS = {
    "a box short": lambda count, *rest: (count - 1, *rest),
    "a pixel off": lambda count, boxes, *rest: (count, boxes + torch.tensor([0, 0, 1, 0]), *rest),
    "a hundredth of a pixel off": lambda count, boxes, *rest: (count, boxes + 0.01, *rest),
    "scores off": lambda count, boxes, scores, labels: (count, boxes, scores * 0.999, labels),
    "classes off": lambda count, boxes, scores, labels: (count, boxes, scores, labels + 1),
    "images swapped": lambda *outputs: tuple(output.flip(0) for output in outputs),
    "nothing": lambda count, *rest: (count * 0, *rest),
    "a count beyond the room": lambda count, *rest: (count + 999, *rest),
    "no padding": lambda count, *rest: (count, *(output[:, :5] for output in rest)),
    "NaN": lambda count, boxes, *rest: (count, boxes * torch.nan, *rest),
}


def test_right_boxes_pass_and_each_fault_is_found(backends_for, detector):
    load_backend = backends_for(detector, end_to_end=True, max_boxes=20)
    row = load_backend(lambda module: module).verify().verdict
    assert (row.status, row.boxes.compared > 100) == ("ok", True)
    statuses = {name: load_backend(changed(fault)).verify().verdict.status for name, fault in FAULTS.items()}
    assert statuses == dict.fromkeys(FAULTS, "wrong")


def test_a_box_on_the_threshold_may_come_or_go(backends_for):
    class Rows(torch.nn.Module):
        offset = 0.0

        def forward(self, x):
            corners = torch.arange(4.0)[:, None] * 20 + x[0, :, None] + torch.tensor([0, 0, 10, 10])
            return corners[None], torch.tensor([[0.9, 0.8, 0.7, 0.5]]) + self.offset

    def above_half(output):
        return [
            {"boxes": b[s > 0.5], "scores": s[s > 0.5], "labels": s[s > 0.5].long()}
            for b, s in zip(*output, strict=True)
        ]

    def nudged(module):
        module.detector.offset = 1e-7
        return module

    workload = Workload(module=Rows().eval(), inputs=(torch.rand(1, 4),), postprocess=above_half)
    verified = backends_for(workload, end_to_end=True)(nudged).verify()
    assert verified.verdict.status == "ok"
    assert "differ only by a threshold" in verified.verdict.notes[0].text


def test_empty_lists_prove_nothing(backends_for, detector):
    blind = replace(detector, postprocess=lambda output: detector.postprocess(output * 0))
    assert backends_for(blind, end_to_end=True)(lambda module: module).verify().verdict.status == "unverified"


def test_at_a_reduced_precision_the_boxes_decide(backends_for, detector):
    load_backend = backends_for(detector, precision="bf16", end_to_end=True)
    assert load_backend(lambda module: module).verify().verdict.status == "ok"
    assert load_backend(changed(FAULTS["classes off"])).verify().verdict.status == "wrong"


def test_only_a_detector_can_be_end_to_end(backends_for):
    with pytest.raises(BadInput, match="not a detector"):
        backends_for(Workload(module=torch.nn.Linear(2, 2).eval(), inputs=(torch.ones(1, 2),)), end_to_end=True)


def in_any_order(detected):
    return sorted(zip(*(detected[key].tolist() for key in ("scores", "labels", "boxes")), strict=True))


@pytest.mark.parametrize("name", catalog.SUITES["detection"])
@pytest.mark.parametrize("limit", [7, 5000])
@torch.no_grad()
def test_a_built_in_detector_finds_the_same_boxes_in_a_batch_as_image_by_image(name, limit):
    workload = catalog.build(name, size=(96, 70), batch=2, thresholds={"score": 0.02, "max_boxes": limit})
    dense = workload.module(*workload.inputs)
    output = catalog.batched_selection(name)(dense, workload.inputs[0], **thresholds_of(workload))
    assert [tuple(tensor.shape) for tensor in output] == [(2,), (2, limit, 4), (2, limit), (2, limit)]
    assert output[0].min() > 3
    for actual, expected in zip(detections.from_fixed(output), workload.postprocess(dense), strict=True):
        assert torch.equal(actual["scores"], expected["scores"])
        assert in_any_order(actual) == in_any_order(expected)  # Boxes with equal scores may come in any order.


@pytest.mark.parametrize("levels", [None, [30, 10]])
def test_a_librarys_dense_detector_finds_the_same_boxes_end_to_end(levels):
    torch.manual_seed(0)
    corners = torch.rand(2, 40, 2) * 30 - 5
    dense = {"boxes": torch.cat([corners, corners + 12], 2), "scores": torch.rand(2, 40, 4)}
    postprocess = partial(
        detections.from_dense, size=(20, 30), levels=levels, candidates=9, score=0.3, iou=0.4, max_boxes=15
    )
    workload = with_nms(Workload(module=torch.nn.Identity(), inputs=(), postprocess=postprocess), 15, None)
    torch.testing.assert_close(workload.postprocess(workload.module(dense)), postprocess(dense))


@pytest.mark.parametrize("precision", ["bf16", "amp"])
@torch.no_grad()
def test_our_wrappers_break_no_graph(precision):
    workload = Workload(module=torch.nn.Linear(9, 9), inputs=(torch.rand(2, 30, 9),), postprocess=steps.postprocess)
    workload = mixed_precision.at_precision(
        workload, Settings(device="cpu", threads=1, precision=precision), mixed_precision.tail_of(workload)
    )
    module = with_nms(workload, 300, catalog.batched_selection("yolov7")).module
    try:
        got = torch.compile(module, backend="eager", fullgraph=True)(*workload.inputs)
    finally:
        torch.compiler.reset()
        torch._dynamo.utils.counters.clear()
    torch.testing.assert_close(got, module(*workload.inputs))


class Suppresses(torch.nn.Module):
    def forward(self, boxes, scores):
        return fixed_size_nms.packed(*fixed_size_nms.suppressed(boxes, scores, 0.5, 0.3, 12), 12)


def test_our_nms_is_the_same_in_onnx_at_every_shape(tmp_path):
    def example(images, rows, max_score):
        corners = torch.rand(images, rows, 2) * 30
        return torch.cat([corners, corners + 10], 2), max_score * torch.rand(images, rows, 3)

    torch.manual_seed(0)
    calls = [example(2, 40, 1), example(1, 3, 1), example(2, 90, 0.4), example(1, 200, 1)]
    settings = Settings(device="cpu", threads=1, shapes=tuple(tuple(tensor.shape for tensor in call) for call in calls))
    files.write(Workload(module=Suppresses(), inputs=calls[0]), "onnx", tmp_path, settings.shapes)
    (built := tmp_path / "built").mkdir()
    (backend := registry.create("onnxruntime")).build(tmp_path / "model.onnx", settings, built)
    runnable = backend.load(None, settings, built)
    for call in calls:
        runnable.bind(call, {})
        runnable()
        torch.testing.assert_close(list(map(torch.from_numpy, runnable.outputs())), list(Suppresses()(*call)))


@pytest.mark.parametrize(("share", "passes"), [(0.9, True), (1.1, False)])
def test_each_of_many_boxes_may_be_off_by_its_whole_error_budget(share, passes):
    def detect(values):
        rows = values["rows"]
        corners = np.hstack([rows[:, :2] - rows[:, 2:4], rows[:, :2] + rows[:, 2:4]])
        return {"boxes": corners, "scores": rows[:, 4] * rows[:, 5], "labels": np.zeros(len(rows))}

    rows = np.array([[40.0 * (n % 25), 40.0 * (n // 25), 10, 10, 0.7, 0.7] for n in range(600)])
    reach = np.tile([2e-3] * 4 + [1e-4] * 2, (len(rows), 1))
    draws = list(map(detect, perturbed({"rows": rows}, {"rows": reach}, np.random.default_rng(0))))
    diff = compare_end_to_end(
        detect({"rows": rows}), draws, detect({"rows": rows + share * reach * [1, 1, -1, -1, 1, 1]})
    )
    assert (diff.budget_share <= 1 and not diff.faults) == passes
