"""Turn what `torch.export` assumed about the shapes of the inputs into the conditions of a scope.

Where a model's Python branches on a length, the exporter records one branch and a guard. An ONNX file and a compiled
package keep the branch without the guard, so they would answer wrongly at a length that the guard excludes.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch

from harness.core import private_api, shape_conditions
from harness.core.backend import Shapes

_MOST_TRIED = 4096  # A condition is tried at every shape, to see whether it excludes any, only up to this many shapes.
_REMAINDERS = ("Mod", "PythonMod")  # the names of torch's SymPy functions for `%`

Axis = tuple[int, int]  # an input's position, and one of its axes


def _symbolic_lengths(program: torch.export.ExportedProgram) -> dict[Axis, torch.SymInt]:
    placeholders = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    return {
        (position, axis): length
        for position, name in enumerate(program.graph_signature.user_inputs)
        for axis, length in enumerate(placeholders[name].shape)
        if isinstance(length, torch.SymInt)
    }


def _is_implied(guard: Any, spans: dict[Any, tuple[int, int]]) -> bool:
    """Return whether interval arithmetic proves the guard, given the least and the greatest value of each symbol."""

    import sympy

    def simplified(remainder: Any) -> Any:
        """Return 0 for the remainder of a multiple, and the dividend if it is below the divisor."""
        if sympy.cancel(remainder.args[0] / remainder.args[1]).is_integer:
            return sympy.Integer(0)
        dividend, divisor = (private_api.bounds_of(argument, spans) for argument in remainder.args)
        is_below = dividend and divisor and dividend.lower >= 0 and dividend.upper < divisor.lower
        return remainder.args[0] if is_below else remainder

    # Reshaping leaves many guards on remainders, whose bounds alone prove little.
    bounds = private_api.bounds_of(guard.replace(lambda part: type(part).__name__ in _REMAINDERS, simplified), spans)
    return bool(bounds and bounds.lower)


def _assumptions(
    program: torch.export.ExportedProgram, lengths: dict[Axis, torch.SymInt], listed: Sequence[Shapes]
) -> Iterator[str]:
    """Yield the export's strides, the relations between its axes and its guards, as Python source.

    A guard is left out if the range of the `listed` shapes implies it.
    """
    import sympy

    solved: dict[Any, Any] = {}  # each of the exporter's symbols, in terms of an axis
    spans: dict[Any, tuple[int, int]] = {}  # the least and the greatest value of each symbol at the listed shapes
    related = []
    expressions = {axis: length.node.expr for axis, length in lengths.items()}
    for axis, expression in sorted(expressions.items(), key=lambda item: not item[1].is_Symbol):
        length = shape_conditions.length_of(*axis)
        offset, term = expression.as_coeff_Add()
        stride, symbol = term.as_coeff_Mul()
        if not symbol.is_Symbol or symbol in solved:
            related.append(sympy.Eq(sympy.Symbol(length), expression))
            continue
        multiple = f"({length} - {offset})" if offset else length
        solved[symbol] = sympy.Symbol(multiple if stride == 1 else f"({multiple} // {stride})", **symbol.assumptions0)
        values = [int((shapes[axis[0]][axis[1]] - offset) // stride) for shapes in listed]
        spans[symbol] = min(values), max(values)
        if stride != 1:
            yield f"{multiple} % {stride} == 0"
    yield from (private_api.as_python(relation.xreplace(solved)) for relation in related)

    guards = private_api.shape_guards(next(iter(lengths.values())))
    for symbol, bounds in program.range_constraints.items():
        guards += [sympy.Ge(symbol, bounds.lower)] if bounds.lower.is_Integer else []
        guards += [sympy.Le(symbol, bounds.upper)] if bounds.upper.is_Integer else []
    # Any other symbol stands for a number that depends on the inputs' values, and not on their shapes.
    of_shapes = set().union(*(expression.free_symbols for expression in expressions.values()))
    for guard in itertools.chain.from_iterable(map(sympy.And.make_args, guards)):
        if guard.free_symbols and guard.free_symbols <= of_shapes and not _is_implied(guard, spans):
            yield private_api.as_python(guard.xreplace(solved))


def _with_listed(condition: str, listed: Sequence[Shapes]) -> str:
    """Return the condition, widened to any listed shape that breaks it. Such a shape is verified by its own row.

    If the condition cannot be evaluated, the result admits only the listed lengths of the axes that it reads.
    """
    try:
        excepted = [shapes for shapes in listed if not shape_conditions.holds(condition, shapes)]
        alternatives = [condition]
    except ValueError:
        excepted, alternatives = list(listed), []
    axes = shape_conditions.axes_in(condition)
    alternatives += [shape_conditions.as_in(shapes, axes) for shapes in excepted]
    if len(alternatives) > 1 and " if " in alternatives[0]:
        alternatives[0] = f"({condition})"
    return " or ".join(dict.fromkeys(alternatives))


def _holds_at(condition: str, listed: Sequence[Shapes], points: Iterable[Sequence[int]]) -> bool:
    """Return whether the condition holds at all the points, each of which has a length for every axis that it reads."""
    axes = shape_conditions.axes_in(condition)
    shapes = list(map(list, listed[0]))
    for point in points:
        for (position, axis), length in zip(axes, point, strict=True):
            shapes[position][axis] = length
        if not shape_conditions.holds(condition, shapes):
            return False
    return True


def _excludes_nothing(condition: str, listed: Sequence[Shapes]) -> bool:
    """Return whether the condition is known to hold at every shape in the range that `listed` spans."""
    lengths = [[shapes[position][axis] for shapes in listed] for position, axis in shape_conditions.axes_in(condition)]
    spans = [range(min(axis_lengths), max(axis_lengths) + 1) for axis_lengths in lengths]
    return math.prod(map(len, spans)) <= _MOST_TRIED and _holds_at(condition, listed, itertools.product(*spans))


def _as_ties(condition: str, listed: Sequence[Shapes]) -> list[str]:
    """Return equalities in place of a condition that only keeps axes with the same listed lengths from differing.

    Slicing a mask to the length of the tokens leaves several such inequalities. Any other condition is kept.
    """
    axes = shape_conditions.axes_in(condition)
    lengths = {tuple(shapes[position][axis] for shapes in listed) for position, axis in axes}
    if len(axes) < 2 or len(lengths) > 1:
        return [condition]
    (shared,) = lengths
    least, most = min(shared), max(shared)
    corners = itertools.product((least, most), repeat=len(axes))
    equal = ([length] * len(axes) for length in range(least, most + 1))
    if most - least > _MOST_TRIED or _holds_at(condition, listed, corners) or not _holds_at(condition, listed, equal):
        return [condition]
    first, *others = itertools.starmap(shape_conditions.length_of, axes)
    return [f"{other} == {first}" for other in others]


def conditions_of(program: torch.export.ExportedProgram, listed: Sequence[Shapes]) -> list[str]:
    """Return the conditions under which the program holds, within the range that `listed` spans.

    Every listed shape meets them.
    """
    lengths = _symbolic_lengths(program)
    assumptions = dict.fromkeys(_assumptions(program, lengths, listed)) if lengths else {}
    conditions = (_with_listed(assumption, listed) for assumption in assumptions)
    limits = (condition for condition in conditions if not _excludes_nothing(condition, listed))
    return list(dict.fromkeys(part for condition in limits for part in _as_ties(condition, listed)))
