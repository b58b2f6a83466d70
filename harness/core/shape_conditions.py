"""Evaluate conditions on the shapes of a call's inputs, such as `shapes[0][1] % 8 == 0`.

A condition is a Python expression, in which `shapes[i][j]` is the length of axis j of input i. It is interpreted and
never executed, and it may hold only numbers, arithmetic, comparisons, logic and the functions in `_FUNCTIONS`. A saved
folder has a copy of this file, so it imports only the standard library.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

_AXIS = re.compile(r"shapes\[(\d+)\]\[(\d+)\]")
_MOST_POWER_BITS = 1024  # A larger power is refused, because it could take any time and memory to compute.


def _power(base: float, exponent: float) -> Any:
    if abs(exponent) * math.log2(max(abs(base), 1)) > _MOST_POWER_BITS:
        raise OverflowError("the power is too large")
    return base**exponent


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (min, max, abs, round, float, math.floor, math.ceil, math.trunc, math.sqrt, math.log2)
}
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.Pow: _power,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def _value(node: ast.expr, shapes: Sequence[Sequence[int]]) -> Any:
    match node:
        case ast.Constant(int(number) | float(number)):
            return number
        case ast.Subscript(ast.Subscript(ast.Name("shapes"), ast.Constant(int(position))), ast.Constant(int(axis))):
            return shapes[position][axis]
        case ast.UnaryOp(unary, operand) if type(unary) in _OPERATORS:
            return _OPERATORS[type(unary)](_value(operand, shapes))
        case ast.BinOp(left, binary, right) | ast.Compare(left, [binary], [right]) if type(binary) in _OPERATORS:
            return _OPERATORS[type(binary)](_value(left, shapes), _value(right, shapes))
        case ast.BoolOp(logic, operands):
            return (all if isinstance(logic, ast.And) else any)(_value(operand, shapes) for operand in operands)
        case ast.IfExp(test, body, otherwise):
            return _value(body if _value(test, shapes) else otherwise, shapes)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](*(_value(argument, shapes) for argument in arguments))
    raise ValueError(f"{ast.unparse(node)} is not allowed there")


@functools.cache
def _parsed(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def holds(condition: str, shapes: Sequence[Sequence[int]]) -> bool:
    """Return whether the shapes meet the condition. Raise `ValueError` if the text is not a condition on them."""
    try:
        return bool(_value(_parsed(condition), shapes))
    except ArithmeticError:
        return False
    except (SyntaxError, IndexError, TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"{condition!r} is not a condition on the inputs' shapes: {error}") from error


def length_of(position: int, axis: int) -> str:
    """Return the expression for the length of this axis of the input at this position."""
    return f"shapes[{position}][{axis}]"


def as_in(shapes: Sequence[Sequence[int]], axes: Sequence[tuple[int, int]]) -> str:
    """Return the condition that each of these axes, given with its input's position, is as long as in `shapes`."""
    return " and ".join(f"{length_of(position, axis)} == {shapes[position][axis]}" for position, axis in axes)


def only_ties_inputs(condition: str) -> bool:
    """Return whether the condition says no more than that two inputs have an axis of the same length."""
    return _AXIS.sub("", condition) == " == " and len({position for position, _ in axes_in(condition)}) == 2


def axes_in(condition: str) -> list[tuple[int, int]]:
    """Return the input's position and the axis for each length that the condition reads."""
    return sorted({(int(position), int(axis)) for position, axis in _AXIS.findall(condition)})


def with_names(condition: str, names: Sequence[str]) -> str:
    """Return the condition for a person to read, as in `x.shape[1] % 8 == 0`. `names` has the name of each input."""
    return _AXIS.sub(lambda match: f"{names[int(match[1])]}.shape[{match[2]}]", condition)
