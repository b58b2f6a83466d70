"""exp, sigmoid, tanh and erf as arithmetic. LLVM would call the C library once for each lane of a vector."""

import math
from collections.abc import Callable, Sequence

import tvm
import tvm_ffi
from tvm import tirx

from harness.backends.tvm.kernels.writer import Expr

# Least-squares fits at Chebyshev nodes, weighted for relative error; lowest power first.
# (exp(r) - 1 - r) / r^2 on |r| < ln(2) / 2
_EXP = (0.499999886, 0.166665185, 0.0416695331, 0.00836891634, 0.00137514079)
# (tanh(x) / x - 1) / x^2 in x^2, on |x| < 0.625
_TANH = (-0.333332813, 0.133314318, -0.0537391565, 0.0206378615, -0.00570404252)
# erf(x) / x in x^2, on |x| < 1
_ERF = (1.12837917, -0.376126269, 0.112835975, -0.0268543288, 0.00518931194, -0.0008018855, 7.88249712e-05)
# log(erfc(x)) in x - 1, on 1 < x < 4
_ERFC = (-1.84960552, -2.63896621, -0.843126757, -0.0414619432, 0.00981660523, -0.0017650675, 0.000167904428)
# ln(2) in two parts. The first is so short that its product with an exponent is exact.
_LN2 = (355 / 512, math.log(2) - 355 / 512)


def _number(value: float) -> Expr:
    return tirx.const(value, "float32")


def _let(value: Expr, body: Callable[[Expr], Expr]) -> Expr:
    variable = tirx.Var("t", value.ty)
    return tirx.Let(variable, value, body(variable))


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    first, *rest = coefficients
    return _polynomial(x, rest) * x + _number(first) if rest else _number(first)


def _clamp(x: Expr, low: float, high: float) -> Expr:
    return tirx.Min(_number(high), tirx.Max(_number(low), x))  # in this order, NaN passes through


def _power_of_two(exponent: Expr) -> Expr:
    """For a whole exponent from -127, which gives 0, to 128, which gives infinity."""
    # Adding 2^23 moves a whole number into the lowest bits. A cast would be undefined for NaN.
    bits = tirx.reinterpret("uint32", exponent + _number(2**23 + 127))
    return tirx.reinterpret("float32", bits << tirx.const(23, "uint32"))


def _exp_by(x: Expr, scale: Callable[[Expr, Expr], Expr]) -> Expr:
    """exp(x) is 2^n exp(r), with a small r. `scale` takes exp(r) and n."""

    def reduced(x: Expr, n: Expr) -> Expr:
        remainder = n * _number(-_LN2[1]) + (n * _number(-_LN2[0]) + x)
        return _let(remainder, lambda r: scale(_polynomial(r, (1, 1, *_EXP)), n))

    # TVM does not vectorise nearbyint.
    return _let(x, lambda x: _let(tirx.floor(x * _number(1 / math.log(2)) + 0.5), lambda n: reduced(x, n)))


def _exp(x: Expr) -> Expr:
    def in_two_steps(value: Expr, n: Expr) -> Expr:  # one power of two cannot reach both ends of the range
        return _let(tirx.floor(n * _number(0.5)), lambda half: value * _power_of_two(half) * _power_of_two(n - half))

    # Below -104 the result is 0. Getting there by underflow is slow, and masked attention asks for it all the time.
    return _let(x, lambda x: _exp_by(_clamp(x, -104, 89), lambda value, n: in_two_steps(_unless(x < -104, value), n)))


def _unless(condition: Expr, value: Expr) -> Expr:
    return tirx.Select(condition, _number(0), value)


def _rough_exp(x: Expr) -> Expr:
    """Cheaper, and as accurate, but 0 below 1e-38 and infinite above 2e38."""
    return _exp_by(_clamp(x, -88, 89), lambda value, n: value * _power_of_two(n))


def _sigmoid(x: Expr) -> Expr:
    return _number(1) / (_number(1) + _rough_exp(-x))


def _odd(x: Expr, limit: float, near: Callable[[Expr], Expr], far: Callable[[Expr], Expr]) -> Expr:
    """An odd function: x near(x^2) up to `limit`, and far(|x|) beyond."""

    def choose(x: Expr, size: Expr) -> Expr:
        outer = _let(far(size), lambda value: tirx.Select(x < 0, -value, value))
        return tirx.Select(size < limit, x * _let(x * x, near), outer)

    return _let(x, lambda x: _let(tirx.abs(x), lambda size: choose(x, size)))


def _tanh(x: Expr) -> Expr:
    return _odd(x, 0.625, lambda square: _polynomial(square, (1, *_TANH)), lambda x: 1 - 2 / (_rough_exp(x + x) + 1))


def _erf(x: Expr) -> Expr:
    def far(x: Expr) -> Expr:
        return 1 - _rough_exp(_let(tirx.Min(_number(4), x) - 1, lambda shifted: _polynomial(shifted, _ERFC)))

    return _odd(x, 1, lambda square: _polynomial(square, _ERF), far)


def _power(x: Expr, exponent: Expr) -> Expr | None:
    if isinstance(exponent, tirx.FloatImm) and exponent.value in (2, 3):
        return _let(x, lambda x: x * x if exponent.value == 2 else x * x * x)
    return None


def _is_nan(x: Expr) -> Expr:
    """By its bits, since TVM's own is not vectorised, and would simplify `x != x` away."""
    return tirx.reinterpret("uint32", x) << tirx.const(1, "uint32") > tirx.const(0xFF000000, "uint32")


def expand(statement: tirx.Stmt) -> tirx.Stmt:
    """Replace the calls of these functions on float32. Do this last: the result must not be copied."""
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
