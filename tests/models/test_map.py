"""The thresholds at which mAP is scored, and what the figure is then called."""

import json
from dataclasses import replace

import pytest
import torch
from PIL import Image

from harness import BadInput
from harness.backends.eager import Eager
from harness.core.protocol import BuildReference
from harness.models import loading, spec
from harness.models.load_context import LoadContext
from harness.models.restoring import fresh_workload
from harness.programs.registry import program_of
from harness.verify import arrays
from harness.worker.loaded_backend import LoadedBackend
from suites.yolov7 import steps
from tests.in_process import accuracy_of

# This detector finds a single box in each image, with the image's brightness as the score and its colour as the label.
DETECTOR = """
from functools import partial

import torch
from harness import Workload
from harness.data.imaging import stretched

class Net(torch.nn.Module):
    def forward(self, images):
        return images.mean((2, 3))

def adjustable(output, score=0.25):
    detections = []
    for colours in output:
        best, label = colours[None].max(dim=1)
        kept = best > score
        detections.append({"boxes": torch.tensor([[2.0, 2, 6, 6]])[kept], "scores": best[kept], "labels": label[kept]})
    return detections

def build(postprocess=adjustable, names=("red", "green")):
    steps = {"preprocess": partial(stretched, size=(8, 8)), "postprocess": postprocess, "names": names}
    return Workload(module=Net().eval(), inputs=(torch.rand(1, 3, 8, 8),), **steps)

def rigid():
    return build(lambda output: adjustable(output))

def pruning():
    workload = build()
    workload.module.register_forward_hook(lambda module, inputs, scores: scores * (scores > 0.25))
    return workload

def crowded():
    def repeated(output, score=0.25):
        detections = adjustable(output + 0.5, score)
        return [{key: torch.cat([value] * 100) for key, value in boxes.items()} for boxes in detections]
    return build(repeated)

def nameless():
    return build(names=None)
"""


@pytest.fixture
def labelled(sandbox):
    """Write a bright red and a dim green image. Return a function that gives flags for label ids from `first` up."""
    sandbox.write("detector.py", DETECTOR)
    (sandbox.folder / "shots").mkdir()
    for number, colour in enumerate([(200, 0, 0), (0, 20, 0)]):
        Image.new("RGB", (8, 8), colour).save(sandbox.folder / "shots" / f"{number}.png")

    def labelled(first=1):
        coco = {
            "images": [{"id": number, "file_name": f"{number}.png"} for number in range(2)],
            "categories": [{"id": number, "name": name} for number, name in enumerate(["red", "green"], first)],
            "annotations": [
                {"image_id": index, "category_id": first + index, "bbox": [2, 2, 4, 4]} for index in range(2)
            ],
        }
        sandbox.write("coco.json", json.dumps(coco))
        return {"images": "shots", "labels": "coco.json"}

    return labelled


def figure(job):
    module = program_of(job).workload().module
    scored = accuracy_of(job, lambda tensors: arrays.to_arrays(module(*tensors)))
    return scored.metric, round(scored.value, 6)


@pytest.mark.parametrize(
    ("model", "flags", "expected", "said"),
    [
        ("detector.py", {}, ("mAP", 1), "at score 0.001; verification and timing use score 0.25"),
        ("detector.py", {"score": 0.5}, ("mAP at score 0.5", 0.5), "was asked for"),
        ("detector.py:rigid", {}, ("mAP at the model's own threshold", 0.5), "cannot be lowered"),
        ("detector.py:rigid", {"score": 0.001}, ("mAP at the model's own threshold", 0.5), "cannot be lowered"),
        ("detector.py:pruning", {}, ("mAP at the model's own threshold", 0.5), "no box that scores below 0.1"),
    ],
)
def test_only_the_figure_that_papers_give_is_called_map(load_job, labelled, model, flags, expected, said):
    job, info = load_job(model, **labelled(), **flags)
    assert figure(job) == expected
    assert said in " ".join(info.remarks)
    assert fresh_workload(job).postprocess(torch.full((1, 3), 0.1))[0]["scores"].tolist() == []


def test_asking_for_a_low_score_does_not_hide_a_threshold_in_the_module(load_job, labelled):
    job, _ = load_job("detector.py:pruning", **labelled(), score=0.001)
    assert figure(job) == ("mAP at the model's own threshold", 0.5)


