"""Each backend that is installed, on a real GPU, through the real command."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.gpu

DETECTOR = str(Path(__file__).parents[1] / "fixtures" / "small_detector.py")
COMPILERS = ("inductor", "onnxruntime", "tensorrt", "tvm")
MODELS = """
import torch
import torchvision
from torch import nn

class Overwrites(nn.Linear):
    def forward(self, x):
        return super().forward(x.mul_(2))

class Sifts(nn.Conv2d):
    def forward(self, x):
        y = super().forward(x)
        return y, (x > 0.9).nonzero()

class Crops(nn.Conv2d):
    def forward(self, x):
        regions = x.new_tensor([[0, 1.3, 2.1, 9.4, 12.2], [0, 4.6, 3.2, 14.1, 9.7]])
        return torchvision.ops.roi_align(super().forward(x), regions, 3, sampling_ratio=2, aligned=True)

class Repeats(nn.Linear):
    def forward(self, x, count):
        torch._check((rows := count.item()) >= 0)
        return super().forward(x).expand(rows, -1) * 2

class Transcendental(nn.Module):
    def forward(self, x):
        return (60 * x).sin(), (20 * x).exp(), (1 + x / 64).log()

class Determinant(nn.Linear):
    def forward(self, x):
        return torch.linalg.det(super().forward(x) + 4 * torch.eye(3, device=x.device)) * 2

class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.qkv, self.norm = nn.Embedding(500, 64), nn.Linear(64, 192), nn.LayerNorm(64)

    def forward(self, ids, mask):
        q, k, v = self.qkv(self.words(ids)).unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(q, k, v, (1 - mask[:, None, None].to(q.dtype)) * -1e4)
        return self.norm(attended.transpose(1, 2).flatten(2))

class Autocasts(nn.Linear):
    def forward(self, x):
        with torch.autocast("cuda"):
            return super().forward(x).float()

class Sized(nn.Conv2d):
    def forward(self, x):
        return super().forward(x), torch.tensor(list(x.shape[2:]), device=x.device)

def sized(): return Sized(3, 4, 3).eval(), (torch.randn(1, 3, 16, 16),)
def autocasts(): return Autocasts(64, 64).eval(), (torch.randn(4, 64),)
def normed():
    layers = nn.Conv2d(3, 8, 1), nn.GroupNorm(1, 8), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers).eval(), (torch.randn(1, 3, 128, 128),)
