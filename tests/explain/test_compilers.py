"""Real faults of the real compilers."""

import json
from pathlib import Path

import onnx
import pytest
import torch

from harness.causes import known

pytestmark = pytest.mark.slow

CASES = Path(__file__).parents[1] / "cases" / "models"
FAULTS = {
    "tvm": {
        "avgpool_divisor": ("exporter", "cell_sum", "aten.avg_pool2d", "onnx-divisor-dropped", "self.cell_sum("),
        "data_dependent_branch": ("model", "gate", "Gate", "data-dependent-branch", "if x.mean() > 0"),
        "bilinear_fractional_scale": ("backend", "level.1", "Resize", "tvm-resize-scale", "self.level("),
        "resize_antialias": ("backend", "neck.1", "Resize", "tvm-resize-antialias", "antialias=True"),
        "detector_nms": ("backend", "suppress", "NonMaxSuppression", "tvm-int32-limit", "nms("),
    },
    "openvino": {
        "circular_conv": ("backend", "ring", "Pad", "openvino-padding", "self.ring("),
        "hashed_grid_lookup": ("backend", "hash", "Mod", "openvino-integer-mod", "% 61"),
        "resize_antialias": ("backend", "neck.1", "Resize", "openvino-resize-antialias", "antialias=True"),
    },
    "inductor": {"frame_queue_shift": ("backend", "queue", "aten.copy_", "inductor-input-copy", "history")},
}
OWN_FAULTS = {
    "mean": "onnx-scatter-mean",
    "angle": "onnx-atan2",
    "scan": "onnx-logcumsumexp",
    "stream": "model-keeps-state",
    "rotation": "onnx-no-translation",
}


def test_every_cause_of_a_wrong_answer_is_among_these_faults():
    wrong = {name for name, cause in known.causes().items() if cause.wrong_answer_from}
    assert (
        set() < wrong <= {*OWN_FAULTS.values(), *(fault[3] for faults in FAULTS.values() for fault in faults.values())}
    )


@pytest.mark.parametrize("name", OWN_FAULTS)
def test_a_fault_gets_its_cause_and_a_way_out_that_was_tried(explained, name):
    model = f"{Path(__file__).with_name('own_faults.py')}:{name}"
    row = explained(model, backends=["onnxruntime"])[f"own_faults:{name}", "onnxruntime"]
    assert (row["cause"], row["culprit"]) == (OWN_FAULTS[name], "1"), row
    way_out = row["way_out"]
    assert way_out["status"] == "ok" and way_out["speedup"] > 0
    assert [path.partition(".")[0] for path in way_out["left_in_pytorch"]] == ["1"]
    if name == "stream":
        assert row["blame"] == "model" and "1.level" in row["why"]
    else:
        assert row["repro"], row["remark"]
        assert ("remove_parametrizations" in row["fix"]) == (name == "rotation")


def case(name):
    return CASES / f"{name}.py"


@pytest.mark.parametrize("backend", FAULTS)
def test_who_where_and_why(explained, sandbox, backend):
    if backend == "inductor" and torch.__version__ >= (2, 15):
        pytest.skip("torch 2.15 has fixed this fault")
    rows = explained(*map(case, FAULTS[backend]), backends=[backend])
    for name, (blame, culprit, operator, cause, code) in FAULTS[backend].items():
        row = rows[name, backend]
        assert (row["blame"], row["culprit"], row["cause"]) == (blame, culprit, cause), row
        assert operator in row["operator"] and len(row["parts"]) <= 5 and row["fix"]
        assert row["source_line"].startswith(f"{name}.py:") and code in row["code"]
        assert row["repro"], row["remark"]
        for file in row["repro"].iterdir():
            assert not any(word.encode() in file.read_bytes() for word in ("harness", "cloudpickle", str(CASES)))
        assert "The fault is there" in (row["repro"] / "report.md").read_text()
    (page,) = sandbox.folder.glob("reports/*/index.html")
    assert all(f"{one[2]} in {one[1]}" in page.read_text() for one in FAULTS[backend].values() if backend != "inductor")


def test_a_fault_planted_in_inductor_is_found_and_reproduced(explained, sandbox, run_repro):
    """Inductor has a switch for its own tests, with which the C++ that it writes for a ReLU adds one instead."""
    model = sandbox.write(
        "gated.py",
        """
        import torch
        from torch import nn

        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.squash, self.gate = nn.Tanh(), nn.ReLU()

            def forward(self, x):
                squashed = self.squash(x)
                return self.gate(squashed)

        def build():
            return Net().eval(), (torch.randn(2, 3),)
        """,
    )
    planted = "--option=inductor.cpp.inject_relu_bug_TESTING_ONLY=accuracy"
    row = explained(model, planted, "--threads=1", backends=["inductor"])["gated", "inductor"]
    assert (row["status"], row["blame"], row["culprit"]) == ("wrong", "backend", "gate"), row
    assert "relu" in row["operator"].lower() and len(row["parts"]) == 1
    assert row["source_line"].startswith("gated.py:") and "self.gate(" in row["code"]
    assert row["repro"], row["remark"]
    assert "The fault is there" in (row["repro"] / "report.md").read_text()
    script = row["repro"] / "repro.py"
    script.write_text(script.read_text().replace('"accuracy"', "None").replace("'accuracy'", "None"))
    assert run_repro(row["repro"]) == 0


def test_an_onnx_file_is_cut_and_its_reproduction_notices_the_fix(explained, sandbox, run_repro):
    text = """<ir_version: 10, opset_import: ["": 20]> g (float[1, 6] x) => (float[1, 8] y) <int64[4] p = {0, 1, 0, 1}>
        { a = Tanh(x)  b = Pad<mode = "wrap">(a, p)  y = Neg(b) }"""
    onnx.save(onnx.parser.parse_model(text), sandbox.folder / "ring.onnx")
    row = explained("ring.onnx", backends=["openvino"])["ring.onnx", "openvino"]
    assert (row["operator"], row["culprit"], row["blame"], run_repro(row["repro"])) == ("Pad", None, "backend", 1)
    cut = onnx.load(row["repro"] / "model.onnx")
    cut.graph.node[0].attribute[0].s = b"edge"
    onnx.save(cut, row["repro"] / "model.onnx")
    assert run_repro(row["repro"]) == 0
    (row["repro"] / "model.onnx").unlink()
    assert run_repro(row["repro"]) == 2


def test_a_trace_that_took_one_branch_is_shown_on_the_other(explained):
    row = explained(case("data_dependent_branch"), backends=["torchscript"])["data_dependent_branch", "torchscript"]
    assert (row["status"], row["culprit"], bool(row["repro"])) == ("wrong", "gate", True)


def test_a_failed_row_of_a_check_has_its_cause_and_fix(sandbox):
    folder, rows = sandbox.race("check", str(case("circular_conv")), backends=["openvino"], status=1)
    row = rows["circular_conv", "openvino"]
    assert (row["cause"], row["culprit"], row["repro"]) == ("openvino-padding", None, None)
    assert "torch.cat" in row["fix"] and json.loads((folder / "run.json").read_text())["kind"] == "check"


def test_a_baked_grid_is_found_with_both_shapes(explained):
    rows = explained("yolo_head", "--dynamic", "--size=32x32,64x64", backends=["tensorrt:build"])
    row = rows["yolo_head", "tensorrt:build"]
    assert (row["blame"], row["culprit"], row["cause"], bool(row["repro"])) == (
        "model",
        "decode",
        "trt-profile-ends",
        True,
    )
