"""The real compilers, through the real command, on small models."""

import pytest
import torch

from harness import Settings, Workload
from harness.backends import onnxruntime
from harness.backends.export import files

# Keyword and unused inputs, an input that is written to, nested and integer outputs, and boxes.
DETECTOR = """
import torch
from torch import nn
from harness import Workload

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU6(), nn.Conv2d(16, 16, 3, 1, 1, groups=16),
            nn.GroupNorm(4, 16), nn.SiLU(), nn.Conv2d(16, 7, 1),
        )

    def forward(self, x, unused, *, gain):
        rows = self.body(x.mul_(gain)).flatten(2).mT
        boxes = torch.cat([rows[..., :2] * 50, rows[..., :2] * 50 + rows[..., 2:4].exp()], -1)
        return {"boxes": boxes, "more": (rows[..., 4].sigmoid(), None, rows[..., 5:].argmax(-1))}

def postprocess(output):
    images = zip(output["boxes"], output["more"][0], output["more"][2])
    return [{"boxes": b[s > 0.5], "scores": s[s > 0.5], "labels": c[s > 0.5]} for b, s, c in images]

def build():
    torch.seed()
    inputs = torch.randn(2, 3, 18, 22), torch.ones(3)
    return Workload(module=Net().eval(), inputs=inputs, kwargs={"gain": torch.tensor(2.0)}, postprocess=postprocess)
"""
TROUBLE = """
import torch
from torch import nn

class Hidden(nn.Module):
    @torch.compiler.disable
    def forward(self, x):
        return x + 1

class Restless(nn.Module):
    def forward(self, x):
        for name in "abcdefghijklmnop":
            torch._dynamo.graph_break()
            x = step(x, name)
        return x

def step(x, name):
    return x.view(-1) if name == "z" else x.view(4, 4)

def hidden(): return Hidden().eval(), (torch.randn(4, 4),)
def restless(): return Restless().eval(), (torch.randn(4, 4),)
"""


@pytest.mark.slow
def test_every_backend_is_right_and_timed(sandbox):
    _, rows = sandbox.race("run", sandbox.write("net.py", DETECTOR), "--quick")
    assert rows.pop(("net", "tensorrt"))["status"] == "unavailable"
    assert len(rows) == 4
    for row in rows.values():
        assert (row["status"], row["device"], row["verdict"]) == ("ok", "cpu", None), row["reason"]
        assert min(row["latency_ms"], row["build_s"], row["boxes_compared"]) > 0
    assert "Freezing" not in (rows["net", "inductor"]["note"] or "")
    assert [rows["net", name]["graph_breaks"] for name in ("inductor", "tvm")] == [0, None]
    assert "torchderby's" in rows["net", "tvm"]["note"]


@pytest.mark.slow
def test_eager_in_disguise_is_a_failure_and_a_part_in_eager_is_noted(sandbox):
    sandbox.write("net.py", TROUBLE)
    _, rows = sandbox.race(
        "check",
        "net.py:hidden",
        "net.py:restless",
        "--option=inductor.cpp_wrapper=false",
        backends=["inductor"],
        status=1,
    )
    hidden, restless = rows["net:hidden", "inductor"], rows["net:restless", "inductor"]
    assert (hidden["status"], hidden["stage"], "no graph" in hidden["reason"]) == ("failed", "compile", True)
    assert (restless["status"], restless["recipe"]) == ("ok", "plain")
    assert "reached its recompile limit" in restless["note"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a CUDA provider that cannot load")
@pytest.mark.filterwarnings("ignore")
def test_onnxruntime_never_falls_back_to_the_cpu(tmp_path):
    files.write(Workload(module=torch.nn.ReLU(), inputs=(torch.ones(2),)), "onnx", tmp_path)
    with pytest.raises(RuntimeError, match=r"CUDA"):
        onnxruntime.OnnxRuntime().build(tmp_path / "model.onnx", Settings(device="cuda", threads=1), tmp_path)