def test_a_detector_at_cocos_limit_of_boxes_needs_no_weak_ones(load_job, labelled):
    assert figure(load_job("detector.py:crowded", **labelled())[0]) == ("mAP", 1)


def test_end_to_end_is_scored_at_the_threshold_that_is_built_in(load_job, labelled):
    job, info = load_job("detector.py", **labelled(), end_to_end=True)
    assert figure(job) == ("mAP at score 0.25", 0.5)

    assert any("mAP at score 0.25, since --end-to-end" in remark for remark in info.remarks)


def test_int8_end_to_end_is_held_to_the_map_of_the_same_module_in_fp32(load_job, labelled):
    job, _ = load_job("detector.py", **labelled(), end_to_end=True)
    job = replace(job, settings=replace(job.settings, precision="int8"))
    program = program_of(job)
    program.build_reference(BuildReference(job=job, folder=job.folder, inputs=2, tolerance=None, int8_budget=None))
    verdict = LoadedBackend(program, Eager(), program.workload(), None, job.folder, lambda stage: None).verify().verdict
    assert "goes from 50.00% to 50.00%" in verdict.notes[-1].text
    assert (verdict.status, verdict.error) == ("unverified", 0)  # A few images cannot rule out a fall of 1 point.


def test_a_detector_without_names_is_matched_by_id_only_if_its_boxes_agree(load_job, labelled):
    assert figure(load_job("detector.py:nameless", **labelled(first=0))[0]) == ("mAP", 1)
    with pytest.raises(BadInput, match=r"seem to count from 0.*`names`"):
        load_job("detector.py:nameless", **labelled(first=1))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "given", "changes", "dense", "end_to_end"),
    [
        ("yolov7", {}, {"score": 0.001, "iou": 0.65, "every_class": True}, "mAP", "mAP at score 0.25, NMS 0.45"),
        ("yolov7", {"score": 0.001}, {"score": None, "iou": 0.65}, "mAP", "mAP at NMS 0.45"),
        ("fcos", {}, {"score": 0.2}, "mAP", "mAP"),
        ("torchvision:ssdlite320_mobilenet_v3_large", {}, {"score": None}, "mAP", "mAP"),
        ("torchvision:fasterrcnn_mobilenet_v3_large_fpn", {"score": 0.5}, {}, "mAP at score 0.5", "mAP at score 0.5"),
    ],
)
def test_each_detector_has_its_own_evaluation_settings(model, given, changes, dense, end_to_end):
    model_spec = spec.with_defaults(replace(spec.parse(model), weights="synthetic", quick=True, **given))
    evaluation = loading.evaluation_of(model_spec, loading.read(LoadContext(model_spec)), fixed_thresholds=False)
    assert {name: evaluation.changes(False).get(name) for name in changes} == changes
    assert (evaluation.metric(False), evaluation.metric(True)) == (dense, end_to_end)


def test_yolov7_counts_a_box_for_every_class_when_it_is_evaluated():
    rows = torch.tensor([[[5.0, 5, 4, 4, 0.5, 0.2, 0.9, 0.001]]])
    assert steps.postprocess(rows, score=0.001)[0]["labels"].tolist() == [1]
    assert steps.postprocess(rows, score=0.001, every_class=True)[0]["labels"].tolist() == [1, 0]


@pytest.mark.slow
def test_hugging_faces_detectors_are_scored_on_all_of_their_queries(load_job, labelled):
    import transformers

    sides = {"hidden_size": 8, "intermediate_size": 8, "image_size": [32, 32], "num_detection_tokens": 5}
    config = transformers.YolosConfig(num_hidden_layers=1, num_attention_heads=2, num_labels=2, **sides)
    transformers.YolosForObjectDetection(config).save_pretrained("yolos")
    transformers.YolosImageProcessor().save_pretrained("yolos")
    job, info = load_job("hf:yolos", size="32x32", **labelled())
    assert "at score 0; verification and timing use score 0.5" in " ".join(info.remarks)
    workload = fresh_workload(job)
    assert accuracy_of(job, lambda tensors: arrays.to_arrays(workload.module(*tensors))).metric == "mAP"
    output = workload.module(**workload.kwargs)
    assert [len(workload.postprocess(output, **thresholds)[0]["scores"]) for thresholds in ({}, {"score": 0})] == [0, 5]
