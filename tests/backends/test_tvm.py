import onnx
import pytest
import torch
import tvm
from torch import nn
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from harness import Workload
from harness.backends.tvm import compiler, graph, kernels, schedules
from harness.backends.tvm.kernels import Vectors
from harness.export import files

pytestmark = pytest.mark.filterwarnings("error:.*fits no schedule")

UNITS = [Vectors(16, 32), Vectors(8, 16), Vectors(4, 32)]


class Zoo(nn.Module):
    """Every rule, on sizes that divide by nothing, and operators that no rule matches."""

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
                nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(24, 37), nn.Softmax(1)),
                nn.Sequential(nn.Flatten(2), nn.Linear(19 * 23, 10), nn.LayerNorm(10), nn.GELU()),
            ]
        )
        self.residual = nn.Conv2d(24, 24, 3, padding=1)

    def forward(self, x):
        x = self.stem(x).relu()
        x = x + self.residual(x)
        rows = x.flatten(2)
        return [branch(x) for branch in self.branches], rows @ rows.mT, rows.topk(3)[0], rows.sum()


@pytest.fixture(scope="module")
def zoo(tmp_path_factory):
    torch.manual_seed(0)
    workload = Workload(module=Zoo().eval(), inputs=(torch.randn(2, 3, 37, 45),))
    files.write(workload, "onnx", folder := tmp_path_factory.mktemp("zoo"))
    return workload, folder / "model.onnx"


@pytest.mark.parametrize("unit", UNITS, ids=str)
@torch.no_grad()
def test_scheduled_kernels_equal_torch(zoo, unit, monkeypatch):
    workload, path = zoo
    monkeypatch.setattr(compiler, "_vectors", lambda _: unit)
    machine = relax.VirtualMachine(compiler.build(path, compiler.host(2)), tvm.cpu())
    got = machine["main"](tvm.runtime.tensor(workload.inputs[0].numpy()))
    branches, *rest = workload.module(*workload.inputs)
    for ours, theirs in zip(got, [*branches, *rest], strict=True):
        torch.testing.assert_close(torch.from_numpy(ours.numpy()), theirs, rtol=0, atol=1e-5 * theirs.abs().max())


@torch.no_grad()
def test_a_network_that_tvms_layout_pass_trips_on_still_builds(tmp_path):
    attention = nn.TransformerEncoderLayer(64, 4, 32, batch_first=True)
    module = nn.Sequential(nn.Conv2d(3, 17, 2, 2), nn.Flatten(2), attention).eval()
    files.write(Workload(module=module, inputs=(picture := torch.randn(2, 3, 16, 16),)), "onnx", tmp_path)
    machine = relax.VirtualMachine(compiler.build(tmp_path / "model.onnx", compiler.host(2)), tvm.cpu())
    got = machine["main"](tvm.runtime.tensor(picture.numpy()))
    torch.testing.assert_close(torch.from_numpy(got.numpy()), module(picture))


def test_convolutions_are_tiled_parallel_and_vectorised(zoo):
    with compiler.host(2):
        module = schedules.apply(graph.fused_kernels(from_onnx(onnx.load(zoo[1])), UNITS[1]), UNITS[1])
    scripts = [function.script() for _, function in module.functions_items()]
    tiled = [script for script in scripts if f"{kernels.TILES}_update" in script]
    assert len(tiled) == 10  # eight dense or depthwise convolutions, and two linear layers
    assert all("T.parallel" in script and "T.unroll" in script for script in tiled)
    assert all("T.vectorized" in script for script in tiled)


@pytest.mark.parametrize("unit", UNITS, ids=str)
@pytest.mark.parametrize(("columns", "channels"), [(7, 2048), (152, 256), (19, 80), (1, 1000), (112, 24)])
def test_tiles_fit_the_registers(unit, columns, channels):
    tile = kernels.choose_tile(columns, channels, unit, depthwise=False)
    assert tile.columns * tile.channels // unit.lanes < unit.registers
    assert channels % kernels.choose_tile(columns, channels, unit, depthwise=True).channels == 0


@pytest.mark.skipif(
    not tvm.runtime.enabled("cuda") and not tvm.get_global_func("target.build.cuda", True), reason="no CUDA"
)
def test_a_gpu_target_gets_cuda_kernels(tmp_path):
    module = nn.Sequential(
        nn.Conv2d(3, 8, 3), nn.GroupNorm(2, 8), nn.ReLU6(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(72, 5)
    )
    files.write(Workload(module=module.eval(), inputs=(torch.randn(1, 3, 8, 8),)), "onnx", tmp_path)
    built = compiler.build(tmp_path / "model.onnx", tvm.target.Target({"kind": "cuda", "arch": "sm_90"}, host="llvm"))
    assert "__global__" in built.mod.imports[0].imports[0].inspect_source()
