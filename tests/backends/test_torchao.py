"""int8 in eager and Inductor."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

from harness import Settings, Workload
from harness.backends import registry
from harness.backends.export import files
from harness.core.mix import Mix

torch_quantising = pytest.importorskip("harness.backends.export.torch_quantising")
pytestmark = pytest.mark.slow

NET = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU(), nn.Flatten(), nn.Linear(16 * 16, 1)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 8, 8),)
"""


def test_both_race_the_float_baseline_and_can_be_saved(sandbox):
    np.savez(sandbox.folder / "data.npz", input=np.random.default_rng(0).standard_normal((40, 3, 8, 8), np.float32))
    flags = "--precision=int8", "--data=data.npz", "--task=regression", "--int8-budget=10%", "--backend=eager"
    folder, rows = sandbox.race("run", sandbox.write("net.py", NET), *flags, "--quick", backends=["inductor"])
    for name in ("eager", "inductor"):
        row = rows["net", name]
        assert (row["status"], row["precision"]) == ("ok", "int8"), row["reason"]
        assert row["error"] > 1e-4  # which fp32 would not have
        assert row["baseline"].endswith("baseline-for-int8")
        sandbox.call("save", folder.name, "net", name, name, "--force")
        assert "torchao==" in (sandbox.folder / name / "requirements.txt").read_text()
        first_values = np.load(sandbox.folder / "data.npz")["input"].ravel()[:8].tobytes()
        assert first_values not in (sandbox.folder / name / "artefact" / "model.pt2").read_bytes()
    assert b"values" in subprocess.check_output([sys.executable, sandbox.folder / "inductor" / "run.py"])


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.wide, self.narrow = nn.Linear(32, 32), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        x = (self.query(x) @ x.mT).softmax(-1) @ x
        return self.narrow(self.wide(x).relu())


class Residual(nn.Module):
    """It calls one ReLU twice, as ResNet does, and reshapes after its last layer, as a detector does."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(8, 8, 1), nn.Conv2d(8, 2, 1)
        self.relu, self.pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)

    def forward(self, x):
        y = self.second(self.relu(self.first(x)))
        y += x
        scores = self.pool(self.head(self.relu(y))).flatten(2)
        return torch.cat([scores, scores.sigmoid()], 1)


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 32))

    def forward(self, x):
        return nn.functional.linear(x, self.weight)


def convolutions():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.Conv2d(8, 2, 1))


def test_a_build_in_which_nothing_is_quantised_is_refused(tmp_path):
    example = torch.randn(1, 4, 9)
    files.write(Workload(module=nn.Conv1d(4, 4, 3).eval(), inputs=(example,)), "exported", tmp_path)
    with pytest.raises(ValueError, match="quantised none of its layers"):
        torch_quantising.quantise(tmp_path / "model.pt2", tmp_path / "int8.pt2", [[example]], Mix())


@pytest.mark.parametrize(
    ("make", "shape", "in_integers", "finds_ranges"),
    [
        (Encoder, (2, 9, 32), 2, True),
        (Functional, (4, 32), 1, True),
        (Residual, (1, 8, 8, 8), 2, False),
        (convolutions, (1, 3, 9, 9), 2, False),
    ],
)
@torch.no_grad()
def test_the_recipe_suits_the_model(tmp_path, make, shape, in_integers, finds_ranges):
    torch.manual_seed(0)
    module, example, backend = make(), torch.randn(shape), registry.create("eager", "int8")
    files.write(Workload(module=module.eval(), inputs=(example,)), "exported", tmp_path)
    torch_quantising.quantise(tmp_path / "model.pt2", tmp_path / "int8.pt2", [[example]], Mix())
    (built := tmp_path / "built").mkdir()
    backend.build(tmp_path / "int8.pt2", settings := Settings(device="cpu", threads=1, precision="int8"), built)
    runnable = backend.load(None, settings, built)
    called = [str(node.target) for node in runnable._function.graph.nodes]
    assert sum("_pointwise" in name and "onednn.q" in name for name in called) == in_integers
    assert any("choose_qparams" in name for name in called) == finds_ranges
    runnable.bind((example,), {})
    runnable()
    torch.testing.assert_close(
        runnable.outputs()[0], expected := module(example), rtol=0, atol=0.05 * expected.abs().max()
    )
