"""The allowance for cuDNN's algorithms, tried on the CPU against Winograd's method in float32."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import Workload
from harness.verify.reference import convolutions

POINTS = torch.tensor([0, 1, -1, 2, -2], dtype=torch.float64)


def evaluation(terms):
    """Return the matrix that evaluates a polynomial with this many terms at the five points and at infinity."""
    return torch.cat([POINTS[:, None] ** torch.arange(terms), torch.eye(terms, dtype=torch.float64)[-1:]])


def by_winograd(layer):
    """Return a function that computes the layer by F(4×4, 3×3), the least exact method that cuDNN has for it."""
    inward, taps, outward = evaluation(6).inverse().T.float(), evaluation(3).float(), evaluation(4).T.float()

    def run(x):
        tiles = inward @ x.unfold(2, 6, 4).unfold(3, 6, 4) @ inward.T
        sums = torch.einsum("nchwij,ocij->nohwij", tiles, taps @ layer.weight @ taps.T)
        return (outward @ sums @ outward.T).permute(0, 1, 2, 4, 3, 5).flatten(4).flatten(2, 3)

    return run


def in_tf32(layer):
    def rounded(tensor):
        return ((tensor.detach().view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)

    return lambda x: functional.conv2d(rounded(x), rounded(layer.weight))


@pytest.mark.parametrize(
    ("on_gpu", "method", "status"), [(False, by_winograd, "wrong"), (True, by_winograd, "ok"), (True, in_tf32, "wrong")]
)
def test_a_gpus_budget_allows_winograds_method_and_not_tf32(backends_for, monkeypatch, on_gpu, method, status):
    monkeypatch.setattr(convolutions, "applies", lambda _: on_gpu)
    torch.manual_seed(0)
    workload = Workload(module=nn.Conv2d(256, 32, 3, bias=False).eval(), inputs=(torch.randn(1, 256, 34, 34),))
    assert backends_for(workload)(method).verify().verdict.status == status
    assert torch.backends.cudnn.enabled


@pytest.mark.parametrize(
    "layer", [nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, stride=2), nn.Conv2d(4, 4, 3, groups=4), nn.Linear(8, 8)]
)
@torch.no_grad()
def test_a_layer_that_no_transform_computes_gets_no_allowance(layer):
    with convolutions.Transformed() as mode:
        layer(torch.randn(1, 4, 8, 8))
    assert not mode.used
