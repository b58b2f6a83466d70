"""Tell `torch.export` which axes of the inputs are free, in the way that an export recipe asks for."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from harness.core.backend import Shapes
from harness.core.recipes import Recipe
from harness.core.tensors.shapes import varying

RANGES = "ranges"  # each free axis has a least and a largest length
# Each free side is a multiple of a stride, which a network that halves and doubles its feature maps may need: of at
# most 32, or of the largest number that divides all of the axis's lengths.
USUAL_STRIDE, LARGEST_STRIDE = "usual_stride", "largest_stride"
_USUAL = 32

Lengths = dict[int, list[int]]  # of one input's free axes in each call, by axis


def _lengths(shapes: Sequence[Shapes]) -> list[Lengths]:
    """The axes are counted from the end, where a picture and its mask have their sides."""
    inputs = zip(varying(shapes), zip(*shapes, strict=True), strict=True)
    return [{axis - len(seen[0]): [shape[axis] for shape in seen] for axis in axes} for axes, seen in inputs]


def strides(shapes: Sequence[Shapes], recipe: Recipe) -> list[dict[int, int]]:
    """Return, for each input, the number that the length of each free axis must be a multiple of. A batch has none."""

    def stride(lengths: list[int], is_first: bool) -> int:
        if is_first or not {USUAL_STRIDE, LARGEST_STRIDE}.intersection(recipe):
            return 1
        return math.gcd(*lengths, _USUAL if USUAL_STRIDE in recipe else 0)

    return [
        {axis: stride(lengths, is_first=axis == -len(shape)) for axis, lengths in axes.items()}
        for axes, shape in zip(_lengths(shapes), shapes[0], strict=True)
    ]


def stride_recipes(shapes: Sequence[Shapes]) -> list[Recipe]:
    """Return those that would change anything for these shapes."""
    seen, useful = [strides(shapes, ())], list[Recipe]()
    for addition in (USUAL_STRIDE, LARGEST_STRIDE):
        if (found := strides(shapes, (addition,))) not in seen:
            seen.append(found)
            useful.append((RANGES, addition))
    return useful


def dynamic_shapes(shapes: Sequence[Shapes], recipe: Recipe) -> Any:
    """Return the exporter's argument. With DYNAMIC, unlike AUTO, a model that fixes such an axis fails to export."""
    if len(shapes) < 2:
        return None
    shared: dict[tuple[int, ...], Any] = {}  # sides that change in step are one size, as in a pyramid of features

    def free(axis: int, lengths: list[int], stride: int) -> Any:
        if RANGES not in recipe:
            return torch.export.Dim.DYNAMIC
        counts = [length // stride for length in lengths]
        # Tracing takes every free length to be 2 or more, so a range that ends at 2 would be a constant.
        bounds = {"min": min(counts), "max": max(*counts, 3)}
        if stride == 1:
            return torch.export.Dim.DYNAMIC(**bounds)
        return stride * shared.setdefault((axis, *counts), torch.export.Dim(f"side_{len(shared)}", **bounds))

    inputs = zip(_lengths(shapes), strides(shapes, recipe), shapes[0], strict=True)
    return (
        tuple(
            {axis + len(shape): free(axis, lengths, steps[axis]) for axis, lengths in axes.items()}
            for axes, steps, shape in inputs
        ),
    )
