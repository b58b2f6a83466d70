"""Check the evidence that an int8 `ok` rests on, and the recipe that quantises a model."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from PIL import Image
from torch import nn

from harness import Settings, Workload
from harness.backends import registry
from harness.backends.export import files, quantising
from harness.core.mix import Mix
from harness.data import imaging
from harness.programs.onnx_file.module import InputFacts, OnnxGraph
from harness.verify.reference import test_inputs

pytestmark = pytest.mark.slow

NAMES = ["red", "green", "blue"]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def colours(tmp_path):
    """Write a folder with 50 images for each colour."""
    generator = np.random.default_rng(0)
    for number in range(150):
        values = generator.integers(100, size=(8, 8, 3), dtype=np.uint8)
        values[..., number % 3] += 100
        (folder := tmp_path / "colours" / NAMES[number % 3]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(values).save(folder / f"{number}.png")
    return str(tmp_path / "colours")


@pytest.fixture
def scenes(tmp_path):
    """Write enough inputs for the detector's boxes to be judged."""
    np.save(tmp_path / "scenes.npy", torch.randn(100, 3, 32, 32))
    return str(tmp_path / "scenes.npy")


class Brightest(nn.Module):
    def __init__(self, bias=(0, 0, 0), more=False):
        super().__init__()
        self.bias, self.more = bias, more

    def forward(self, x):
        scores = x.mean((2, 3)) + torch.tensor(self.bias)
        return (scores, x.amax((2, 3))) if self.more else scores


def classifier(names=NAMES, **how):
    preprocess = lambda image: imaging.stretched(image, (8, 8))  # noqa: E731
    return Workload(
        module=Brightest(**how).eval(), inputs=(torch.rand(2, 3, 8, 8),), preprocess=preprocess, names=names
    )


def changed(change):
    return lambda module: lambda x: change(module(x))


def row_of(load_backend, change=lambda output: output):
    return load_backend(changed(change)).verify().verdict


@pytest.mark.parametrize(("bias", "status"), [(0, "ok"), (100, "unverified")])
def test_classes_are_judged_by_top_1(backends_for, colours, bias, status):
    # With the bias, the model predicts the same class for every image.
    load_backend = backends_for(classifier(bias=(bias, 0, 0)), precision="int8", images=colours)
    assert row_of(load_backend, lambda scores: 2 * scores + 1).status == status
    assert row_of(load_backend, lambda scores: scores.roll(1, 1)).status == "wrong"


def test_boxes_are_judged_against_an_adjustable_budget(backends_for, detector, scenes):
    load_backend = backends_for(detector, precision="int8", data=scenes)
    # The change is far beyond any error budget for values, but the same objects are detected.
    verified = load_backend(changed(lambda rows: rows + torch.tensor([0.25, 0, 0.25, 0, 0, 0, 0]))).verify()
    assert (verified.verdict.status, verified.verdict.error_budget) == ("ok", 0.1)
    assert "10.0% is allowed" in verified.verdict.notes[0].text
    moved = row_of(load_backend, lambda rows: rows + torch.tensor([3, 0, 3, 0, 0, 0, 0]))
    assert moved.status == "wrong" and moved.boxes.moved > 10 * moved.boxes.missing

    def timid(rows):
        return rows * torch.tensor([1, 1, 1, 1, 0.65, 0.65, 0.65])

    row = row_of(load_backend, timid)
    assert (row.status, row.boxes.missing > 0) == ("wrong", True)
    lenient = backends_for(detector, precision="int8", data=scenes, int8_budget=0.99)
    assert row_of(lenient, timid).status == "ok"


def test_a_runtime_whose_answer_to_one_input_changes_is_wrong(backends_for, detector, monkeypatch):
    monkeypatch.setattr("harness.worker.loaded_backend._REPEATS_S", 60)
    calls = []
    row = row_of(backends_for(detector, precision="int8"), lambda rows: calls.append(1) or rows + (len(calls) > 12))
    assert "its own first answer" in row.reason


@pytest.mark.parametrize("tolerance", [None, 0.05])
def test_made_up_inputs_prove_nothing(backends_for, tolerance):
    row = row_of(backends_for(classifier(), tolerance, "int8"))
    assert (row.status, "give --images" in row.reason) == ("unverified", True)
    text = Workload(module=nn.Linear(16, 3).eval(), inputs=(torch.randn(8, 16),), names=NAMES)
    assert "give --data PATH" in row_of(backends_for(text, tolerance, "int8")).reason


