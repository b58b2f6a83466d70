"""Test that CONTRIBUTING.md's example of a new kind of workload works as it is written there."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from harness.core.paths import ROOT

CLASSIFIER = """
import torch
from torch import nn

def build():
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(48, 5)).eval(), (torch.randn(2, 3, 4, 4),)
"""
CALL_BOTH_WAYS = """
import numpy as np, runtime
model, images = runtime.load(), np.random.default_rng(0).standard_normal((2, 3, 4, 4), np.float32)
np.testing.assert_allclose(model([images])[0], model([images[..., ::-1]])[0], atol=1e-6)
"""


@pytest.mark.slow
def test_a_kind_is_one_package_and_one_entry(tmp_path):
    for package in ("harness", "suites"):
        shutil.copytree(ROOT / package, tmp_path / "copy" / package)
    files = re.findall(r"```python\n# (harness/programs/\S+)\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)
    for name, source in files:
        (tmp_path / "copy" / name).parent.mkdir(exist_ok=True)
        (tmp_path / "copy" / name).write_text(source)
    registry = tmp_path / "copy/harness/programs/registry.py"
    entry = "from harness.programs import mirrored\nKINDS = (mirrored.KIND,"
    registry.write_text(registry.read_text().replace("KINDS = (", entry))
    (tmp_path / "net.py").write_text(CLASSIFIER)

    def torchderby(*words):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "copy"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
        command = [sys.executable, "-m", "harness", *words, "--json"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    flags = "net.py", "--task=mirrored", "--backend=onnxruntime", "--device=cpu"
    rows = json.loads(torchderby("check", *flags).stdout)["results"]
    assert [(row["program"], row["status"]) for row in rows] == [("mirrored", "ok")] * 2
    assert torchderby("save", "latest", "net", "onnxruntime", "kept").returncode == 0
    subprocess.run([sys.executable, "-c", CALL_BOTH_WAYS], cwd=tmp_path / "kept", check=True)
    refused = torchderby("explain", *flags)
    assert (refused.returncode, "this call has two" in refused.stderr) == (2, True)
