"""Estimate how far rounding can move each value of an output, by running eager with its arithmetic changed.

A value's *allowance* is a difference that does not count as error. It covers operators that eager computes more
exactly than other correct runtimes do, so that eager's own error would set too tight an error budget:

- A runtime may compute sigmoid as 0.5 + 0.5 * tanh(x / 2). The absolute error is then about one rounding at 1, which is
  large beside a value in the tail. Approximations of tanh and similar functions have such an error near zero.
- A runtime may add up a long sum in order, where eager adds in pairs.
- A runtime may round the phases of a Fourier transform.

It also covers `cdist`, which eager and other runtimes alike compute as the root of |x|² + |y|² - 2 x·y. For points that
nearly coincide, what is left under the root is rounding error, whose root is thousands of roundings.

A value's *sensitivity* is how far the value moves per unit of relative change in what it is computed from. It estimates
the magnitude at which the value was rounded, which is far above the value's own magnitude if large terms cancelled.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.tensors.dispatch import EMBEDDINGS, Arguments, Mode, name_of
from harness.verify.large_arrays import blockwise
from harness.verify.scale import magnitudes, median_magnitude, sigmoid_floor
from harness.verify.tensors import CEILING, Array, BudgetLimits, ReferenceOutput

_SATURATING = {"sigmoid", "tanh", "erf", "softplus", "elu", "expm1", "log1p"}
_EPS = float(np.finfo(np.float32).eps)
_SUMS = {"sum", "mean", "var", "std", "linalg_vector_norm"}
_FFTS = {"_fft_r2c", "_fft_c2c", "_fft_c2r"}
DISTANCES = {"_euclidean_dist", "_cdist_forward"}
_SQUARED_DISTANCE_ROUNDINGS = 4  # how far a squared distance may be off, in roundings of |x|² + |y|²
_MIN_LONG_SUM = 1024  # the number of terms from which a sum gets an allowance


def _raise_by(result: torch.Tensor, amount: float) -> None:
    """Add `amount` to a saturating function's result, in place. No value rises past 1, and larger values are kept."""
    if result.is_floating_point():
        result.copy_(torch.where(result <= 1, (result + amount).clamp(max=1), result))


def _fft_roundings(length: int) -> float:
    """Return how far a bin of a Fourier transform may be off, in roundings of the spectrum's root mean square.

    If the length n is a power of two, the transform splits into sums of at most n terms. At other lengths a runtime may
    compute each term's phase directly. The phase reaches 2πn, and is rounded at that magnitude.
    """
    return 2 * math.sqrt(length) if length.bit_count() == 1 else 2 * math.pi * length


def _distance_error(first: Tensor, second: Tensor, distances: Tensor) -> Tensor:
    """Return how far each Euclidean distance between these two sets of points may be off."""
    squares = first.square().sum(-1).unsqueeze(-1) + second.square().sum(-1).unsqueeze(-2)
    squared_error = _SQUARED_DISTANCE_ROUNDINGS * _EPS * squares
    return (squared_error / (distances + squared_error.sqrt())).nan_to_num(0, 0, 0)


class Shifted(Mode):
    """A dispatch mode that raises the result of each operator that needs an allowance by its largest permitted error.

    `used` collects the names of the operators that were changed. With `only`, no operator outside that set is changed.

    If `turned` is true, the errors take another direction: a complex result moves at a right angle to its radius, and a
    random half of the distances stay as they are, so that their errors do not cancel as equal errors may.
    """

    def __init__(self, turned: bool = False, only: Collection[str] | None = None) -> None:
        super().__init__()
        self._turned = turned
        self._only = only
        self._generator = torch.Generator().manual_seed(0)
        self.used: set[str] = set()

    @property
    def needs_turning(self) -> bool:
        """Return whether an operator ran whose error may take another direction."""
        return bool(self.used & (_FFTS | DISTANCES))

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        name = name_of(func)
        if self._only is not None and name not in self._only:
            return result
        if name in _SATURATING and result.is_floating_point():
            _raise_by(result, 2 * _EPS)
        elif name in DISTANCES and (len(args) == 2 or args[2] == 2):  # The third argument is the norm's order.
            is_moved = torch.rand(result.shape, generator=self._generator) < (0.5 if self._turned else 1)
            result.add_(_distance_error(args[0], args[1], result) * is_moved.to(result.device))
        elif name in _SUMS and result.is_floating_point() and args[0].numel() >= _MIN_LONG_SUM * result.numel() > 0:
            # Adding n terms in order can be off by about sqrt(n) roundings of the sum of their magnitudes.
            size = func(args[0].abs(), *args[1:], **kwargs) if name in ("sum", "mean") else result
            result.add_(size.nan_to_num(0, 0, 0), alpha=_EPS * (args[0].numel() / result.numel()) ** 0.5)
        elif name in _FFTS and result.numel():
            length = max(max(args[0].shape[axis], result.shape[axis]) for axis in args[1])
            size = result.abs().square().mean(args[1], keepdim=True).sqrt() * _fft_roundings(length)
            direction = result.sgn() * (1j if self._turned else 1) if result.is_complex() else 1
            result.add_(size.nan_to_num(0, 0, 0) * direction, alpha=_EPS)
        else:
            return result
        self.used.add(name)
        return result


