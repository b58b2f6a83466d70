"""Compile randomly drawn layers for several threads, and compare the results with PyTorch in float64.

The environment variable DRAWN_LAYERS sets the number of seeds for each type of layer.
"""

import os
import random
from dataclasses import dataclass
from functools import partial

import numpy as np
import pytest
import torch
import tvm
from torch.nn import functional
from tvm import relax, tirx

from harness.backends.tvm import compiler, stock
from harness.backends.tvm.kernels import graph, lowering
from harness.backends.tvm.kernels.writer import Cpu

pytestmark = pytest.mark.slow

SEEDS = range(int(os.environ.get("DRAWN_LAYERS", "6")))
EPS = np.finfo(np.float32).eps


@dataclass
class Layer:
    """A layer, defined both in Relax and in PyTorch.

    `magnitude` takes the absolute values of the inputs and returns an upper bound on each output, which scales the
    rounding error that is allowed for that output. Without `magnitude`, the largest output sets the scale.
    """

    shapes: list
    in_relax: object
    in_torch: object
    magnitude: object = None
    free: tuple = ()  # the first input's axes that may be symbolic


def convolution(draw, groups, depth, group_channels, rank=None, transposed=False, longest=4):
    """Draw a convolution followed by a ReLU. `depth` and `group_channels` are a group's input and output channels."""
    rank = rank or draw.choice([1, 1, 2, 2, 3])
    size = [draw.randint(1, 3) for _ in range(rank - 1)] + [draw.randint(1, longest)]
    strides, dilation = ([draw.choice([1, 1, 2, 3]) for _ in size] for _ in range(2))
    padding = [draw.randint(0, side) for side in size * 2]
    sides = [(k - 1) * d + 1 + draw.randint(0, [70, 24, 5][rank - 1]) for k, d in zip(size, dilation, strict=True)]
    geometry = {"strides": strides, "padding": padding, "dilation": dilation, "groups": groups}
    pads = [pad for axis in reversed(range(rank)) for pad in padding[axis::rank]]
    if transposed:
        sides = [side + 2 * k for side, k in zip(sides, size, strict=True)]
        weights = torch.randn(groups * depth, group_channels, *size)
        extra = [draw.randrange(stride) for stride in strides]
        operator = partial(getattr(relax.op.nn, f"conv{rank}d_transpose"), output_padding=extra)

        def sums(x, w):
            whole = getattr(functional, f"conv_transpose{rank}d")(x, w, None, strides, 0, extra, groups, dilation)
            return functional.pad(whole, [-pad for pad in pads])
    else:
        weights = torch.randn(groups * group_channels, depth, *size)
        operator = getattr(relax.op.nn, f"conv{rank}d")

        def sums(x, w):
            return getattr(functional, f"conv{rank}d")(functional.pad(x, pads), w, None, strides, 0, dilation, groups)

    return Layer(
        [[draw.randint(1, 3), groups * depth, *sides]],
        lambda x: relax.op.nn.relu(operator(x, relax.const(weights.numpy()), **geometry)),
        lambda x: sums(x, weights.double()).relu(),
        lambda x: sums(x, weights.double().abs()),
        (0, *range(2, 2 + rank)),
    )


def dense(draw, cpu):
    return convolution(draw, 1, draw.choice([1, 3, 17, 64, 130]), draw.randint(1, 100))


def wide_groups(draw, cpu):
    return convolution(draw, draw.randint(2, 5), draw.randint(1, 40), draw.choice([3, 24, 32, 48, 70]), longest=9)


def narrow_groups(draw, cpu):
    group_channels = draw.choice([count for count in (2, 4, 8, 16) if count <= cpu.lanes])
    return convolution(
        draw, draw.randint(2, 13), draw.choice([1, group_channels, group_channels, 2 * group_channels]), group_channels
    )


def depthwise(draw, cpu):
    return convolution(draw, draw.randint(2, 50), 1, 1, longest=draw.choice([5, 31]))


def transposed(draw, cpu):
    groups, depth, group_channels = draw.choice([(1, 20, 3), (1, 5, 35), (3, 4, 8), (19, 1, 1)])
    return convolution(draw, groups, depth, group_channels, transposed=True)


def winograd(draw, cpu):
    weights = torch.randn(draw.randint(48, 100), draw.choice([48, 64]), 3, 3)
    padding = draw.randint(0, 2)
    return Layer(
        [[draw.randint(1, 2), weights.shape[1], draw.randint(30, 45), draw.randint(30, 45)]],
        lambda x: relax.op.nn.conv2d(x, relax.const(weights.numpy()), padding=padding),
        lambda x: functional.conv2d(x, weights.double(), padding=padding),
        free=(0, 2, 3),
    )


