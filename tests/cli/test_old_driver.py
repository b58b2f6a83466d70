"""A machine with a GPU that PyTorch cannot use. The real CUDA runtime meets a stand-in for an old driver."""

import json
import subprocess
from types import SimpleNamespace

import pytest
import torch

from harness.backends import needs
from harness.core.manifest import TorchInfo
from harness.runner.planning import capabilities

DRIVER = """
extern "C" {
int cuDriverGetVersion(int *version) { *version = 12040; return 0; }
int nvmlInit() { return 0; }
int nvmlInit_v2() { return 0; }
int nvmlInitWithFlags(unsigned) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 1; return 0; }
}
"""


@pytest.mark.skipif(not str(torch.version.cuda).startswith("13"), reason="needs a PyTorch for CUDA 13")
@pytest.mark.fresh
@pytest.mark.slow
def test_an_old_driver_never_gives_a_run_on_the_cpu_unasked(sandbox):
    (folder := sandbox.folder / "driver").mkdir()
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        subprocess.run(
            ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", folder / name], input=DRIVER.encode(), check=True
        )
    old = {"LD_LIBRARY_PATH": str(folder)}
    said = sandbox.call("check", "tiny.py", status=2, **old)[1]
    assert "driver only for CUDA 12.4" in said
    assert "--device cpu" in said
    assert not (sandbox.folder / "results").exists()
    listed = json.loads(sandbox.call("list", "--json", **old)[0])["backends"]
    assert "CUDA 12.4" in next(one["reason"] for one in listed if one["name"] == "tensorrt")


@pytest.mark.parametrize(("capability", "usable"), [((7, 0), False), ((7, 5), True), ((8, 9), True), ((13, 0), True)])
def test_a_gpu_that_torch_has_no_kernels_for_is_named(monkeypatch, capability, usable):
    card = SimpleNamespace(
        device_count=lambda: 1,
        get_device_capability=lambda: capability,
        get_device_name=lambda: "Tesla V100",
        get_arch_list=lambda: ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120", "compute_120"],
    )
    monkeypatch.setattr(needs, "torch", SimpleNamespace(cuda=card, version=SimpleNamespace(cuda="13.0")))
    assert needs.gpu("cuda") is None if usable else "no kernels for the Tesla V100" in needs.gpu("cuda")


def test_a_gpu_beside_a_torch_without_cuda_is_mentioned(monkeypatch):
    monkeypatch.setattr(capabilities.gpu, "count", lambda: 1)
    assert "built without CUDA" in capabilities.unused_gpu_warnings(TorchInfo(gpu=None, cuda=None, commit=None))[0]
    assert not capabilities.unused_gpu_warnings(TorchInfo(gpu=None, cuda="13.0", commit=None))


def test_a_gpu_that_is_not_there_is_bad_input(sandbox):
    assert "cuda:7" in sandbox.call("check", "tiny.py", "--device=cuda:7", status=2, CUDA_VISIBLE_DEVICES="")[1]