@np.errstate(invalid="ignore")
def with_allowance(expected: ReferenceOutput, plain: Array | None, shifted: Sequence[Array | None]) -> ReferenceOutput:
    """Return `expected` with an allowance for each value.

    `plain` is eager's output, and `shifted` holds eager's outputs under `Shifted`. The allowance is the largest
    difference between them, capped at `CEILING` times the value's scale.
    """
    shape = expected.values.shape
    comparable = [output for output in shifted if output is not None and output.shape == shape]
    if expected.exact or plain is None or plain.shape != shape or not comparable:
        return expected

    def allowance(scale: Array, before: Array, *after: Array) -> Array:
        moved = np.max([np.nan_to_num(np.abs(block - before), nan=0.0, posinf=0.0) for block in after], axis=0)
        return np.asarray(np.minimum(moved, CEILING * scale))

    dtype = np.promote_types(plain.dtype, np.float32)
    return replace(expected, allowance=blockwise(allowance, expected.scale, plain, *comparable, dtype=dtype))


SENSITIVITY_DRAWS = 2  # the number of runs under `Perturbed` for each input

# Operators that sum products, each with the position of the operand that gets the noise.
_PRODUCTS = {"convolution": 0, "mm": 0, "bmm": 0, "mv": 0, "dot": 0, "addmm": 1, "baddbmm": 1}
# Operators that produce the first floats in a model whose inputs are integers. Their results get the noise.
_SOURCES = EMBEDDINGS | {"index", "index_select", "gather", "div"}
# Operators that contain a sigmoid or a similar gate, and so have an absolute error as the saturating functions do.
_GATED = {"silu", "gelu", "mish", "glu", "hardswish", "hardsigmoid", "log_sigmoid_forward", "mkldnn_rnn_layer"}
_GATED |= {"_cudnn_rnn", "_thnn_fused_lstm_cell", "_thnn_fused_gru_cell"}


def _is_float(value: Any) -> bool:
    """Return whether the value is a dense tensor of real or complex floats."""
    is_dense = isinstance(value, Tensor) and not value.is_nested and value.layout == torch.strided
    return is_dense and (value.is_floating_point() or value.is_complex())


class Perturbed(Mode):
    """A dispatch mode that perturbs the model's arithmetic, so that the sensitivity of its outputs can be measured.

    The operands of products get random relative noise with a standard deviation of `step`. The results of saturating
    and gated functions are raised by `step`.
    """

    def __init__(self, step: float, seed: int) -> None:
        super().__init__()
        self._step = step
        self._generator = torch.Generator().manual_seed(seed)

    def _scaled(self, tensor: Tensor) -> Tensor:
        # Drawing a factor for every value of a feature map would take longer than the convolution.
        shape = (*tensor.shape[:2], *[1] * (tensor.ndim - 3), tensor.shape[-1]) if tensor.ndim > 3 else tensor.shape
        factors = 1 + self._step * torch.randn(shape, generator=self._generator)
        return tensor * factors.to(tensor.device, tensor.dtype)

    def moved(self, tensor: Tensor) -> Tensor:
        """Return the tensor with random relative noise. Whole numbers are kept, since they may be indices or a mask."""
        if not _is_float(tensor):
            return tensor
        return torch.where(tensor.real == tensor.real.round(), tensor, self._scaled(tensor))

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        name = name_of(func)
        args = list(args)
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
    """Return each value's sensitivity, or None if the output holds no floats or has another shape in eager.

    `exact` is the reference's output, and `perturbed` holds eager's outputs under `Perturbed`. The sensitivity is the
    largest of these estimates: eager's own error over one rounding, and the effect of each perturbation over its step.
    If a perturbed run is missing, no sensitivity is below the output's median nonzero magnitude.
    """
    if exact.dtype.kind != "f" or eager is None or eager.shape != exact.shape:
        return None

    def distance(first: Array, second: Array) -> Array:
        return np.where(first == second, 0.0, np.nan_to_num(np.abs(first.astype(np.float64) - second), nan=np.inf))

    draws = [output for output in perturbed if output is not None and output.shape == exact.shape]
    floor = median_magnitude(exact[exact != 0]) if len(draws) < SENSITIVITY_DRAWS else 0.0

    def sensitivity(exact_block: Array, eager_block: Array, *draw_blocks: Array) -> Array:
        estimate = np.maximum(distance(exact_block, eager_block) / limits.rounding, floor)
        for draw_block in draw_blocks:
            estimate = np.maximum(estimate, distance(eager_block, draw_block) / limits.step)
        return np.where(estimate > 0, np.maximum(estimate, limits.min_sensitivity), 0.0)

    return blockwise(sensitivity, exact, eager, *draws, dtype=np.promote_types(eager.dtype, np.float32))


def with_absolute_error(exact: Array, sensitivity: Array) -> Array:
    """Return the sensitivity, raised for small values so that it admits the absolute error of a sigmoid.

    This is for an ONNX file that contains a sigmoid or a similar function. `Perturbed` cannot reach into the file to
    show which values come from that function, so any small value might lie in its tail.
    """
    size = magnitudes(exact)
    floor = sigmoid_floor(float(size.max(initial=0.0, where=sensitivity > 0)))
    return np.where(size < floor, np.maximum(sensitivity, floor), sensitivity)