def test_no_image_that_calibrates_is_judged_and_neither_is_its_copy(backends_for, colours, tmp_path):
    for number in range(3):
        shutil.copy(f"{colours}/blue/5.png", f"{colours}/blue/copy{number}.png")
    row = row_of(backends_for(classifier(), precision="int8", images=colours, labels=colours, int8_budget=0.05))
    dataset = json.loads((tmp_path / "dataset.json").read_text())
    calibrating, held_out = (
        {(tmp_path / "colours" / name).read_bytes() for name in dataset[part]} for part in ("calibration", "held_out")
    )
    assert (len(calibrating), len(held_out), calibrating & held_out) == (64, 86, set())
    assert (row.status, row.accuracy.value, row.accuracy.examples) == ("ok", 1, len(dataset["held_out"]))


def test_one_image_can_only_calibrate(backends_for, colours, tmp_path):
    (folder := tmp_path / "twice").mkdir()
    for name in ("one.png", "same.png"):
        shutil.copy(f"{colours}/red/0.png", folder / name)
    assert "two different images" in row_of(backends_for(classifier(), precision="int8", images=str(folder))).reason


def test_a_metric_that_cannot_fall_proves_nothing(backends_for, colours):
    row = row_of(backends_for(classifier(NAMES[1:] + NAMES[:1]), precision="int8", images=colours, labels=colours))
    assert (row.status, "top-1 is 0.00%" in row.reason) == ("unverified", True)


def test_a_task_is_never_guessed_from_a_shape(backends_for, colours):
    row = row_of(backends_for(classifier(names=None), precision="int8", images=colours))
    assert (row.status, "--tolerance" in row.reason) == ("unverified", True)
    load_backend = backends_for(classifier(names=None), 0.05, "int8", images=colours)
    assert [row_of(load_backend, lambda y, gain=gain: gain * y).status for gain in (1.01, 1.5)] == ["ok", "wrong"]


@pytest.mark.parametrize(
    ("tolerance", "gain", "status", "named"),
    [(None, 1.01, "unverified", ["output[1]"]), (0.05, 1.01, "ok", []), (0.05, 0, "wrong", ["output[1]"])],
)
def test_an_output_that_the_task_does_not_use_is_compared_by_value(
    backends_for, colours, tolerance, gain, status, named
):
    load_backend = backends_for(classifier(more=True), tolerance, "int8", images=colours, outputs=("all",))
    row = row_of(load_backend, lambda output: (output[0], gain * output[1]))
    assert (row.status, row.reason is None) == (status, status == "ok")
    assert re.findall(r"output\[\d\]", row.reason or "") == named


def test_an_output_that_no_box_depends_on_is_compared_by_value(backends_for, detector, scenes):
    module = nn.Sequential(detector.module)
    module.register_forward_hook(lambda _, inputs, rows: (rows, inputs[0].mean((2, 3))))
    workload = Workload(module=module, inputs=detector.inputs, postprocess=lambda both: detector.postprocess(both[0]))
    load_backend = backends_for(workload, precision="int8", data=scenes, outputs=("all",))
    assert row_of(load_backend, lambda output: (output[0] + 1e-3, output[1])).status == "ok"
    assert "does not judge output[1]" in row_of(load_backend, lambda output: (output[0], 0 * output[1])).reason


def quantised(workload, folder, device="cpu"):
    files.write(workload, "onnx", folder)
    variations = test_inputs.variations(workload.inputs, [{}] * len(workload.inputs), test_inputs.WITHIN_RANGE)
    calls = [next(variations)[1] for _ in range(2)]
    quantising.quantise(
        folder / "model.onnx", folder / "int8.onnx", [workload.inputs, *calls], device, device == "cpu", Mix()
    )
    return folder / "int8.onnx"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_the_qdq_graph_runs_in_integers_and_leaves_the_head_alone(detector, tmp_path, device):
    path, settings = quantised(detector, tmp_path, device), Settings(device="cpu", threads=1, precision="int8")
    (folder := tmp_path / "built").mkdir()
    if device == "cuda":
        pytest.importorskip("tensorrt_rtx_bindings")
        registry.create("tensorrt:build").build(path, settings, folder)
        assert (folder / "model.engine").stat().st_size
    else:
        registry.create("onnxruntime").build(path, replace(settings, recipe=("saved_graph",)), folder)
        operators = [node.op_type for node in onnx.load(folder / "optimised.onnx").graph.node]
        assert (operators.count("QLinearConv"), operators.count("Conv")) == (2, 1)
        registry.create("openvino").build(path, settings, folder)
        for name in ("onnxruntime", "openvino"):
            with pytest.raises(RuntimeError, match="would run in fp32"):
                registry.create(name).build(tmp_path / "model.onnx", settings, folder)


