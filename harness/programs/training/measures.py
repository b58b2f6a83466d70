"""Read what a training step has done, and measure how far that is from the reference.

A step gives each parameter's gradient, each buffer's change and each parameter's update. For each such tensor:

    error = max(‖result - reference‖ - allowance, 0) / scale

Norms are used in place of the largest distance. Rounding moves a few of a ReLU's inputs across zero, and each of those
changes single values of a gradient entirely, in eager as in any backend.

The scale is the reference's own norm, or a thousandth of a typical tensor's if that is more. The allowance is for the
rounding of a weight or a buffer that is stored in float32, which is large beside a small change.

Some gradients are zero but for rounding, such as that of a bias before a batch norm. Their rounding differs widely
between correct backends, so such a gradient need only stay small beside a typical one, or near eager's.
"""

import math
import statistics
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from harness.programs.training.step import Step

GRADIENT, BUFFER, UPDATE = GROUPS = ("gradient", "buffer", "update")
_NEGLIGIBLE = 1e-3  # the share of a typical tensor's root mean square below which a tensor counts as zero
_ONLY_ROUNDING = 1e-5  # A gradient is only rounding if float64 makes it at most this share of eager's.
_ROUNDING_MULTIPLE = 100  # Such a gradient may be this many times eager's.
_STORING = 2 * torch.finfo(torch.float32).eps

# For each of `GROUPS`, its tensors by the name of their parameter or buffer. A parameter may have no gradient.
Effects = dict[str, dict[str, Tensor]]


def _change(before: Tensor | None, after: Tensor) -> Tensor:
    """Return how a tensor has changed. An infinity that stays counts as no change."""
    if before is None or before.shape != after.shape:
        return after.float()
    before = before.to(after)
    return (
        torch.where(after == before, 0, after - before).float()
        if after.is_floating_point()
        else after.long() - before.long()
    )


@torch.no_grad()
def effects_of(step: Step) -> Effects:
    """Return what the step's last call did, on the CPU."""
    weights, buffers, start = dict(step.network.named_parameters()), step.network.named_buffers(), step.start
    gradients = {name: weight.grad for name, weight in weights.items() if weight.grad is not None}
    return {
        GRADIENT: {
            name: gradient.to_dense().to("cpu", torch.float32, copy=True) for name, gradient in gradients.items()
        },
        BUFFER: {name: _change(start.buffers.get(name), buffer).cpu() for name, buffer in buffers},
        UPDATE: {name: _change(start.weights.get(name), weight).cpu() for name, weight in weights.items()},
    }


def _norm(tensor: Tensor) -> float:
    return float(
        torch.linalg.vector_norm(tensor if tensor.is_floating_point() else tensor.double(), dtype=torch.float64)
    )


class Expected(NamedTuple):
    """A tensor of the reference. A value that is NaN is not compared."""

    values: Tensor
    scale: float
    allowance: float

    def error(self, got: Tensor | None) -> float:
        """Return the error of a backend's tensor. None stands for a parameter without a gradient."""
        got = torch.zeros_like(self.values) if got is None else got
        if got.shape != self.values.shape:
            return math.inf
        distance = _norm(torch.where(self.values.isnan(), 0, got - self.values)) - self.allowance
        if distance <= 0:
            return 0.0
        return distance / self.scale if self.scale and math.isfinite(distance) else math.inf


def expected_of(tensors: Mapping[str, Tensor], stored_in: Mapping[str, Tensor]) -> dict[str, Expected]:
    """Return one group's tensors with their scales. `stored_in` holds the tensors of which they are the changes."""
    norms = {name: _norm(tensor.nan_to_num()) for name, tensor in tensors.items()}
    floats = {name: tensor for name, tensor in tensors.items() if tensor.is_floating_point()}
    sizes = [norms[name] / math.sqrt(tensor.numel()) for name, tensor in floats.items() if norms[name]]
    least = _NEGLIGIBLE * statistics.median(sizes or [0])
    expected = {name: Expected(tensor, 0.0, 0.0) for name, tensor in tensors.items()}
    for name, tensor in floats.items():
        stored = _norm(stored_in[name].nan_to_num(0, 0, 0)) if name in stored_in and norms[name] else 0.0
        expected[name] = Expected(tensor, max(norms[name], least * math.sqrt(tensor.numel())), _STORING * stored)
    return expected


def expected_gradients(exact: Mapping[str, Tensor], eager: Mapping[str, Tensor]) -> dict[str, Expected]:
    """Return the gradients with their scales, and with an allowance for each that is only rounding."""
    rounding = {name: _norm(eager[name]) for name in exact.keys() & eager.keys()}
    rounding = {name: norm for name, norm in rounding.items() if _norm(exact[name]) <= _ONLY_ROUNDING * norm}
    expected = expected_of({name: 0 * values if name in rounding else values for name, values in exact.items()}, {})
    for name, norm in rounding.items():
        allowance = max(expected[name].scale, _ROUNDING_MULTIPLE * norm)
        expected[name] = Expected(expected[name].values, allowance, allowance)
    return expected
