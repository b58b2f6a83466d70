"""Tell `torch.export` which axes of the inputs are free, in the way that an export recipe asks for."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from harness.core.backend import Shapes
from harness.core.recipes import Recipe
from harness.core.tensors.shapes import varying

RANGES = "ranges"  # the addition that declares a minimum and a maximum length for each free axis
# These two additions declare each free side to be a multiple of a stride. A network that halves and doubles its feature
# maps may need that.
USUAL_STRIDE = "usual_stride"  # the largest divisor of `_USUAL` that divides all of the axis's lengths
LARGEST_STRIDE = "largest_stride"  # the largest number that divides all of the axis's lengths
_USUAL = 32

Lengths = dict[int, list[int]]  # for each free axis of an input, its length in each call


def _lengths(shapes: Sequence[Shapes]) -> list[Lengths]:
    """Return the lengths of each input's free axes.

    The axes are negative indices, so that the height and width of an image have the same indices as those of its mask.
    """
    inputs = zip(varying(shapes), zip(*shapes, strict=True), strict=True)
    return [
        {axis - len(input_shapes[0]): [shape[axis] for shape in input_shapes] for axis in axes}
        for axes, input_shapes in inputs
    ]


def strides(shapes: Sequence[Shapes], recipe: Recipe) -> list[dict[int, int]]:
    """Return, for each input, the number that each free axis's length must be a multiple of. A batch axis gets 1."""

    def stride(lengths: list[int], is_first: bool) -> int:
        if is_first or not {USUAL_STRIDE, LARGEST_STRIDE}.intersection(recipe):
            return 1
        return math.gcd(*lengths, _USUAL if USUAL_STRIDE in recipe else 0)

    return [
        {axis: stride(lengths, is_first=axis == -len(shape)) for axis, lengths in axes.items()}
        for axes, shape in zip(_lengths(shapes), shapes[0], strict=True)
    ]


def stride_recipes(shapes: Sequence[Shapes]) -> list[Recipe]:
    """Return the stride recipes for these shapes, without any whose strides are all 1 or repeat an earlier recipe's."""
    seen = [strides(shapes, ())]
    useful: list[Recipe] = []
    for addition in (USUAL_STRIDE, LARGEST_STRIDE):
        if (recipe_strides := strides(shapes, (addition,))) not in seen:
            seen.append(recipe_strides)
            useful.append((RANGES, addition))
    return useful


def dynamic_shapes(shapes: Sequence[Shapes], recipe: Recipe) -> Any:
    """Return the exporter's `dynamic_shapes` argument, or None for a single shape.

    Free axes are `Dim.DYNAMIC` and not `Dim.AUTO`, so that the export fails if the model fixes such an axis.
    """
    if len(shapes) < 2:
        return None
    # Sides that change in proportion, as in a feature pyramid, share a symbol.
    symbols: dict[tuple[int, ...], Any] = {}

    def free(axis: int, lengths: list[int], stride: int) -> Any:
        if RANGES not in recipe:
            return torch.export.Dim.DYNAMIC
        counts = [length // stride for length in lengths]
        # Tracing takes every free length to be 2 or more, so a range that ends at 2 would be a constant.
        bounds = {"min": min(counts), "max": max(*counts, 3)}
        if stride == 1:
            return torch.export.Dim.DYNAMIC(**bounds)
        return stride * symbols.setdefault((axis, *counts), torch.export.Dim(f"side_{len(symbols)}", **bounds))

    inputs = zip(_lengths(shapes), strides(shapes, recipe), shapes[0], strict=True)
    return (
        tuple(
            {axis + len(shape): free(axis, lengths, axis_strides[axis]) for axis, lengths in axes.items()}
            for axes, axis_strides, shape in inputs
        ),
    )
