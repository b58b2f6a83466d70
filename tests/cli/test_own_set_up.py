"""Models and files on which torchderby's own set-up could fail a compiler, through the real command."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

HEAD = "import torch\nfrom torch import nn\n"
WIDE = """
def build():
    return nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 16)).eval(), torch.randn(1, 1024)
"""
CHECKED_BLOCKS = """
class Block(nn.Linear):
    def forward(self, x):
        x = super().forward(x)
        if x.isnan().any():
            raise ValueError("NaN")
        return x.tanh()

class Net(nn.ModuleList):
    def forward(self, x):
        for block in self:
            x = x + block(x)
        return x

def build():
    return Net(Block(8, 8) for _ in range(12)).eval(), torch.randn(2, 8)
"""
CASCADE = """
class Cascade(nn.Module):
    def __init__(self):
        super().__init__()
        self.small, self.large = (nn.Sequential(nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 32, 3)) for _ in range(2))

    def forward(self, x):
        first = self.small(x)
        return torch.cond(first.mean() < 0, lambda x, first: self.large(x), lambda x, first: first.clone(), (x, first))

def build():
    return Cascade().eval(), torch.randn(1, 3, 16, 16)
"""
FORCES = """
class Forces(nn.Linear):
    def forward(self, positions):
        with torch.enable_grad():
            energy = super().forward(positions.requires_grad_()).tanh().sum()
            return torch.autograd.grad(energy, positions)[0]

def build():
    return Forces(6, 6).eval(), torch.randn(5, 6)
"""
AUTOCAST = """
class Net(nn.Sequential):
    def forward(self, x):
        with torch.autocast("cpu"):
            return super().forward(x).float()

def build():
    return Net(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32)).eval(), torch.randn(8, 32)
"""


def check(sandbox, source, *flags, backends, status=0, command="check"):
    _, rows = sandbox.race(
        command, sandbox.write("net.py", HEAD + source), "--threads=1", *flags, backends=backends, status=status
    )
    return {backend: row for (_, backend), row in rows.items()}


def test_freezing_that_reaches_the_recompile_limit_is_dropped(sandbox):
    row = check(sandbox, CHECKED_BLOCKS, "--option=inductor.cpp_wrapper=false", backends=["inductor"])["inductor"]
    assert (row["status"], row["recipe"], row["recompilations"]) == ("ok", "plain", 0)
    assert row["graph_breaks"] >= 1
    assert row["dropped_recipes"].startswith("The recipe freezing failed at compile")


def test_a_branch_by_torch_cond_runs_and_is_saved(sandbox):
    assert check(sandbox, CASCADE, backends=["onnxruntime"])["onnxruntime"]["status"] == "ok"
    sandbox.call("save", "latest", "net", "onnxruntime", "deploy")


def test_a_model_that_takes_gradients_runs_in_eager_and_is_saved(sandbox):
    row = check(sandbox, FORCES, "--budget=1", backends=["eager"], command="run")["eager"]
    assert (row["status"], row["recipe"], row["latency_ms"] > 0) == ("ok", "plain", True)
    sandbox.call("save", "latest", "net", "eager", "deploy")


def test_a_sparse_input_is_refused_before_any_build(sandbox):
    source = "def build():\n    return nn.Linear(8, 8), torch.eye(8).to_sparse()"
    assert "input is a sparse_coo tensor" in sandbox.call("check", sandbox.write("net.py", HEAD + source), status=2)[1]


def test_a_models_own_autocast_is_judged_at_its_precision(sandbox):
    doubled = sandbox.write("doubled.py", "def compile(module, example_inputs):\n    return lambda x: 2 * module(x)")
    rows = check(sandbox, AUTOCAST, backends=[doubled], status=1)
    assert (rows["eager"]["status"], rows["doubled"]["status"]) == ("ok", "wrong")
    assert "computes in bf16" in rows["eager"]["note"]


def test_the_newer_precision_flags_are_reset_in_a_model_and_named_in_a_backend(sandbox):
    flags = {"for_gpus": 'cuda.matmul.fp32_precision = "tf32"', "for_cpus": 'mkldnn.matmul.fp32_precision = "bf16"'}
    compile_it = "def compile(module, example_inputs):\n    return module"
    files = [sandbox.write(f"{name}.py", f"{HEAD}torch.backends.{flag}\n{compile_it}") for name, flag in flags.items()]
    in_model = 'torch.backends.fp32_precision = "tf32"\ntorch.backends.cudnn.conv.fp32_precision = "ieee"'
    rows = check(sandbox, in_model + WIDE, backends=[*files, "onnxruntime"], status=1)
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "failed", "ok"]
    assert "torch.backends.mkldnn.matmul.fp32_precision to bf16" in rows["for_cpus"]["reason"]


def test_linked_weights_are_read_only_from_the_models_own_folder(sandbox):
    sandbox.write("net.py", HEAD + WIDE)
    export = "import torch, net; model, x = net.build(); torch.onnx.export(model, (x,), 'model.onnx')"
    subprocess.run([sys.executable, "-c", export], cwd=sandbox.folder, check=True, capture_output=True)
    for folder in ("snapshot", "elsewhere"):
        (sandbox.folder / folder).mkdir()
        (sandbox.folder / folder / "model.onnx.data").symlink_to("../model.onnx.data")
    (sandbox.folder / "snapshot" / "model.onnx").symlink_to("../model.onnx")
    (sandbox.folder / "elsewhere" / "model.onnx").write_bytes((sandbox.folder / "model.onnx").read_bytes())
    _, rows = sandbox.race("check", "snapshot/model.onnx", backends=["onnxruntime"])
    assert {row["status"] for row in rows.values()} == {"ok"}
    assert "a link to another folder" in sandbox.call("check", "elsewhere/model.onnx", status=2)[1]


@pytest.mark.fresh
def test_another_environment_never_borrows_our_compiler(sandbox):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", sandbox.folder / "bare"], check=True)
    backends = ["openvino@bare", "executorch@bare", "coreml@bare"]
    _, rows = sandbox.race("check", "tiny.py", backends=backends, status=1)
    for row in (rows["tiny", backend] for backend in backends):
        assert (row["status"], row["reason"].startswith("Its Python ")) == ("unavailable", True)
