"""Compile whole networks with the graph rules and our kernels, and compare the results with PyTorch."""

import collections
import copy
import re

import onnx
import onnxruntime
import pytest
import torch
import tvm
from torch import nn
from torch.export import Dim
from tvm import relax

import harness
from harness import compile_for_tvm
from harness.backends.tvm import compiler, importing, stock
from harness.backends.tvm.kernels import graph, lowering, memory
from harness.backends.tvm.kernels.writer import Cpu

pytestmark = pytest.mark.slow

# These CPUs have the vector units of AVX-512 and AVX2.
CPUS = [Cpu(16, 32, 2, 2**18), Cpu(8, 16, 3, 2**16)]


class Zoo(nn.Module):
    """Exercises the graph rules on sizes that do not fill whole tiles, and includes operators that no rule matches."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 24, 7, 2, 3)
        self.branches = nn.ModuleList(
            [
                nn.Conv2d(24, 255, 1),
                nn.Conv2d(24, 1, 3, padding=1),
                nn.Conv2d(24, 40, (3, 5), (2, 1), (0, 4), dilation=(1, 2), bias=False),
                nn.Conv2d(24, 24, 5, 2, 2, groups=24),
                nn.Sequential(nn.Conv2d(24, 7, 1, 2), nn.SiLU(), nn.Conv2d(7, 7, 3, groups=7), nn.ReLU6()),
                nn.Conv2d(24, 48, 3, groups=24),
                nn.Conv2d(24, 8, 3, groups=2),
                nn.ConvTranspose2d(24, 4, 2, 2),
                nn.Sequential(nn.GroupNorm(3, 24), nn.MaxPool2d(3, 2, 1), nn.Upsample(scale_factor=2)),
                nn.Sequential(nn.AvgPool2d(3, 2, 1), nn.BatchNorm2d(24), nn.Upsample(size=(7, 30), mode="bilinear")),
                nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 37), nn.Softmax(1)),
                nn.Sequential(nn.Flatten(2), nn.Linear(19 * 23, 10), nn.LayerNorm(10), nn.GELU()),
            ]
        )
        self.residual = nn.Conv2d(24, 24, 3, padding=1)
        self.gate = nn.Conv2d(24, 24, 1)
        self.joined = nn.Conv2d(24 + 9 + 15, 5, 3, 2, 1)

    def forward(self, x):
        x = self.stem(x).relu()
        x = x + self.residual(x)
        rows = x.flatten(2)
        left, right = x.split([9, 15], 1)
        return (
            *(branch(x) for branch in self.branches),
            self.joined(torch.cat([right.tanh(), x, left], 1)),
            torch.cat([right, left, right], 1)[:, 1:, ::2, 3:],
            x * self.gate(x.mean((2, 3), keepdim=True)).sigmoid(),
            x.amax(1),
            x.sum(2),
            rows @ rows.mT,
            rows.topk(3)[0],
            rows.argmax(1),
            rows.sum(),
            rows > 1,
        )


class Pyramid(nn.Module):
    """Contains the layers that are typical of an object detector."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 32, 3, 2, 1), nn.SiLU(), nn.Conv2d(32, 32, 3, 1, 1), nn.GroupNorm(4, 32))
        self.down = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Conv2d(32, 32, 5, 1, 2, groups=32), nn.ReLU6())
        self.head = nn.Conv2d(64, 21, 1)
        self.classes = nn.Linear(32, 5)

    def forward(self, x):
        x = self.stem(x)
        dense = self.head(torch.cat([x, self.down(x) + x], 1)).sigmoid()
        return dense.permute(0, 2, 3, 1), self.classes(x.mean((2, 3))).softmax(1)


@torch.no_grad()
def exported(module, example, folder, **options):
    """Export the module to `model.onnx` in the folder, and return the imported Relax module."""
    torch.onnx.export(module.eval(), (example,), folder / "model.onnx", verbose=False, **options)
    return importing.imported(folder / "model.onnx")[0]


@torch.no_grad()
def assert_equals_torch(executable, module, example):
    actual = relax.VirtualMachine(executable, tvm.cpu())["main"](tvm.runtime.tensor(example.numpy()))
    expected = copy.deepcopy(module).double()(example.double())
    for ours, theirs in zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]:
        ours, theirs = torch.from_numpy(ours.numpy()).double(), theirs.double()
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max())


def kernels_of(imported):
    with stock.host(2):
        fused = graph.fused_kernels(imported)
    return compiler.kernels(fused, CPUS[0], {})


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    torch.manual_seed(0)
    module = Zoo()
    image = torch.randn(2, 3, 37, 45)
    return module, image, exported(module, image, tmp_path_factory.mktemp("zoo"))


