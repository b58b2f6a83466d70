"""Estimate how far rounding can move each value of an output, by running eager with its arithmetic changed.

The allowance covers operators that eager computes better than float32 demands, so that its own error gives no hint. A
runtime may compute sigmoid as 0.5 + 0.5 tanh, which is right to a rounding at 1, but not to a rounding of a value in
the tail; tanh and similar functions likewise near zero. It may add up a long sum in order, where eager adds in pairs.
It may round the phases of a Fourier transform.

The sensitivity is how far a value moves when what it is computed from moves a little. That is the size at which the
value was rounded, whatever its own size.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.tensors.dispatch import EMBEDDINGS, Arguments, Mode, name_of
from harness.verify.large_arrays import blockwise
from harness.verify.tensors import CEILING, Array, BudgetLimits, ReferenceOutput, magnitudes, ordinary_size

_SATURATING = {"sigmoid", "tanh", "erf", "softplus", "elu", "expm1", "log1p"}
_EPS = float(np.finfo(np.float32).eps)
_SUMS = {"sum", "mean", "var", "std", "linalg_vector_norm"}
_TRANSFORMS = {"_fft_r2c", "_fft_c2c", "_fft_c2r"}
_LONG = 1024  # terms


def _raise_by(result: torch.Tensor, amount: float) -> None:
    """Add `amount` to a saturating function's result, in place. A value that was at most 1 stays so."""
    if result.is_floating_point():
        result.copy_(torch.where(result <= 1, (result + amount).clamp(max=1), result))


def _transform_roundings(length: int) -> float:
    """By how many roundings of the spectrum's typical size a bin may be off.

    A power of two splits into sums of at most n terms. At other lengths a runtime works out each term's phase, which
    reaches 2πn and is rounded at that size.
    """
    return 2 * math.sqrt(length) if length.bit_count() == 1 else 2 * math.pi * length


class Shifted(Mode):
    """Within this, each operator that needs an allowance gives a result that is too high by all of it.

    `used` has the names of those that ran. A complex result moves away from zero, or if `turned`, at a right angle to
    that.
    """

    def __init__(self, turned: bool = False) -> None:
        super().__init__()
        self._turned = turned
        self.used: set[str] = set()

    @property
    def transformed(self) -> bool:
        return bool(self.used & _TRANSFORMS)

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result, name = func(*args, **kwargs), name_of(func)
        if name in _SATURATING and result.is_floating_point():
            _raise_by(result, 2 * _EPS)
        elif name in _SUMS and result.is_floating_point() and args[0].numel() >= _LONG * result.numel() > 0:
            size = func(args[0].abs(), *args[1:], **kwargs) if name in ("sum", "mean") else result
            result.add_(size.nan_to_num(0, 0, 0), alpha=_EPS * (args[0].numel() / result.numel()) ** 0.5)
        elif name in _TRANSFORMS and result.numel():
            length = max(max(args[0].shape[axis], result.shape[axis]) for axis in args[1])
            size = result.abs().square().mean(args[1], keepdim=True).sqrt() * _transform_roundings(length)
            direction = result.sgn() * (1j if self._turned else 1) if result.is_complex() else 1
            result.add_(size.nan_to_num(0, 0, 0) * direction, alpha=_EPS)
        else:
            return result
        self.used.add(name)
        return result


@np.errstate(invalid="ignore")
def with_allowance(expected: ReferenceOutput, plain: Array | None, shifted: Sequence[Array | None]) -> ReferenceOutput:
    """Allow each value the most that `Shifted` moved it from eager's `plain` output, up to the ceiling on budgets."""
    shape = expected.values.shape
    alike = [one for one in shifted if one is not None and one.shape == shape]
    if expected.exact or plain is None or plain.shape != shape or not alike:
        return expected

    def allowance(scale: Array, before: Array, *after: Array) -> Array:
        moved = np.max([np.nan_to_num(np.abs(one - before), nan=0.0, posinf=0.0) for one in after], axis=0)
        return np.asarray(np.minimum(moved, CEILING * scale))

    dtype = np.promote_types(plain.dtype, np.float32)
    return replace(expected, allowance=blockwise(allowance, expected.scale, plain, *alike, dtype=dtype))