def product(draw, cpu):
    batch = [draw.randint(1, 4) for _ in range(draw.randint(0, 2))]
    rows, depth, columns = draw.randint(1, 70), draw.randint(1, 200), draw.randint(4, 150)
    left, right = ([draw.choice([1, side, side]) for side in batch] for _ in range(2))
    return Layer(
        [[*left, rows, depth], [*right[draw.randint(0, 1) :], depth, columns]], relax.op.matmul, *[torch.matmul] * 2
    )


def attention(draw, cpu):
    def in_relax(x):
        scores = relax.op.matmul(x, relax.op.permute_dims(x, [0, 1, 3, 2])) * relax.const(0.1)
        return relax.op.matmul(relax.op.nn.softmax(scores), x)

    shape = [draw.randint(1, 2), draw.randint(1, 5), draw.randint(4, 150), draw.choice([8, 20, 64])]
    return Layer([shape], in_relax, lambda x: functional.scaled_dot_product_attention(x, x, x, scale=0.1), free=(0, 2))


def layer_norm(draw, cpu):
    sides = [draw.randint(2, 20), draw.randint(20, 300)][draw.randint(0, 1) :]
    gain, bias = torch.randn(2, *sides)

    def in_relax(x):
        weights = relax.const(gain.numpy()), relax.const(bias.numpy())
        return relax.op.nn.gelu(relax.op.nn.layer_norm(x, *weights, list(range(-len(sides), 0))))

    def in_torch(x):
        return functional.gelu(functional.layer_norm(x, sides, gain.double(), bias.double()))

    return Layer([[draw.randint(1, 3), draw.randint(1, 70), *sides]], in_relax, in_torch, free=(0, 1))


# For each type of layer: the kernel class that must be chosen, or a part of a function's name that must appear.
EXPECTED_KERNELS = {
    dense: "Direct",
    wide_groups: "Direct",
    narrow_groups: "Grouped",
    depthwise: "Grouped",
    transposed: "overlap_add",
    winograd: "Winograd",
    product: "product",
    attention: "softmax",
    layer_norm: "layer_norm",
}


def module_of(layer, symbolic):
    shapes = [list(shape) for shape in layer.shapes]
    for axis in layer.free if symbolic else ():
        shapes[0][axis] = tirx.Var(f"side{axis}", "int64")
    builder = relax.BlockBuilder()
    inputs = [relax.Var("x", relax.TensorType(shape, "float32")) for shape in shapes]
    with builder.function("main", inputs):
        with builder.dataflow():
            result = builder.emit_output(layer.in_relax(*inputs))
        builder.emit_func_output(result)
    return builder.get()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("make_layer", EXPECTED_KERNELS, ids=lambda make_layer: make_layer.__name__)
def test_a_drawn_layer_equals_float64(make_layer, seed):
    draw = random.Random(f"{make_layer.__name__}{seed}")
    target = stock.host(2)
    torch.manual_seed(seed)
    cpu = Cpu(*[(16, 32), (8, 16), (4, 32)][seed % 3], threads=draw.randint(2, 5), cache=2 ** draw.randint(16, 19))
    layer = make_layer(draw, cpu)
    module = module_of(layer, symbolic=seed % 4 == 3)
    with target:
        fused = graph.fused_kernels(module)
        kernels = compiler.kernels(fused, cpu, compiler.usual_sizes(module, layer.shapes))
        main = relax.VirtualMachine(compiler.machine_code(lowering.install(fused, kernels), target), tvm.cpu())["main"]
    assert any(
        EXPECTED_KERNELS[make_layer] in f"{name} {type(lowered.kernel).__name__}" for name, lowered in kernels.items()
    )
    # A sparse input exposes a single misplaced value, and most of its outputs must be exactly zero.
    for density in (1, 0.02):
        inputs = [torch.randn(shape) * (torch.rand(shape) < density) for shape in layer.shapes]
        actual = torch.from_numpy(main(*(tvm.runtime.tensor(tensor.numpy()) for tensor in inputs)).numpy())
        expected = layer.in_torch(*(tensor.double() for tensor in inputs))
        allowed = (
            8 * layer.magnitude(*(tensor.double().abs() for tensor in inputs))
            if layer.magnitude
            else 32 * expected.abs().max()
        )
        assert actual.shape == expected.shape
        assert ((actual - expected).abs() <= EPS * allowed).all()
