import json
import re

import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from harness import BadInput, Workload
from harness.backends.export import files
from harness.core.notes import Note
from harness.core.protocol import BuildReference
from harness.models.restoring import fresh_workload
from harness.programs.onnx_file.module import InputFacts, OnnxGraph
from harness.programs.registry import program_of
from harness.verify import arrays
from harness.verify.reference.stored import Reference
from tests.in_process import accuracy_of

SCRIPT = """
import runpy
from pathlib import Path

import torch

print("loading")
LATER = runpy.run_path(str(Path(__file__).with_name("unlisted.py")))["later"]

class Net(torch.nn.Module):
    def forward(self, *, x):
        from neighbour import limited
        return LATER(limited(x))

def build():
    return Net().eval(), {"x": torch.rand(4)}
"""
# This detector puts a single box where the image is bright, and its class is the brighter of red and green.
SPOTTER = """
from functools import partial

import torch
from harness import Workload
from suites.yolov7.steps import letterbox

class Spotter(torch.nn.Module):
    def forward(self, images):
        detections = []
        for image in images:
            rows, columns = (image.amax(0) > 0.6).nonzero().T
            box = torch.stack([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]).float()
            score, label = image.max()[None], image.sum((1, 2)).argmax()[None]
            detections.append({"boxes": box[None], "scores": score, "labels": label})
        return detections

def build():
    example = [torch.rand(3, 200, 200), torch.rand(3, 200, 200)]
    steps = {"preprocess": partial(letterbox, size=(200, 200)), "names": ["red", "green"]}
    return Workload(module=Spotter().eval(), inputs=(example,), **steps)
"""


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)

    def forward(self, x, shift):
        return {"y": self.norm(self.conv(x.float())) + shift}


def call(job):
    workload = fresh_workload(job)
    return workload.module(*workload.inputs, **workload.kwargs)


def reference(job):
    program_of(job).build_reference(
        BuildReference(job=job, folder=job.folder, inputs=4, tolerance=None, int8_budget=None)
    )
    return Reference.read(job.folder)


@pytest.mark.parametrize("changed", ["neighbour.py", "unlisted.py"])
def test_a_change_to_what_a_file_runs_changes_its_key_though_the_example_hides_it(sandbox, load_job, changed):
    sandbox.write("mes modèles/neighbour.py", "def limited(x): return x.clamp(max=5)")
    sandbox.write("mes modèles/unlisted.py", "def later(x): return x.clamp(max=5)")
    model = sandbox.write("mes modèles/le réseau.py", SCRIPT)
    first = load_job(model)[1].cache_digest
    assert load_job(model)[1].cache_digest == first
    path = sandbox.folder / "mes modèles" / changed
    path.write_text(path.read_text().replace("5", "6"))
    assert load_job(model)[1].cache_digest != first


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (
            "import absent\ndef build(): ...",
            "importing it raised ModuleNotFoundError: No module named 'absent' (m.py, line 1)",
        ),
        ("def build():\n    raise SystemExit(3)", "build() raised SystemExit: 3 (m.py, line 2)"),
        ("def build(): return 1, 2", "gave int as the module"),
    ],
)
def test_a_bad_file_is_reported_with_its_line(sandbox, load_job, source, said):
    with pytest.raises(BadInput, match=re.escape(said)):
        load_job(sandbox.write("m.py", source))


def test_weights_go_into_a_files_model(sandbox, load_job):
    state = {key: value + 1 for key, value in fresh_workload(load_job("tiny.py")[0]).module.state_dict().items()}
    torch.save(state, "better.pt")
    loaded = fresh_workload(load_job("tiny.py", weights="better.pt")[0]).module
    assert loaded[3].weight.equal(state["3.weight"])


def test_an_archive_keeps_its_keywords_and_gets_a_reference_in_float64(load_job):
    module, x, shift = Pair().eval(), torch.rand(2, 3, 8, 8), torch.rand(1)
    torch.export.save(torch.export.export(module, (x,), {"shift": shift}), "pair.pt2")
    job, info = load_job("pair.pt2")
    torch.testing.assert_close(call(job), module(x, shift))
    assert (info.notes, info.batch, info.size) == ([], 2, "8x8")
    assert info.cache_digest == load_job("pair.pt2")[1].cache_digest
    assert "float32, since" not in " ".join(note.text for note in reference(job).notes)


