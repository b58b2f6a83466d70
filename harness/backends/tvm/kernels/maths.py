"""Vectorisable float32 implementations of exp, sigmoid, tanh, erf, isnan and small powers.

For the transcendental functions, LLVM would call the C library once per vector lane. This module replaces the calls
with range reduction and polynomial approximation.
"""

import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from harness.backends.tvm.kernels.writer import Expr

# Each polynomial is a least-squares fit at Chebyshev nodes, weighted for relative error. Its coefficients start with
# the lowest power.
# This polynomial in r approximates (exp(r) - 1 - r) / r^2 for |r| < ln(2) / 2.
_EXP = (0.499999886, 0.166665185, 0.0416695331, 0.00836891634, 0.00137514079)
# This polynomial in x^2 approximates (tanh(x) / x - 1) / x^2 for |x| < 0.625.
_TANH = (-0.333332813, 0.133314318, -0.0537391565, 0.0206378615, -0.00570404252)
# This polynomial in x^2 approximates erf(x) / x for |x| < 1.
_ERF = (1.12837917, -0.376126269, 0.112835975, -0.0268543288, 0.00518931194, -0.0008018855, 7.88249712e-05)
# This polynomial in x - 1 approximates log(erfc(x)) for 1 < x < 4. Beyond 4, erf(x) rounds to 1 in float32.
_ERFC = (-1.84960552, -2.63896621, -0.843126757, -0.0414619432, 0.00981660523, -0.0017650675, 0.000167904428)
# ln(2) is split into a high and a low part for Cody-Waite range reduction. The high part has only nine significant
# bits, so its product with an exponent is exact.
_LN2 = (355 / 512, math.log(2) - 355 / 512)


def _float32(value: float) -> Expr:
    return tirx.const(value, "float32")


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    """Return `body(value)` with the value bound to a variable, so that it is computed only once."""
    variable = tirx.Var("t", value.ty)
    return tirx.Let(variable, value, body(variable))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Evaluate a polynomial by Horner's rule. The coefficients start with the lowest power."""
    first, *rest = coefficients
    return _polynomial(x, rest) * x + _float32(first) if rest else _float32(first)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.Min(_float32(high), tirx.Max(_float32(low), x))  # This operand order propagates NaN.


def _power_of_two(exponent: Expr) -> Expr:
    """Return 2^exponent for an integer-valued float from -127, which gives 0, to 128, which gives infinity."""
    # Adding 2^23 moves the integer into the lowest mantissa bits, and 127 is the exponent bias. The shift then moves
    # those bits into the exponent field. A cast to an integer would be undefined for NaN.
    bits = tirx.reinterpret("uint32", exponent + _float32(2**23 + 127))
    return tirx.reinterpret("float32", bits << tirx.const(23, "uint32"))


def _exp_by(x: Expr, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """Compute exp(x) as 2^n * exp(r), where n is an integer and |r| <= ln(2) / 2.

    `scale(exp(r), n)` applies the factor 2^n.
    """

    def reduced(x: Expr, n: Expr) -> Expr:
        remainder = n * _float32(-_LN2[1]) + (n * _float32(-_LN2[0]) + x)
        return _let(remainder, lambda r: scale(_polynomial(r, (1, 1, *_EXP)), n))

    # n is rounded with floor(... + 0.5), because TVM does not vectorise nearbyint.
    return _let(x, lambda x: _let(tirx.floor(x * _float32(1 / math.log(2)) + 0.5), lambda n: reduced(x, n)))


def _exp(x: Expr) -> Expr:
    """Return exp(x) over the whole float32 range, including subnormal results."""

    # n ranges from -150 to 128, beyond the exponents of normal floats, so 2^n is applied as two factors.
    def in_two_steps(value: Expr, n: Expr) -> Expr:
        return _let(tirx.floor(n * _float32(0.5)), lambda half: value * _power_of_two(half) * _power_of_two(n - half))

    # In float32, exp is 0 below -104 and infinite above 89. The 0 is selected explicitly, because reaching it by
    # underflow is slow and masked attention needs it for every masked score.
    return _let(
        x, lambda x: _exp_by(_clamp(x, -104, 89), lambda value, n: in_two_steps(_zero_where(x < -104, value), n))
    )


def _zero_where(condition: Expr, value: Expr) -> Expr:
    return tirx.Select(condition, _float32(0), value)


def _narrow_range_exp(x: Expr) -> Expr:
    """Return exp(x) with fewer operations than `_exp`, and with equal accuracy over a slightly narrower range.

    Results below about 1e-38 become 0, and results above about 2e38 become infinity.
    """
    return _exp_by(_clamp(x, -88, 89), lambda value, n: value * _power_of_two(n))


def _sigmoid(x: Expr) -> Expr:
    return _float32(1) / (_float32(1) + _narrow_range_exp(-x))


def _odd(x: Expr, limit: float, near: Callable[[Expr], Expr], far: Callable[[Expr], Expr]) -> Expr:
    """Evaluate an odd function as `x * near(x^2)` for |x| < `limit`, and as `sign(x) * far(|x|)` otherwise."""

    def choose(x: Expr, magnitude: Expr) -> Expr:
        far_value = _let(far(magnitude), lambda value: tirx.Select(x < 0, -value, value))
        return tirx.Select(magnitude < limit, x * _let(x * x, near), far_value)

    return _let(x, lambda x: _let(tirx.abs(x), lambda magnitude: choose(x, magnitude)))


def _tanh(x: Expr) -> Expr:
    return _odd(
        x, 0.625, lambda square: _polynomial(square, (1, *_TANH)), lambda x: 1 - 2 / (_narrow_range_exp(x + x) + 1)
    )


def _erf(x: Expr) -> Expr:
    def far(x: Expr) -> Expr:
        return 1 - _narrow_range_exp(_let(tirx.Min(_float32(4), x) - 1, lambda shifted: _polynomial(shifted, _ERFC)))

    return _odd(x, 1, lambda square: _polynomial(square, _ERF), far)


def _power(x: Expr, exponent: Expr) -> Expr | None:
    """Return a square or a cube as multiplications, and None for any other exponent."""
    if isinstance(exponent, tirx.FloatImm) and exponent.value in (2, 3):
        return _let(x, lambda x: x * x if exponent.value == 2 else x * x * x)
    return None


def _is_nan(x: Expr) -> Expr:
    """Test for NaN by its bits: without the sign, a NaN's bit pattern is greater than that of infinity.

    TVM does not vectorise its own isnan, and would simplify `x != x` to false.
    """
    return tirx.reinterpret("uint32", x) << tirx.const(1, "uint32") > tirx.const(0xFF000000, "uint32")


def expand(statement: tirx.Stmt) -> tirx.Stmt:
    """Replace the float32 calls of this module's functions by their implementations.

    Apply this step last. The result binds variables, so copying any part of it would define a variable twice.
    """
    rules: dict[str, Callable[..., Expr | None]] = {
        "tirx.exp": _exp,
        "tirx.sigmoid": _sigmoid,
        "tirx.tanh": _tanh,
        "tirx.erf": _erf,
        "tirx.pow": _power,
        "tirx.isnan": _is_nan,
    }

    def replace(call: Expr) -> Expr:
        rule = rules.get(getattr(call.op, "name", ""))
        replacement = rule(*call.args) if rule and call.args[0].ty.dtype == "float32" else None
        return call if replacement is None else replacement

    return tvm_ffi.structural_map(statement, (tvm.ir.Call, replace))
