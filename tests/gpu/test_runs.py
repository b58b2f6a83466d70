"""What a run on a real GPU measures, records and refuses."""

import json
import os
import subprocess
import sys

import pytest
import torch

import harness
from harness.runner.host import gpu

pytestmark = pytest.mark.gpu

# cuDNN has many kernels to choose from for it, and its last sum is atomic.
UNREPEATABLE = """
import torch
from torch import nn

class Net(nn.Sequential):
    def forward(self, x):
        values = super().forward(x).flatten()
        return values.new_zeros(997).index_add(0, torch.arange(len(values), device=x.device) % 997, values.abs())

def build():
    layers = nn.Conv2d(32, 64, 3), nn.ReLU(), nn.ConvTranspose2d(64, 16, 3)
    return Net(*layers).eval(), (torch.randn(2, 32, 40, 40),)
"""
IN_TF32 = """
import torch

def compile(module, example_inputs):
    def run(x):
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=True):
            return module(x)
    return run
"""
WIDE = """
import torch

def build():
    return torch.nn.Sequential(torch.nn.Conv2d(64, 64, 3), torch.nn.ReLU()).eval(), (torch.randn(4, 64, 32, 32),)
"""
HOARDS = """
import torch

def compile(module, example_inputs):
    module.hoard = torch.ones(500_000_000, device="cuda")
    return module
"""
# Each process notes whether another is there.
LONELY = """
import os, pathlib

def compile(module, example_inputs):
    if any(os.path.exists(f"/proc/{file.read_text()}") for file in pathlib.Path().glob("*.pid")):
        pathlib.Path("crowded").touch()
    pathlib.Path(__file__).with_suffix(".pid").write_text(str(os.getpid()))
    return module
"""


@pytest.mark.own_cache
def test_a_second_run_builds_nothing_again(check, sandbox):
    sandbox.write("net.py", UNREPEATABLE)
    first, second = (check("net.py", "--backend=torchscript") for _ in range(2))
    assert [[row.status for row in run.rows] for run in (first, second)] == [["ok", "ok"]] * 2
    assert first.manifest.plan.models[0].cache == second.manifest.plan.models[0].cache
    assert (first.rows[1].cached, second.rows[1].cached) == (False, True)


def test_tf32_that_is_called_fp32_is_wrong(check, sandbox):
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no TF32")
    run = check(sandbox.write("net.py", WIDE), f"--backend={sandbox.write('cheat.py', IN_TF32)}", precision="fp32,tf32")
    assert (run.rows[1].precision, run.rows[1].status) == ("fp32", "wrong")
    strict, loose = (row.error for row in run.rows if row.backend == "eager")
    assert loose > 20 * strict


def test_another_user_of_the_gpu_withholds_the_speed_up(check, sandbox):
    held = torch.ones(1, device="cuda")  # by this process, which is none of the run's
    run = check("tiny.py", "--backend=eager:channels-last", "--budget=1", command="run")
    assert [(row.status, row.verdict, row.speedup) for row in run.rows] == [("ok", "unclear", None)] * 2
    assert any("other processes were using the GPU" in warning for warning in run.manifest.warnings)
    assert run.manifest.plan.models[0].gpu.other_processes >= held.item()
    assert all(row.device_ms > 0 and row.host_latency_ms > 0 for row in run.rows)


def test_the_gpu_is_chosen_described_and_its_memory_counted(check, sandbox):
    last = torch.cuda.device_count() - 1
    run = check("tiny.py", f"--backend={sandbox.write('hoards.py', HOARDS)}", f"--device=cuda:{last}")
    assert (run.manifest.plan.gpu_index, run.manifest.machine.gpu) == (last, torch.cuda.get_device_name(last))
    assert [(row.device, row.status) for row in run.rows] == [("cuda", "ok")] * 2
    assert run.manifest.gpu.driver
    assert run.manifest.torch.cudnn == torch.backends.cudnn.version()
    assert str(torch.cuda.get_device_properties(last).uuid) not in (run.folder / "run.json").read_text()
    assert "no such GPU" in sandbox.call("check", "tiny.py", f"--device=cuda:{last + 1}", status=2)[1]


def test_in_exclusive_mode_one_worker_has_the_gpu_at_a_time(sandbox, monkeypatch):
    """Only the driver's answer is changed, since setting the mode takes root."""
    exclusive = gpu.pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS
    monkeypatch.setattr(gpu.pynvml, "nvmlDeviceGetComputeMode", lambda _: exclusive)
    monkeypatch.chdir(sandbox.folder)
    files = [sandbox.write(f"{name}.py", LONELY) for name in ("one", "other")]
    with pytest.warns(UserWarning):
        rows = harness.run("tiny.py", backends=files, precision="fp32", quick=True, cache=sandbox.cache / "torchderby")
    assert (list(rows.status), (sandbox.folder / "crowded").exists()) == (["ok"] * 3, False)
    assert any("exclusive-process mode" in warning for warning in rows.attrs["warnings"])


@pytest.mark.parametrize("backend", ["inductor", "onnxruntime", "tensorrt", "tvm"], indirect=True)
def test_explain_profiles_on_the_gpu(check, backend):
    run = check("tiny.py", f"--backend={backend}", command="explain")
    found = json.loads(run.read_file(run.rows[-1].diagnosis))
    assert found.get("total_ms", 0) > 0, found
    assert found["baseline_ms"] > 0


@pytest.mark.parametrize(("statement", "status"), [("torch.cuda.is_available()", 0), ("torch.cuda.init()", 1)])
def test_a_fork_server_ends_only_if_an_import_starts_cuda(tmp_path, statement, status):
    (tmp_path / "library.py").write_text(f"import torch\n{statement}")
    probe = "import torch; from harness.worker import fork_server; fork_server._import_for_forks('library')"
    path = os.pathsep.join([str(tmp_path), *sys.path])
    assert subprocess.run([sys.executable, "-c", probe], env=os.environ | {"PYTHONPATH": path}).returncode == status