class Attends(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.qkv, self.head = nn.Embedding(100, 32), nn.Linear(32, 96), nn.Linear(32, 8)

    def forward(self, ids, mask):
        q, k, v = self.qkv(self.words(ids)).chunk(3, -1)
        scores = q @ k.mT + (1 - mask[:, None].float()) * torch.finfo(torch.float32).min
        return self.head((scores.softmax(-1) @ v)[:, 0])


class Recurs(Attends):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, batch_first=True)

    def forward(self, ids, mask):
        return self.head((self.lstm(self.words(ids))[0] * mask[..., None]).sum(1))


class Pools(Attends):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv1d(32, 32, 3, padding=1)

    def forward(self, ids, mask):
        return self.head((self.conv(self.words(ids).mT) + (mask[:, None] - 1) * 1e9).amax(2))


@pytest.mark.parametrize(
    ("model_class", "device", "operator"),
    [
        (Attends, "cpu", "MatMulInteger"),
        (Recurs, "cpu", "DynamicQuantizeLSTM"),
        (Pools, "cpu", "QuantizeLinear"),
        (Attends, "cuda", "QuantizeLinear"),
    ],
)
@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_the_recipe_suits_the_model_and_leaves_masks_in_floats(tmp_path, model_class, device, operator):
    example = torch.randint(100, (16, 12)), (torch.arange(12) < torch.randint(4, 13, (16, 1))).long()
    module = model_class().eval()
    model = onnx.load(quantised(Workload(module=module, inputs=example), tmp_path, device))
    assert operator in {node.op_type for node in model.graph.node}
    (got,) = OnnxGraph(model.SerializeToString(), InputFacts())(*example)
    assert torch.cosine_similarity(got, module(*example)).min() > 0.98


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.first, self.second, self.head = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(4))

    def forward(self, x):
        x = self.stem(x).relu()
        return self.head((self.second(self.first(x).relu()) + x).relu() * 0.5 + 1)


def test_for_a_gpu_only_the_inputs_of_layers_and_residual_branches_are_quantised(tmp_path):
    torch.manual_seed(0)
    path = quantised(Workload(module=Residual().eval(), inputs=(torch.randn(1, 8, 8, 8),)), tmp_path, "cuda")
    onnx.checker.check_model(path, full_check=True)
    nodes = onnx.load(path).graph.node
    made_by = {name: node.op_type for node in nodes for name in node.output}
    sources = [(node.op_type, [made_by.get(name) for name in node.input]) for node in nodes]
    quantised_layer = ("Conv", ["DequantizeLinear", "DequantizeLinear", None])  # The bias stays a float.
    assert sources.count(quantised_layer) == 3
    assert ("Add", ["Conv", "DequantizeLinear"]) in sources
    assert [inputs[0] for operator, inputs in sources if operator == "QuantizeLinear"] == [None, "Relu", "Relu"]


def test_a_transformers_int8_graph_for_a_gpu_builds_in_tensorrt(tmp_path):
    pytest.importorskip("tensorrt_rtx_bindings")
    layers = (nn.TransformerEncoderLayer(64, 4, 128, batch_first=True) for _ in range(2))
    path = quantised(Workload(module=nn.Sequential(*layers).eval(), inputs=(torch.randn(2, 16, 64),)), tmp_path, "cuda")
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(path).graph.node}
    registry.create("tensorrt:build").build(path, Settings(device="cpu", threads=1, precision="int8"), tmp_path)
    assert (tmp_path / "model.engine").stat().st_size


@pytest.mark.parametrize("layer", [nn.Conv2d(32, 32, 3), nn.LSTM(32, 32)], ids=["static", "dynamic"])
def test_int8_weights_lie_beside_the_graph_which_holds_only_2_gb(tmp_path, layer):
    example = torch.randn((1, 32, 8, 8) if isinstance(layer, nn.Conv2d) else (4, 1, 32))
    graph = onnx.load(
        quantised(Workload(module=layer.eval(), inputs=(example,)), tmp_path), load_external_data=False
    ).graph
    assert any(weight.external_data for weight in graph.initializer)