def wide(): return nn.Sequential(nn.Linear(1024, 1024), nn.ReLU(), nn.Linear(1024, 16)).eval(), (torch.randn(1, 1024),)
def pools():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.MaxPool2d(2), nn.Conv2d(8, 4, 1)).eval(), (torch.randn(1, 3, 16, 16),)
def overwrites(): return Overwrites(8, 8).eval(), (torch.randn(4, 8),)
def sifts(): return Sifts(3, 4, 3).eval(), (torch.rand(1, 3, 16, 16),)
def crops(): return Crops(3, 4, 1).eval(), (torch.randn(1, 3, 16, 16),)
def repeats(): return Repeats(8, 8).eval(), (torch.randn(1, 8), torch.tensor(5))
def transcendental(): return Transcendental().eval(), (torch.rand(64, 64),)
def determinant(): return Determinant(3, 3).eval(), (torch.rand(5, 3, 3),)
def text(): return Text().eval(), (torch.randint(500, (2, 16)), (torch.arange(16) < torch.tensor([[16], [9]])).long())
"""


def each(*names):
    return pytest.mark.parametrize("backend", names, indirect=True)


def all_ok(run):
    assert {row.status for row in run.rows} == {"ok"}, [(row.case, row.reason) for row in run.rows]
    return run.rows[-1]


@pytest.fixture
def models(sandbox):
    return sandbox.write("net.py", MODELS)


@each("inductor", "inductor:reduce-overhead", "onnxruntime", "tensorrt")
def test_nms_inside_the_model(check, backend):
    row = all_ok(check(DETECTOR, "--end-to-end", f"--backend={backend}"))
    assert row.boxes_compared > 0
    assert row.dropped_recipes is None
    if backend.startswith("inductor"):
        assert row.cuda_graph  # around the NMS


@each("tvm")
def test_tvm_fails_on_nms_by_its_plain_recipe(check, backend):
    """It has no GPU kernel for NMS, which tests/backends/test_for_cuda.py shows on that operator alone."""
    row = check(DETECTOR, "--end-to-end", f"--backend={backend}").rows[-1]
    assert (row.status, row.recipe) == ("failed", "plain")


@each("onnxruntime", "tvm")
def test_a_group_norm_over_many_values_in_half_precision(check, models, backend):
    row = all_ok(check(f"{models}:normed", f"--backend={backend}", precision="fp16"))
    assert row.dropped_recipes is None


@each("onnxruntime")
def test_onnxruntime_captures_a_graph_beside_a_constant_output(check, sandbox, models, backend):
    row = all_ok(check(f"{models}:sized", f"--backend={backend}"))
    assert (row.cuda_graph, row.dropped_recipes) == (True, None)
    sandbox.call("save", "latest", "net:sized", backend, "deploy")


def test_both_readers_of_one_export_work_with_weights_of_a_real_size(check, models, need):
    all_ok(check(f"{models}:wide", f"--backend={need('onnxruntime')}", f"--backend={need('tvm')}"))


@each("onnxruntime")
def test_onnxruntime_in_bf16_runs_or_says_what_it_lacks(check, models, backend):
    run = check("tiny.py", f"{models}:pools", f"--backend={backend}", precision="bf16")
    convolves, pools = (row for row in run.rows if row.backend == backend)
    assert (convolves.status, pools.status) == ("ok", "unavailable"), (convolves.reason, pools.reason)
    assert "MaxPool" in pools.reason


@each("inductor")
def test_a_models_own_autocast_is_judged_at_its_precision(check, models, backend):
    assert "computes in fp16" in all_ok(check(f"{models}:autocasts", f"--backend={backend}")).note


@each(*COMPILERS, "inductor:aot")
def test_one_build_serves_several_batches(check, backend):
    run = check("tiny.py", "--dynamic", "--batch=2,5", f"--backend={backend}")
    all_ok(run)
    assert sorted(row.batch for row in run.rows if row.backend == backend) == [2, 5]


@each(*COMPILERS)
def test_a_masked_text_model_in_half_precision(check, models, backend):
    assert all_ok(check(f"{models}:text", f"--backend={backend}", precision="fp16")).precision == "fp16"


@each("eager", *COMPILERS, "inductor:aot", "torchscript")
def test_a_saved_folder_runs_and_searches_for_kernels_as_the_race_did(check, sandbox, backend):
    row = all_ok(check("tiny.py", f"--backend={backend}"))
    # TVM captures no kernel that reads an input or writes an output, and this model has no other.
    assert row.cuda_graph == (backend in ("inductor", "onnxruntime", "tensorrt"))
    sandbox.call("save", "latest", "tiny", backend, "deploy")
    code = "import run, torch; print(list(run.model(run.example)[0].shape), torch.backends.cudnn.benchmark)"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=sandbox.folder / "deploy", text=True)
    assert out.strip() == f"[2, 4, 12, 10] {backend not in ('onnxruntime', 'tvm')}"


@each("inductor")
def test_cuda_graphs_that_inductor_skips_are_reported(check, models, backend):
    _, usual, strict = check(f"{models}:overwrites", "--backend=inductor", "--backend=inductor:reduce-overhead").rows
    assert (usual.status, usual.cuda_graph, strict.status) == ("ok", False, "failed")
    assert "mutated inputs" in usual.note
    assert "mutated inputs" in strict.reason


@each("onnxruntime", "tensorrt")
def test_an_output_whose_size_depends_on_the_data(check, models, backend):
    row = all_ok(check(f"{models}:sifts", f"--backend={backend}", "--quick", command="run"))
    assert (row.cuda_graph, row.latency_ms > 0) == (False, True)
    assert "without CUDA graphs" in row.note


@each("onnxruntime")
def test_operators_that_onnxruntime_runs_on_the_cpu_are_named(check, models, backend):
    assert "leaves the GPU for Det" in all_ok(check(f"{models}:determinant", f"--backend={backend}")).note


@each("onnxruntime")
def test_onnxruntime_is_channels_last_on_tensor_cores(check, sandbox, backend):
    all_ok(check("tiny.py", f"--backend={backend}", precision="fp16"))
    sandbox.call("save", "latest", "tiny", backend, "deploy")
    assert json.loads((sandbox.folder / "deploy/artefact/recipe.json").read_bytes())["provider"]["prefer_nhwc"] == "1"


@each("tensorrt")
@pytest.mark.parametrize("model", ["crops", "repeats"], ids=["one of its plug-ins", "an input that is a size"])
def test_a_tensorrt_engine_loads_in_another_process(check, models, backend, model):
    all_ok(check(f"{models}:{model}", f"--backend={backend}"))


@each("tvm")
def test_tvm_computes_fp32_without_fast_math(check, models, backend):
    all_ok(check(f"{models}:transcendental", f"--backend={backend}"))
