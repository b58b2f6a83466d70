"""Tests of how modules are found in a callable, and of how their calls reach a compiled part."""

import functools

import pytest
import torch
from torch import nn

from harness.core.parts import PartResult, culprits
from harness.core.tensors.reachable import outermost_modules
from harness.programs.partial.swapping import Call, Part, Swap, fingerprint
from harness.verify.reference.float64 import Float64, float64_by_default


def test_modules_are_found_in_closures_attributes_and_containers():
    class Holder:
        def __init__(self):
            self.stages = [nn.Linear(2, 2), {"last": nn.Sequential(nn.ReLU())}]

    holder, head = Holder(), nn.Linear(2, 1)

    def application(x, scale):
        return head(holder.stages[0](x)) * scale

    found = outermost_modules(functools.partial(application, scale=2))
    assert set(found) == {"head", "holder.stages.0", "holder.stages.1.last"}


@torch.no_grad()
def test_only_calls_inside_a_parts_range_run_its_build():
    layer = nn.Linear(3, 3).eval()
    signature = Call.of((torch.ones(2, 3),), {}).signature
    part = Part("", signature, "build", False, [[(2, 3)], [(8, 3)]], [])
    swap = Swap({layer: [(part, lambda call: "compiled")]})
    assert [layer(torch.ones(rows, 3)) for rows in (2, 5, 8)] == ["compiled"] * 3
    for other in (torch.ones(1, 3), torch.ones(9, 3), torch.ones(2, 2, 3)):
        assert torch.equal(layer(other), nn.functional.linear(other, layer.weight, layer.bias))
    assert (swap.compiled_calls, swap.pytorch_calls) == (3, 3)
    with pytest.warns(UserWarning, match="under eval"):
        assert isinstance(layer.train()(torch.ones(2, 3)), torch.Tensor)
    swap.undo()
    assert isinstance(layer.eval()(torch.ones(2, 3)), torch.Tensor)


def test_a_fingerprint_follows_weights_and_settings():
    layer = nn.BatchNorm1d(3)
    seen = {fingerprint(layer), fingerprint(nn.BatchNorm1d(3))}
    assert len(seen) == 1
    layer.running_mean += 1
    assert fingerprint(layer) not in seen and fingerprint(nn.BatchNorm1d(3, eps=0.1)) not in seen


def test_the_culprits_are_the_innermost_faulty_modules():
    listed = [("", 0, "wrong"), ("a", 1, "compiled"), ("b", 1, "wrong"), ("b.0", 2, "wrong"), ("c", 1, "failed")]
    parts = [
        PartResult(module=path, class_name="M", depth=depth, status=status, eager_ms=1)
        for path, depth, status in listed
    ]
    assert [part.module for part in culprits(parts)] == ["b.0", "c"]


@pytest.mark.parametrize(
    "draw",
    [
        lambda generator: torch.randn(40, generator=generator),
        lambda generator: torch.rand(40, generator=generator, dtype=torch.float32),
        lambda generator: torch.empty(40).normal_(generator=generator),
    ],
)
def test_seeded_noise_is_the_same_in_the_float64_reference(draw):
    expected = draw(torch.Generator().manual_seed(0))
    with float64_by_default(), Float64():
        drawn = draw(torch.Generator().manual_seed(0))
    assert drawn.dtype == torch.float64 and torch.equal(drawn, expected.double())