SENSITIVITY_DRAWS = 2

# Sums of products, each with the position of an operand.
_PRODUCTS = {"convolution": 0, "mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1}
# Where floats begin in a model whose inputs are whole numbers.
_SOURCES = EMBEDDINGS | {"index", "index_select", "gather", "div"}
# Runtimes compute these to an absolute error, as they do the sigmoid inside them.
_GATED = {"silu", "gelu", "mish", "glu", "hardswish", "hardsigmoid", "log_sigmoid_forward", "mkldnn_rnn_layer"}
_GATED |= {"_cudnn_rnn", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"}


def _is_float(value: Any) -> bool:
    plain = isinstance(value, Tensor) and not value.is_nested and value.layout == torch.strided
    return plain and (value.is_floating_point() or value.is_complex())


class Perturbed(Mode):
    """Within this, the model's arithmetic is off by about `step`, at random."""

    def __init__(self, step: float, seed: int) -> None:
        super().__init__()
        self._step, self._generator = step, torch.Generator().manual_seed(seed)

    def _scaled(self, tensor: Tensor) -> Tensor:
        # Drawing a factor for every value of a feature map would take longer than the convolution.
        shape = (*tensor.shape[:2], *[1] * (tensor.ndim - 3), tensor.shape[-1]) if tensor.ndim > 3 else tensor.shape
        factors = 1 + self._step * torch.randn(shape, generator=self._generator)
        return tensor * factors.to(tensor.device, tensor.dtype)

    def moved(self, tensor: Tensor) -> Tensor:
        """The tensor with random relative noise. Whole numbers stay, since they may be indices or a mask."""
        if not _is_float(tensor):
            return tensor
        return torch.where(tensor.real == tensor.real.round(), tensor, self._scaled(tensor))

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        name, args = name_of(func), list(args)
        if name in _PRODUCTS and _is_float(args[_PRODUCTS[name]]):
            args[_PRODUCTS[name]] = self._scaled(args[_PRODUCTS[name]])
        result = func(*args, **kwargs)
        first = result[0] if isinstance(result, tuple) and result else result
        if name in _SOURCES and _is_float(first):
            first.copy_(self.moved(first))
        elif name in _SATURATING | _GATED and _is_float(first):
            _raise_by(first, self._step)
        return result


@np.errstate(invalid="ignore", over="ignore")
def estimate_sensitivity(
    exact: Array, eager: Array | None, perturbed: Sequence[Array | None], limits: BudgetLimits
) -> Array | None:
    """Each value's sensitivity, from eager's own error and from what `Perturbed` did to eager.

    Returns None for an output that holds no floats, or whose shape differs in eager.
    """
    if exact.dtype.kind != "f" or eager is None or eager.shape != exact.shape:
        return None

    def distance(first: Array, second: Array) -> Array:
        return np.where(first == second, 0.0, np.nan_to_num(np.abs(first.astype(np.float64) - second), nan=np.inf))

    draws = [one for one in perturbed if one is not None and one.shape == exact.shape]
    least = ordinary_size(exact[exact != 0]) if len(draws) < SENSITIVITY_DRAWS else 0.0

    def sensitivity(wanted: Array, own: Array, *drawn: Array) -> Array:
        found = np.maximum(distance(wanted, own) / limits.rounding, least)
        for draw in drawn:
            found = np.maximum(found, distance(own, draw) / limits.step)
        return np.where(found > 0, np.maximum(found, limits.smallest), 0.0)

    return blockwise(sensitivity, exact, eager, *draws, dtype=np.promote_types(eager.dtype, np.float32))


def with_absolute_error(exact: Array, sensitivity: Array) -> Array:
    """Raise the sensitivity of small values, for an ONNX file with sigmoids: any may lie in the tail of one."""
    size = magnitudes(exact)
    least = 0.1 * min(float(size.max(initial=0.0, where=sensitivity > 0)), 1.0)
    return np.where(size < least, np.maximum(sensitivity, least), sensitivity)
