import pytest

pytest.importorskip("executorch")
pytestmark = pytest.mark.slow

MODELS = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, last):
        super().__init__()
        self.conv, self.last = nn.Conv2d(3, 8, 3), last

    def forward(self, x):
        return self.last(self.conv(x).relu())

class LogGamma(nn.Module):
    def forward(self, x):
        return x.lgamma()

def portable(): return Net(nn.GroupNorm(2, 8)).eval(), (torch.randn(2, 3, 16, 16),)
def unsupported(): return Net(LogGamma()).eval(), (torch.rand(2, 3, 16, 16),)
"""


def test_it_names_its_portable_kernels_and_can_be_saved(sandbox):
    sandbox.write("net.py", MODELS)
    _, rows = sandbox.race("check", "net.py:portable", "--threads=1", backends=["executorch"])
    row = rows["net:portable", "executorch"]
    assert row["status"] == "ok"
    assert "native_group_norm ×1" in row["note"] and "convolution" not in row["note"]
    sandbox.call("save", "latest", "net:portable", "executorch", "kept")
    assert "executorch==" in (sandbox.folder / "kept" / "requirements.txt").read_text()


def test_explain_finds_the_operator_that_it_lacks(sandbox):
    sandbox.write("net.py", MODELS)
    folder, rows = sandbox.race("explain", "net.py:unsupported", backends=["executorch"])
    row = rows["net:unsupported", "executorch"]
    assert (row["status"], row["culprit"], row["cause"]) == ("failed", "last", "executorch-operator")
    assert "The fault is there" in (folder / row["repro"] / "report.md").read_text()
