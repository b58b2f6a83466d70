"""A fault of ours, or of the installation, is not counted against a compiler or passed over."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

# This model counts the known pixels in each window, and needs the count to be exactly 0 where there are none.
INPAINTING = """
import torch

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("ones", torch.ones(32, 32, 3, 3))

    def forward(self, known):
        return (torch.nn.functional.conv2d(known, self.ones, padding=1) == 0).float()

def build():
    known = torch.ones(1, 32, 24, 24)
    known[..., 5:14, 6:17] = 0
    return Net().eval(), (known,)
"""
ANY_WIDTH = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv2d(3, 8, 3, padding=1), nn.LSTM(8, 6, batch_first=True)

    def forward(self, image):
        return self.lstm(self.conv(image).relu().mean(2).mT)[0]

def build():
    return Net().eval(), (torch.randn(1, 3, 8, 12),)
"""


def test_a_build_that_our_winograd_kernel_makes_wrong_is_made_again_and_that_one_is_saved(sandbox):
    _, rows = sandbox.race("check", sandbox.write("net.py", INPAINTING), backends=["tvm"])
    assert rows["net", "tvm"]["recipe"] == "rewrites+kernels+fusion"
    assert rows["net", "tvm"]["dropped_recipes"].startswith("The recipe rewrites+kernels+fusion+winograd was wrong")
    assert (rows["net", "tvm"]["status"], rows["net", "tvm"]["options"]) == ("ok", {})
    sandbox.call("save", "latest", "net", "tvm", "kept")
    assert "Winograd" not in json.loads((sandbox.folder / "kept" / "artefact" / "kernels.json").read_text())


def test_an_lstm_of_any_width_is_exported(sandbox):
    model = sandbox.write("net.py", ANY_WIDTH)
    out, _ = sandbox.call(
        "check", model, "--dynamic", "--size=8x12,8x20", "--backend=onnxruntime", "--device=cpu", "--json"
    )
    assert [row["status"] for row in json.loads(out)["results"]] == ["ok"] * 4


@pytest.mark.fresh
def test_a_compiler_that_is_installed_and_cannot_be_imported_has_failed(sandbox):
    sandbox.write("site/onnxruntime/__init__.py", "import a_part_that_is_missing")
    sandbox.write("site/sitecustomize.py", "import sys; sys.modules['tvm'] = None")
    _, rows = sandbox.race(
        "check", "tiny.py", backends=["onnxruntime", "tvm"], status=1, PYTHONPATH=str(sandbox.folder / "site")
    )
    broken, absent = rows["tiny", "onnxruntime"], rows["tiny", "tvm"]
    assert (broken["status"], broken["stage"], absent["status"]) == ("failed", "load", "unavailable")
    assert "a_part_that_is_missing" in broken["reason"]


def test_a_model_and_a_backend_each_get_their_own_neighbours(sandbox):
    later = "def later():\n    import utils\n    return utils.OWNER\n"
    sandbox.write("models/net.py", f"import utils\n{later}")
    sandbox.write("backends/mine.py", f"import helper, utils.inner\nfrom utils import OWNER\n{later}")
    sandbox.write("backends/helper.py", "import utils")
    sandbox.write("models/utils.py", "OWNER = 'model'")
    sandbox.write("backends/utils/__init__.py", "OWNER = 'backend'")
    sandbox.write("backends/utils/inner.py", "from utils import OWNER")
    script = """
from pathlib import Path
from harness.core.user_code import import_file
net = import_file(Path("models/net.py").absolute(), "model")
mine = import_file(Path("backends/mine.py").absolute(), "backend")
print(net.utils.OWNER, net.later(), mine.OWNER, mine.later(), mine.helper.utils.OWNER, mine.utils.inner.OWNER)
"""
    printed = subprocess.check_output([sys.executable, "-P", "-c", script], cwd=sandbox.folder, text=True)
    assert printed.split() == ["model"] * 2 + ["backend"] * 4
