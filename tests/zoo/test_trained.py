"""Whole models on every backend that runs on a CPU. The trained ones come from Hugging Face."""

import json
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

pytestmark = pytest.mark.zoo

COMPILERS = ["inductor", "onnxruntime", "tvm"]
# A failure is TVM's own if its importer fails in the same words on the file that torchvision's manual exports.
TVM_ALONE = """
import io, sys, onnx, torch, torchvision
from tvm.relax.frontend.onnx import from_onnx

model = torchvision.models.get_model(sys.argv[1], weights=None, weights_backbone=None).eval()
torch.onnx.export(model, ([torch.rand(3, 128, 192)],), file := io.BytesIO(), dynamo=False)
from_onnx(onnx.load_from_string(file.getvalue()))
"""
SUITE = Path(__file__).with_name("torchvision.toml")


def test_timms_resnet_names_the_four_photographs_on_every_backend(sandbox, photos):
    _, rows = sandbox.race("check", "timm:resnet50.a1_in1k", f"--labels={photos}", backends=COMPILERS)
    marks = [(row["status"], row["metric_value"], row["metric_change"], row["pictures"]) for row in rows.values()]
    assert marks == [("ok", 1, 0, 4)] * 4


@pytest.mark.parametrize("model", tomllib.loads(SUITE.read_text())["models"])
def test_torchvisions_families_run(sandbox, model):
    process = sandbox.start("check", model, "--weights=synthetic", "--quick", "--device=cpu", "--json")
    rows = {row["backend"]: row for row in json.loads(process.communicate()[0])["results"]}
    assert [rows[backend]["status"] for backend in ("eager", "inductor", "onnxruntime")] == ["ok"] * 3
    if rows["tvm"]["status"] != "ok":
        alone = subprocess.run(
            [sys.executable, "-c", TVM_ALONE, model.partition(":")[2]], capture_output=True, text=True
        )
        assert rows["tvm"]["reason"] in alone.stderr