@pytest.fixture(scope="module")
def pyramid(tmp_path_factory):
    torch.manual_seed(0)
    module = Pyramid()
    free = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC, 3: Dim.DYNAMIC}]
    return module, exported(module, torch.randn(2, 3, 64, 80), tmp_path_factory.mktemp("free"), dynamic_shapes=free)


@pytest.mark.parametrize("cpu", CPUS, ids=str)
def test_kernels_equal_torch(zoo, cpu, monkeypatch):
    module, image, imported = zoo
    monkeypatch.setattr(compiler, "cpu_of", lambda _: cpu)
    executable, notes, *_ = compiler.build(imported, stock.host(2))
    assert notes == []
    assert_equals_torch(executable, module, image)


def test_one_build_serves_every_batch_and_size(pyramid):
    module, imported = pyramid
    executable, notes, *_ = compiler.build(imported, stock.host(2), [((2, 3, 64, 80),)])
    assert ["same tiled" in note for note in notes] == [True]
    for batch, height, width in [(2, 64, 80), (1, 37, 91), (5, 3, 2), (1, 1, 1)]:
        assert_equals_torch(executable, module, torch.randn(batch, 3, height, width))


def test_a_detectors_parts_stay_channels_last_and_get_their_kernels(pyramid):
    kernels = kernels_of(pyramid[1])
    kinds = collections.Counter(type(lowered.kernel).__name__ for lowered in kernels.values() if lowered.kernel)
    assert kinds == {"Direct": 3, "Winograd": 1, "Grouped": 1}
    # The input is transposed, and so is the ReLU6, because `_restore_clip` does not match a Clip of symbolic size.
    assert sum("transpose" in name for name in kernels) == 2
    assert any("moments" in name for name in kernels)
    assert not any("concat" in name for name in kernels)
    scripts = [lowered.function.script() for lowered in kernels.values()]
    assert all("T.vectorized" in script and "T.exp" not in script and "T.sigmoid" not in script for script in scripts)


def test_every_product_gets_register_tiles(zoo):
    kernels = kernels_of(zoo[2])
    assert not [name for name in kernels if "conv2d" in name or "matmul" in name]
    assert all(lowered.operations for name, lowered in kernels.items() if "convolution" in name or "product" in name)


def test_the_public_function_takes_a_file_or_a_module_and_builds_for_another_cpu(tmp_path):
    module = nn.Sequential(nn.Conv1d(32, 64, 5, groups=2), nn.GELU())
    image = torch.randn(1, 32, 19)
    imported = exported(module, image, tmp_path)
    for model, cpu in ((str(tmp_path / "model.onnx"), "generic"), (imported, None)):
        compile_for_tvm(model, threads=2, cpu=cpu).export_library(str(library := tmp_path / f"{cpu}.so"))
        assert b"convolution" in library.read_bytes()
        assert_equals_torch(tvm.runtime.load_module(str(library)), module, image)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 5, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(10, 7, bidirectional=True, bias=False)

    def forward(self, x):
        steps, (last, cell) = self.lstm(x)
        return last, cell, *self.gru(steps)


def test_recurrent_layers_are_unrolled_and_the_row_says_so(tmp_path):
    module = Recurrent()
    sequences = torch.randn(3, 4, 6)
    executable, notes, *_ = compiler.build(exported(module, sequences, tmp_path), stock.host(2))
    assert notes == []
    assert_equals_torch(executable, module, sequences)
    assert importing.imported(tmp_path / "model.onnx")[1] == [
        f"TVM's importer has no {op_type}, so torchderby unrolled its steps." for op_type in ("LSTM", "GRU")
    ]