def test_an_onnx_file_gets_fixed_axes_and_the_unoptimised_runtimes_answers(load_job):
    module, free = Pair().eval(), torch.export.Dim.DYNAMIC
    shapes = {"x": {0: free, 2: free, 3: free}, "shift": None}
    names = {"input_names": ["input_1", "input_0"], "dynamic_shapes": shapes, "verbose": False}
    torch.onnx.export(module, (torch.rand(2, 3, 8, 8), torch.rand(1)), "pair.onnx", **names)
    job, info = load_job("pair.onnx", batch=3, size="10x12")
    assert info.shapes == ((3, 3, 10, 12), (1,))
    torch.testing.assert_close(call(job), [module(*fresh_workload(job).inputs)["y"]])
    result = reference(job)
    assert (result.unverified_reason, result.notes) == (
        None,
        [Note("The reference is ONNX Runtime without optimisations, in float32.")],
    )
    model = onnx.load("pair.onnx")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 2
    onnx.save(model, "fixed.onnx")
    with pytest.raises(BadInput, match="is fixed at 2, so it cannot be 3"):
        load_job("fixed.onnx", batch=3)


def test_attention_with_a_learned_bias_is_exported(tmp_path):
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.bias = nn.Parameter(torch.zeros(5, 5))

        def forward(self, x):
            heads = x.view(1, 5, 2, 4).transpose(1, 2)
            mixed = nn.functional.scaled_dot_product_attention(heads, heads, heads, 2 * self.bias)
            return mixed.transpose(1, 2).contiguous().view(1, 5, 8)

    files.write(Workload(module=(module := Biased()), inputs=(x := torch.rand(1, 5, 8),)), "onnx", tmp_path)
    exported = OnnxGraph(onnx.load(tmp_path / "model.onnx").SerializeToString(), InputFacts())
    torch.testing.assert_close(exported(x), [module(x)])


@pytest.mark.parametrize("name", ["cut.pt2", "cut.onnx"])
@pytest.mark.parametrize("content", [b"", b"PK\x03\x04 and no more"])
def test_a_truncated_export_is_bad_input(sandbox, load_job, name, content):
    (sandbox.folder / name).write_bytes(content)
    with pytest.raises(BadInput, match="truncated"):
        load_job(name)


def test_boxes_are_mapped_back_and_scored_against_cocos_labels(sandbox, load_job):
    (sandbox.folder / "shots").mkdir()
    coco = {"images": [], "annotations": [], "categories": [{"id": 9, "name": "red"}, {"id": 4, "name": "green"}]}
    for number, (size, colour) in enumerate([((400, 200), "red"), ((200, 400), "lime"), ((100, 100), "red")]):
        (image := Image.new("RGB", size)).paste(colour, (20, 30, 80, 90))
        image.save(f"shots/{number}.png")
        coco["images"].append({"id": number, "file_name": f"{number}.png"})
        coco["annotations"].append(
            {"image_id": number, "bbox": [20, 30, 60, 60], "category_id": 4 if number == 1 else 9}
        )
    sandbox.write("shots/Thumbs.db", "")
    sandbox.write("shots/coco.json", json.dumps(coco))
    job, info = load_job(sandbox.write("spotter.py", SPOTTER), images="shots", labels="shots/coco.json")
    assert (info.batch, info.size) == (2, "200x200")
    assert info.warnings == [
        Note(
            "skipped each file that is not a JPEG, PNG or WebP image: Thumbs.db.",
            "skipped each file that is not a JPEG, PNG or WebP image.",
        )
    ]
    assert "eager finds 1 × red" in info.remarks[0]
    module = fresh_workload(job).module
    scored = accuracy_of(job, lambda tensors: arrays.to_arrays(module(tensors)))
    assert (scored.metric, scored.value, scored.examples) == ("mAP at the model's own threshold", pytest.approx(1), 3)
    colour_blind = accuracy_of(job, lambda tensors: arrays.to_arrays(module([tensor[[1, 0, 2]] for tensor in tensors])))
    assert colour_blind.value == 0
    assert Note("On 2.png", redacted="On your data") in reference(job).descriptions


def test_labels_need_known_preprocessing(load_job, photos):
    assert "stretched to fit" in load_job("tiny.py", images=photos)[1].remarks[0]
    with pytest.raises(BadInput, match="would mislead"):
        load_job("tiny.py", labels=photos)


def test_trained_weights_that_find_nothing_suggest_images(load_job):
    job, info = load_job("fcos", size="32x32", score=0.99)
    assert (info.warnings, info.options) == ([], ["score"])
    torch.save(fresh_workload(job).module.state_dict(), "trained.pth")
    assert "--images" in load_job("fcos", size="32x32", score=0.99, weights="trained.pth")[1].warnings[0].text
