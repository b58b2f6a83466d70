"""Compare single kernels with PyTorch in float64, on sizes that do not fill whole tiles or vectors."""

import numpy as np
import pytest
import torch
import tvm
from tvm import te, tirx, topi

from harness.backends.tvm import compiler, stock
from harness.backends.tvm.kernels import lowering, operators, tiles
from harness.backends.tvm.kernels.operators import Window
from harness.backends.tvm.kernels.writer import Cpu, index

# These CPUs have the vector units of AVX-512, AVX2 and NEON.
CPUS = [Cpu(16, 32, 2, 2**18), Cpu(8, 16, 3, 2**16), Cpu(4, 32, 1, 2**20)]


def window(size=(1, 1), strides=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1):
    return Window(size, strides, padding, dilation, groups)


SAME = window((3, 3), padding=(1, 1, 1, 1))
EPS = np.finfo(np.float32).eps

# Each entry holds the expected kernel, the input's (batch, height, width), the channels of each source, the output
# channels and the window.
CONVOLUTIONS = {
    "one pixel": ("Direct", (1, 1, 1), [67], 131, window()),
    "fewer pixels than a tile": ("Direct", (1, 1, 5), [16], 3, window()),
    "deep": ("Direct", (1, 13, 7), [1536], 96, window()),
    "deep and prime": ("Direct", (1, 5, 5), [1031], 70, window()),
    "joined": ("Direct", (2, 9, 11), [24, 7, 600], 40, window()),
    "joined and padded": ("Direct", (1, 9, 11), [16, 5], 33, SAME),
    "strided": ("Direct", (2, 15, 12), [130], 65, window((3, 3), (2, 2), (0, 1, 1, 0))),
    "dilated": ("Direct", (1, 11, 13), [9], 17, window((3, 2), (1, 3), (4, 0, 4, 0), (4, 2))),
    "patches": ("Direct", (2, 21, 18), [3], 20, window((4, 4), (4, 4))),
    "winograd": ("Winograd", (2, 37, 29), [48], 85, SAME),
    "winograd unpadded": ("Winograd", (1, 41, 43), [64], 64, window((3, 3))),
    "winograd small": ("Winograd", (1, 13, 14), [256], 256, SAME),
    "winograd joined": ("Winograd", (1, 30, 33), [16, 48], 70, SAME),
    "winograd large": ("Winograd", (1, 37, 41), [192], 250, SAME),
    "depthwise": ("Grouped", (2, 9, 47), [37], 37, window((3, 3), padding=(1, 1, 1, 1), groups=37)),
    "depthwise strided": ("Grouped", (1, 13, 31), [48], 48, window((5, 5), (2, 2), (1, 1, 2, 2), groups=48)),
    "depthwise dilated": ("Grouped", (1, 5, 3), [3], 3, window((7, 3), (1, 1), (3, 4, 3, 4), (1, 4), 3)),
}


def run(tensors, cpu, arrays, shape, sizes=None):
    """Schedule, compile and run a tensor expression. Return the convolution kernel, if any, and the result."""
    lowered = lowering.lower(te.create_prim_func(tensors), cpu, sizes or {})
    arrays = list(arrays)
    if lowered.kernel:
        arrays[lowered.weights] = lowered.kernel.pack(arrays[lowered.weights])
    result = tvm.runtime.tensor(np.full(shape, np.nan, np.float32))
    library = compiler.machine_code(tvm.IRModule({"main": lowered.function}), stock.host(2))
    library.jit()["main"](*map(tvm.runtime.tensor, arrays), result)
    return lowered.kernel, result.numpy()


def placeholder(*shape):
    return te.placeholder([index(side) for side in shape])


