"""`tune` and `--keep-float`, from the command line."""

import json
import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from harness.cli.main import main

# The layer `body.4` ignores a channel of its input that is far larger than the others, so int8 ruins it.
MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [nn.Linear(1024, 1024) for _ in range(7)]
        for layer in layers:
            nn.init.orthogonal_(layer.weight)
        layers[1].bias.data[0], layers[2].weight.data[:, 0] = 3000, 0
        self.body = nn.Sequential(*(module for layer in layers for module in (layer, nn.LeakyReLU(0.9))))
        self.head = nn.Linear(1024, 1)

    def forward(self, features):
        return self.head(self.body(features))

def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(16, 1024),)
"""
FLAGS = ("net.py", "--data=data.npz", "--task=regression", "--int8-budget=12%", "--backend=onnxruntime", "--device=cpu")


def printed_command(output, start):
    return shlex.split(re.search(rf"^{start}[^:]*: torchderby (.*)$", output, re.MULTILINE)[1])


@pytest.mark.slow
@pytest.mark.timed
def test_a_wrong_int8_is_explained_tuned_saved_and_built_again(sandbox):
    sandbox.write("net.py", MODEL)
    np.savez(sandbox.folder / "data.npz", features=np.random.default_rng(0).standard_normal((500, 1024), np.float32))
    out, _ = sandbox.call("explain", *FLAGS, "--precision=int8", "--inputs=2")
    assert re.search(r"Layers: These layers cause the largest shares of the error of int8: body.4 \((99|100)%", out)

    out, err = sandbox.call(
        *printed_command(out, "To search for a mix"), "--int8-method=dynamic", "--budget=60", "--resolve=30%"
    )
    assert re.match(
        r"\nnet: onnxruntime in int8 \(dynamic, 1 module in fp32\) is the fastest build that is ok, \d", out
    )
    assert "These modules stay in fp32: body.4." in out
    assert "64 calibrated, 145 guided the search, and 291 others gave the verdict" in out
    assert "2. onnxruntime in int8 (dynamic): wrong on the search's examples" in err
    run = json.loads(sandbox.call("report", "--json")[0])
    assert "Error against time" in (sandbox.folder / run["report"]).read_text()

    sandbox.call(*printed_command(out, "To deploy"))
    printed = subprocess.check_output([sys.executable, "deploy/run.py"], cwd=sandbox.folder)
    assert json.loads(printed.splitlines()[0])

    again = [word for word in printed_command(out, "To build it again")[1:] if word not in ("--resolve", "30%")]
    rows = json.loads(sandbox.call("check", *again, "--json")[0])["results"]
    assert (rows[-1]["status"], rows[-1]["keep_float"], rows[-1]["cached"]) == ("ok", "body.4", True)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("tune", "exactly one MODEL"),
        ("tune resnet50", "needs real examples"),
        ("tune resnet50 --images . --batch 1,2", "takes one value for --batch"),
        ("run resnet50 --keep-float fc", "--keep-float would change nothing without --precision int8 or fp16 or bf16"),
        ("run resnet50 --precision fp16 --int8-method layers", "--int8-method would change nothing"),
        (
            "run resnet50 --precision int8 --int8-method dynamic --calibration mean",
            "--calibration would change nothing",
        ),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(arguments, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(arguments.split()) == 2
    assert cause in capsys.readouterr().err