@pytest.mark.parametrize(("op_type", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_unrolling_a_reverse_layer_keeps_its_results(op_type, gates):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["": 20]>
        main (float[5, 2, 3] x, float[1, {4 * gates}, 3] w, float[1, {4 * gates}, 4] r, float[1, {8 * gates}] b)
        => (float[5, 1, 2, 4] y, float[1, 2, 4] h)
        {{ y, h = {op_type}<hidden_size = 4, direction = "reverse">(x, w, r, b) }}""")
    feed = {
        value.name: torch.randn([d.dim_value for d in value.type.tensor_type.shape.dim]).numpy()
        for value in model.graph.input
    }
    expected = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert [op_type in note for note in importing.rewrite(model)] == [True]
    actual = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    torch.testing.assert_close(actual, expected)


class AudioAndVideo(nn.Module):
    """Exercises the rules with one and three spatial axes, and transposes of sizes that do not fill whole tiles."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 36, 5, 2, 2), nn.GroupNorm(4, 36), nn.GELU(), nn.MaxPool1d(2))
        self.up = nn.Sequential(nn.AvgPool1d(3, 1, 1), nn.InstanceNorm1d(36), nn.ConvTranspose1d(36, 18, 4, 2, 1))
        self.clips = nn.Sequential(nn.Conv3d(2, 20, 3, padding=1), nn.MaxPool3d(2), nn.Conv3d(20, 5, 1))

    def forward(self, x):
        features = self.stem(x)
        masked = torch.where(features.mT.flip(1) > 0, features.mT, -1.0)
        return self.up(features), masked.contiguous(), masked.mT @ masked, self.clips(x.view(2, 2, 4, 5, 7))


def test_one_and_three_spatial_axes(tmp_path):
    module = AudioAndVideo()
    sounds = torch.randn(2, 2, 140)
    executable, notes, *_ = compiler.build(exported(module, sounds, tmp_path), stock.host(2))
    assert notes == []
    assert_equals_torch(executable, module, sounds)


class GatherByArgmax(nn.Module):
    def forward(self, x):
        return x.gather(1, x[..., 0].argmax(1)[:, None, None].expand(-1, -1, 4))


def test_a_tensor_with_a_free_batch_is_expanded(tmp_path):
    imported = exported(GatherByArgmax(), torch.randn(2, 5, 4), tmp_path, dynamic_shapes=[{0: Dim.DYNAMIC}])
    assert_equals_torch(compiler.build(imported, stock.host(2)).executable, GatherByArgmax(), torch.randn(3, 5, 4))


def test_a_slice_with_bounds_that_are_inputs_keeps_the_graph_rules():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 20]>
        main (float[9, 2] x, int64[1] start, int64[1] end) => (float[n, 4] y)
        <float[2, 4] w = {1, 2, 3, 4, 5, 6, 7, 8}>
        { z = MatMul(x, w) \n part = Slice(z, start, end) \n y = Relu(part) }""")
    executable, notes, kinds, _ = compiler.build(stock.imported(model), stock.host(2))
    assert (notes, kinds) == ([], ["Loops", "Direct"])
    x = torch.randn(9, 2)
    main = relax.VirtualMachine(executable, tvm.cpu())["main"]
    for start, end in [(2, 7), (-3, 100)]:
        actual = main(
            *(tvm.runtime.tensor(tensor.numpy()) for tensor in (x, torch.tensor([start]), torch.tensor([end])))
        )
        torch.testing.assert_close(
            torch.from_numpy(actual.numpy()), (x @ torch.arange(1.0, 9).view(2, 4))[start:end].relu()
        )


def test_tensors_share_buffers_and_the_largest_choose_first(tmp_path):
    widths = [64, 16, 16, 64, 64, 16, 1]
    module = nn.Sequential(*(nn.Conv2d(a, b, 3, padding=1) for a, b in zip([16, *widths], widths, strict=False)))
    with stock.host(2):
        planned = memory.plan(graph.fused_kernels(exported(module, torch.randn(1, 16, 8, 8), tmp_path)))
    sizes = re.findall(r"alloc_storage\(R.shape\(\[(\d+)", planned["main"].script())
    assert [int(size) // (4 * 8 * 8) for size in sizes] == [64, 64, 16]


def test_attention_after_a_convolution(tmp_path):
    attention = nn.TransformerEncoderLayer(64, 4, 32, batch_first=True)
    module = nn.Sequential(nn.Conv2d(3, 17, 2, 2), nn.Flatten(2), attention)
    image = torch.randn(2, 3, 16, 16)
    executable, notes, *_ = compiler.build(exported(module, image, tmp_path), stock.host(2))
    assert notes == []
    assert_equals_torch(executable, module, image)


@pytest.mark.parametrize(("part", "name", "said"), [(graph, "rewrite", "unfused"), (lowering, "lower", "TVM's own")])
def test_a_fault_in_our_rules_is_logged_and_a_plainer_recipe_is_built(tmp_path, monkeypatch, caplog, part, name, said):
    module = nn.Sequential(nn.Conv2d(3, 5, 3), nn.SiLU())
    image = torch.randn(1, 3, 9, 8)
    monkeypatch.setattr(part, name, lambda *_: 1 / 0)
    executable = harness.compile_for_tvm(exported(module, image, tmp_path), threads=2)
    assert said in caplog.text
    assert "ZeroDivisionError" in caplog.text
    assert_equals_torch(executable, module, image)


@pytest.mark.skipif(
    not tvm.runtime.enabled("cuda") and not tvm.get_global_func("target.build.cuda", True), reason="no CUDA"
)
def test_a_gpu_target_gets_cuda_kernels(tmp_path):
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
    )
    target = tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm")
    built = stock.build(exported(module, torch.randn(1, 3, 8, 8), tmp_path), target)
    assert "__global__" in built.executable.mod.imports[0].imports[0].inspect_source()