def check_convolution(layer, cpu, symbolic):
    """Check that a convolution with a bias and a residual gets the expected kernel and the right result."""
    expected_kernel, pixels, depths, channels, window = CONVOLUTIONS[layer]
    torch.manual_seed(0)
    sources = [torch.randn(*pixels, depth) for depth in depths]
    weights = torch.randn(*window.size, sum(depths) // window.groups, channels)
    top, left, bottom, right = window.padding
    padded = torch.nn.functional.pad(torch.cat(sources, 3).permute(0, 3, 1, 2), (left, right, top, bottom))
    geometry = (window.strides, 0, window.dilation, window.groups)
    sums = torch.conv2d(padded.double(), weights.permute(3, 2, 0, 1).double(), None, *geometry).permute(0, 2, 3, 1)
    bias, residual = torch.randn(channels), torch.randn(sums.shape)

    sides = [tirx.Var(name, "int64") for name in "nhw"] if symbolic else pixels
    spans = [sum(window.padding[a::2]) - (window.size[a] - 1) * window.dilation[a] - 1 for a in (0, 1)]
    shape = [sides[0], *((sides[1 + a] + spans[a]) // window.strides[a] + 1 for a in (0, 1)), channels]
    inputs = [*(placeholder(*sides, depth) for depth in depths), placeholder(*weights.shape)]
    added = [placeholder(channels), placeholder(*shape)]
    result = operators.convolution(window, inputs[:-1], inputs[-1], added[1].shape) + added[0] + added[1]
    arrays = [tensor.numpy() for tensor in (*sources, weights, bias, residual)]
    kernel, actual = run([*inputs, *added, result], cpu, arrays, sums.shape, dict(zip("nhw", pixels, strict=True)))
    assert type(kernel).__name__ == expected_kernel
    np.testing.assert_allclose(actual, sums + bias + residual, rtol=0, atol=32 * EPS * sums.abs().max().item())


@pytest.mark.parametrize("cpu", CPUS, ids=str)
@pytest.mark.parametrize("layer", CONVOLUTIONS)
def test_convolutions(layer, cpu):
    check_convolution(layer, cpu, symbolic=False)


@pytest.mark.parametrize("layer", ["fewer pixels than a tile", "joined", "strided", "winograd", "depthwise strided"])
def test_convolutions_of_symbolic_size(layer):
    check_convolution(layer, CPUS[0], symbolic=True)


@pytest.mark.parametrize("cpu", CPUS, ids=str)
def test_large_weights_on_a_small_map_do_not_grow_fourfold(cpu):
    data, weights = placeholder(1, 20, 20, 512), placeholder(3, 3, 512, 1024)
    result = operators.convolution(SAME, [data], weights, placeholder(1, 20, 20, 1024).shape)
    kernel = lowering.lower(te.create_prim_func([data, weights, result]), cpu, {}).kernel
    assert kernel.size < 2 * 9 * 512 * 1024


@pytest.mark.parametrize("cpu", CPUS, ids=str)
def test_tiles_fit_the_registers(cpu):
    assert all((tile.rows + 1) * tile.width // cpu.lanes < cpu.registers for tile in tiles.candidates(cpu))


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "erf"])
def test_functions_are_within_three_roundings_and_keep_nan_and_infinity(name):
    sizes = np.concatenate([np.linspace(0, 110, 400_001), np.geomspace(1e-30, 1e30, 4001), [np.inf, np.nan]])
    values = np.concatenate([sizes, -sizes]).astype(np.float32)
    data = placeholder(len(values))
    _, actual = run([data, getattr(topi, name)(data)], CPUS[0], [values], values.shape)
    expected = getattr(torch, name)(torch.from_numpy(values).double()).float()
    np.testing.assert_allclose(actual, expected, rtol=3 * EPS, atol=np.finfo(np.float32).tiny)


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "erf"])
def test_functions_become_whole_vectors_of_arithmetic(name):
    data = placeholder(16)
    lowered = lowering.lower(te.create_prim_func([data, getattr(topi, name)(data)]), CPUS[0], {})
    script = tirx.transform.VectorizeLoop()(tvm.IRModule({"main": lowered.function})).script()
    assert " for " not in script
    assert f"T.{name}(" not in script


@pytest.mark.parametrize("cpu", CPUS, ids=str)
@pytest.mark.parametrize("axes", [(2,), (0, 1), (0, 1, 2)], ids=str)
def test_reductions(axes, cpu):
    values = np.random.default_rng(0).normal(-5, 1, (3, 83, 149)).astype(np.float32)
    data = placeholder(*values.shape)
    exact = values.astype(np.float64)
    expected = exact.sum(axes) * exact.max(axes)
    _, actual = run([data, topi.sum(data, axes) * topi.max(data, axes)], cpu, [values], expected.shape)
    np.testing.assert_allclose(actual, expected, rtol=8 * EPS)
