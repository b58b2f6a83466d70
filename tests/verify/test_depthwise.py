"""The reference's own depthwise convolution gives what PyTorch's gives."""

import pytest
import torch
from torch import nn

from harness.verify.reference import depthwise
from harness.verify.reference.float64 import Float64

LAYERS = {
    "plain": (lambda: nn.Conv2d(32, 32, 3, groups=32), (2, 32, 9, 11), True),
    "uneven": (lambda: nn.Conv2d(32, 32, (5, 2), (2, 3), (3, 1), (1, 2), 32, bias=False), (1, 32, 12, 13), True),
    "one axis": (lambda: nn.Conv1d(16, 16, 4, padding=3, groups=16), (3, 16, 7), True),
    "three axes": (lambda: nn.Conv3d(32, 32, 3, 2, 1, groups=32), (1, 32, 4, 5, 6), True),
    "no batch axis": (lambda: nn.Conv2d(16, 16, 3, groups=16), (16, 5, 5), True),
    "a multiplier": (lambda: nn.Conv2d(16, 32, 3, groups=16), (1, 16, 5, 5), False),
    "grouped": (lambda: nn.Conv2d(32, 16, 3, groups=16), (1, 32, 5, 5), False),
    "transposed": (lambda: nn.ConvTranspose2d(16, 16, 3, groups=16), (1, 16, 5, 5), False),
    "a long kernel": (lambda: nn.Conv1d(4, 4, 64, groups=4), (1, 4, 99), False),
}


@pytest.mark.parametrize(("make", "shape", "is_ours"), LAYERS.values(), ids=LAYERS)
def test_the_outputs_and_the_gradients_are_pytorchs(make, shape, is_ours, monkeypatch):
    def results():
        output = layer(values)
        return output, *torch.autograd.grad(output.square().sum(), [values, *layer.parameters()])

    calls, convolve = [], depthwise.convolve
    monkeypatch.setattr(depthwise, "convolve", lambda arguments: calls.append(1) or convolve(arguments))
    layer, values = make().double(), torch.randn(shape, dtype=torch.float64, requires_grad=True)
    with Float64():
        got = results()
    torch.testing.assert_close(got, results(), rtol=1e-12, atol=1e-12)
    assert bool(calls) == is_ours


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_layout_is_that_of_the_input(layout):
    layer = nn.Conv2d(16, 16, 3, 2, 1, groups=16).double()
    with Float64():
        output = layer(torch.randn(2, 16, 8, 8, dtype=torch.float64).contiguous(memory_format=layout))
    assert output.is_contiguous(memory_format=layout)
