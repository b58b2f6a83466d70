"""3×3 convolutions by Winograd's minimal filtering algorithms, F(2×2, 3×3) and F(4×4, 3×3).

The output is cut into square "patches" with a side of 2 or 4 pixels. The input of each patch and the weights are
transformed to (side + 2)² "points". At each point, the convolution is an ordinary matrix product over the channels, and
an inverse transform of these products gives the patch. This needs 2.25 or 4 times fewer multiplications than a direct
convolution, but has a larger rounding error. The package's `__init__.py` defines panel, depth, tile and task.
"""

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from harness.backends.tvm.kernels import tiles
from harness.backends.tvm.kernels.direct import Direct
from harness.backends.tvm.kernels.tiles import LINE_FLOATS, Convolution, Sums, Tile
from harness.backends.tvm.kernels.writer import (
    Buffer,
    Expr,
    Index,
    Writer,
    address,
    ceil_div,
    minimum,
    select_pointer,
    shape_of,
    unravel,
)

# The finite interpolation nodes, by the side of a patch. For a side of 4, the textbook nodes 0, ±1 and ±2 give about
# twice the rounding error of these.
_INTERPOLATION_NODES = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# The assumed rate at which a core reads weights from beyond its L2 cache, in floats per cycle.
_FLOATS_PER_CYCLE = 1.5
# The cycles to transform a vector while a task's scratch memory is small. The estimate rises linearly to double this
# value when the scratch memory is twice the size of the L2 cache.
_TRANSFORM_CYCLES = 5
_MAX_PATCHES = 64  # the most patches in a task's block
# Transformed weights are up to four times as large as the originals. If they exceed this many floats and the layer has
# more than `_MAX_PATCHES` patches, the kernel stores the originals and transforms them in each call.
_LARGE_FLOATS = 2**20
# The cycles that the estimate adds for each vector of such large weights. If they are transformed in each call, this is
# the time for that. If they are stored transformed, the same number serves as a price for the extra memory.
_LARGE_CYCLES = 11.2
# A plan is rejected if the layer's transformed weights exceed this many floats (32 MiB).
_MAX_FLOATS = 2**23
# Winograd's method is used only if its estimated time is below this fraction of the direct method's, because the
# estimates are rough and the direct method is more accurate.
_MAX_TIME_RATIO = 0.9


def _matrices(side: int) -> tuple[NDArray[np.float64], ...]:
    """Return the Toom-Cook matrices Bᵀ, G and Aᵀ, which transform the input, the weights and the output.

    They interpolate at `_INTERPOLATION_NODES[side]` and at a last point at infinity.
    """
    points = np.array(_INTERPOLATION_NODES[side], np.float64)
    other_points = [np.delete(points, skipped) for skipped in range(len(points))]
    input_transform = [np.append(np.poly(rest)[::-1], 0) for rest in other_points] + [np.poly(points)[::-1]]
    weight_transform = [
        point ** np.arange(3) / np.prod(point - rest) for point, rest in zip(points, other_points, strict=True)
    ]
    output_transform = np.column_stack([points ** np.arange(side)[:, None], np.eye(side)[-1]])
    return np.array(input_transform), np.array([*weight_transform, [0, 0, 1]]), output_transform


def _combine(code: Writer, factors: NDArray[np.float64], values: Sequence[Expr]) -> Expr:
    """Emit the linear combination of the vectors, skipping zero factors and multiplications by 1."""
    # Start with a term whose factor is 1, so that each further term is a single multiply-add.
    terms = sorted(zip(factors.tolist(), values, strict=True), key=lambda term: term[0] != 1)
    scaled = [value if factor == 1 else value * code.splat(factor) for factor, value in terms if factor]
    return code.let(functools.reduce(lambda total, term: operator.add(term, total), scaled))


@dataclass(frozen=True)
class _Plan:
    """The blocking of a layer.

    Each task computes a block of `patches` patches, each of `side` × `side` output pixels, for `panels` panels. A
    panel is `tile.width` neighbouring output channels.
    """

    side: int
    tile: Tile
    patches: int
    panels: int

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2


def _patch_grid(conv: Convolution, side: int) -> list[Index]:
    """Return the shape of the grid of patches: the batch size, and the patches along the height and the width."""
    return [conv.shape[0], ceil_div(conv.shape[1], side), ceil_div(conv.shape[2], side)]


def _cycles(code: Writer, conv: Convolution, plan: _Plan, patch_count: int) -> float:
    """Estimate the cycles that the busiest thread spends on the layer under this plan."""
    cpu = code.cpu
    depth = sum(conv.depths)  # the input channels, which may come from several concatenated tensors
    width = plan.panels * plan.tile.width
    task_weights = plan.points * depth * width
    scratch_floats = plan.points * plan.patches * (depth + width)
    product_cycles = plan.points * depth * plan.tile.cycles(cpu, plan.patches, width)
    transform_cycles = scratch_floats / cpu.lanes * _TRANSFORM_CYCLES * (1 + min(scratch_floats / (2 * cpu.cache), 1))
    tasks_per_thread = ceil_div(ceil_div(patch_count, plan.patches) * ceil_div(conv.channels, width), cpu.threads)
    load_cycles = task_weights / _FLOATS_PER_CYCLE
    layer_weights = plan.points * depth * conv.channels
    if layer_weights > _MAX_FLOATS:
        return math.inf
    size_penalty = layer_weights / cpu.lanes * _LARGE_CYCLES if layer_weights > _LARGE_FLOATS else 0
    # Arithmetic and weight loads mostly overlap, so only a quarter of the shorter time is added to the longer.
    task_cycles = max(product_cycles, load_cycles) + min(product_cycles, load_cycles) / 4 + transform_cycles
    return float(tasks_per_thread * task_cycles + size_penalty)


def choose(code: Writer, conv: Convolution) -> "Winograd | None":
    """Return a kernel with the cheapest plan, or None if Winograd's method does not apply or is not clearly faster.

    The method applies to an ungrouped 3×3 convolution without stride or dilation whose input channels fill whole
    vectors.
    """
    window = conv.window
    cpu = code.cpu
    if [*window.size, *window.strides, *window.dilation] != [3, 3, 1, 1, 1, 1] or window.groups > 1:
        return None
    if any(depth % cpu.lanes for depth in conv.depths):
        return None
    costs = {}
    for side, tile in itertools.product(_INTERPOLATION_NODES, tiles.candidates(cpu)):
        patch_count = code.planned_size(math.prod(_patch_grid(conv, side)))
        panels = ceil_div(conv.channels, tile.width)
        block_sizes = range(tile.rows, min(patch_count + tile.rows - 1, _MAX_PATCHES) + 1, tile.rows)
        group_sizes = [group_panels for group_panels in range(1, panels + 1) if panels % group_panels == 0]
        for patches, group_panels in itertools.product(block_sizes, group_sizes):
            plan = _Plan(side, tile, patches, group_panels)
            costs[plan] = _cycles(code, conv, plan, patch_count)
    best = min(costs, key=costs.__getitem__)
    pixels = code.planned_size(conv.pixels)
    direct_step_cycles = min(tile.cycles(cpu, pixels, conv.channels) for tile in tiles.candidates(cpu))
    # The direct method takes a step for each of the 9 taps and each input channel.
    max_cycles = _MAX_TIME_RATIO * 9 * sum(conv.depths) * direct_step_cycles / cpu.threads
    return Winograd(code, conv, best) if costs[best] < max_cycles else None


class Winograd:
    """The Winograd kernel. Each task transforms its inputs, multiplies them, and transforms the products back."""

    def __init__(self, code: Writer, conv: Convolution, plan: _Plan) -> None:
        self.conv = conv
        self._plan = plan
        self._depth = sum(conv.depths)
        self._input_matrix, self._weight_matrix, self._output_matrix = _matrices(plan.side)
        self._groups = ceil_div(conv.channels, plan.panels * plan.tile.width)
        # Pad each point's data by a cache line, so that the points do not all map to the same cache set.
        self._in_stride = plan.patches * self._depth + LINE_FLOATS
        self._out_stride = plan.patches * plan.panels * plan.tile.width + LINE_FLOATS
        self._transformed_floats = self._groups * plan.points * plan.panels * plan.tile.width * self._depth
        patches = code.planned_size(math.prod(_patch_grid(conv, plan.side)))
        self._stores_transformed = self._transformed_floats <= _LARGE_FLOATS or patches <= _MAX_PATCHES

    @property
    def packing(self) -> Hashable:
        """Return a key that is equal for kernels that pack their weights alike, and so can share them."""
        if not self._stores_transformed:
            # Untransformed weights have the same layout as in a Direct kernel with these parameters.
            return Direct, self._plan.tile.width, 1, 1, self._depth
        return Winograd, self._plan.side, self._plan.tile.width, self._plan.panels

    @property
    def size(self) -> int:
        """Return the number of floats in the packed weights."""
        floats_per_filter = self._plan.points if self._stores_transformed else 9
        return int(self._transformed_floats // self._plan.points * floats_per_filter + self._depth)

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Pack the weights, and append the zeros that pixels in the padding read.

        Weights that are stored transformed have the layout (group, point, panel, depth, width). Untransformed weights
        have the layout (panel, tap, depth, width).
        """
        plan = self._plan
        if self._stores_transformed:
            weights = (np.kron(self._weight_matrix, self._weight_matrix) @ weights.reshape(9, -1)).astype(np.float32)
        panels = tiles.panels(weights.reshape(-1, self.conv.channels), plan.tile.width)
        if self._stores_transformed:
            panels = panels.reshape(self._groups, plan.panels, plan.points, -1).transpose(0, 2, 1, 3).ravel()
        return np.concatenate([panels, np.zeros(self._depth, np.float32)])

    def _transform_weights(self, code: Writer, weights: Buffer) -> Buffer:
        """Emit the run-time transform G g Gᵀ of every 3×3 filter g, and return the buffer that holds the results."""
        plan = self._plan
        size = self._plan.side + 2
        tap_floats = self._depth * self._plan.tile.width
        transformed = code.heap(self._transformed_floats)
        for task in code.parallel(self._groups * plan.panels):
            group, panel = map(code.let, unravel(task, [self._groups, plan.panels]))
            # Produce a row of points at a time. Storing all points at once would cause conflict misses, because they
            # map to the same cache set.
            for y in range(size):
                for vector in code.loop(tap_floats // code.cpu.lanes):
                    offset = vector * code.cpu.lanes
                    taps = [code.load(weights, (task * 9 + tap) * tap_floats + offset) for tap in range(9)]
                    row = [_combine(code, self._weight_matrix[y], taps[x::3]) for x in range(3)]
                    for x in range(size):
                        start = ((group * plan.points + y * size + x) * plan.panels + panel) * tap_floats
                        code.store(transformed, start + offset, _combine(code, self._weight_matrix[x], row))
        return transformed

    def write(self, code: Writer, weights: Buffer) -> None:
        plan = self._plan
        grid = _patch_grid(self.conv, self._plan.side)
        transformed = weights if self._stores_transformed else self._transform_weights(code, weights)
        patch_count = code.let(math.prod(grid))
        blocks = code.let(ceil_div(patch_count, plan.patches))
        depths = self.conv.depths
        sources = [code.flat(source) for source in self.conv.sources]
        for task in code.parallel(blocks * self._groups):
            group, block = map(code.let, unravel(task, [self._groups, blocks]))
            first = block * plan.patches
            block_patches = code.let(minimum(plan.patches, patch_count - first))
            tile_count = code.let(ceil_div(block_patches, plan.tile.rows))
            inputs = code.heap(plan.points * self._in_stride)
            products = code.heap(plan.points * self._out_stride)
            # The layer's last patch is repeated to fill a partial tile.
            for patch in code.loop(tile_count * plan.tile.rows):
                coords = [*map(code.let, unravel(minimum(first + patch, patch_count - 1), grid))]
                for source, depth, offset in zip(sources, depths, itertools.accumulate([0, *depths]), strict=False):
                    self._transform_input(code, source, depth, coords, weights, inputs, patch * self._depth + offset)
            self._multiply(code, inputs, tile_count, transformed, group, products)
            for patch in code.loop(block_patches):
                self._transform_result(code, products, patch, [*map(code.let, unravel(first + patch, grid))], group)

    def _transform_input(
        self,
        code: Writer,
        source: Buffer,
        depth: int,
        coords: list[Index],
        weights: Buffer,
        inputs: Buffer,
        start: Index,
    ) -> None:
        """Emit the transform Bᵀ d B of a patch's input d from a single source, first along columns and then along rows.

        The results go to offset `start` within each point's part of `inputs`. `weights` supplies the zeros for padding.
        """
        conv = self.conv
        size = self._plan.side + 2
        lanes = code.cpu.lanes
        _, height, width, _ = conv.input
        top, left = (code.let(coords[1 + axis] * self._plan.side - conv.window.padding[axis]) for axis in (0, 1))
        corner = code.let(((coords[0] * height + top) * width + left) * depth)
        zeros = address(weights, shape_of(weights)[0] - depth)
        rows, columns = (
            [code.let(conv.inside(axis, origin + i)) for i in range(size)] for axis, origin in enumerate((top, left))
        )
        pixels = {
            (y, x): code.view(
                select_pointer(tirx.all(rows[y], columns[x]), address(source, corner + (y * width + x) * depth), zeros)
            )
            for y, x in itertools.product(range(size), repeat=2)
        }
        for vector in code.loop(depth // lanes):
            transformed_columns = []
            for x in range(size):
                column = [code.let(code.load(pixels[y, x], vector * lanes)) for y in range(size)]
                transformed_columns.append([_combine(code, factors, column) for factors in self._input_matrix])
            for y, x in pixels:
                value = _combine(code, self._input_matrix[x], [column[y] for column in transformed_columns])
                code.store(inputs, (y * size + x) * self._in_stride + start + vector * lanes, value)

    def _multiply(
        self, code: Writer, inputs: Buffer, tile_count: Index, weights: Buffer, group: Index, products: Buffer
    ) -> None:
        """Emit the matrix product at each point, (patches × depth) by (depth × channels), in register tiles."""
        plan = self._plan
        tile = self._plan.tile
        depth = self._depth
        max_tiles = plan.patches // tile.rows
        for point in code.loop(plan.points):
            for panel in code.loop(plan.panels):
                start = code.let(((group * plan.points + point) * plan.panels + panel) * depth * tile.width)
                for tile_index in code.loop(tile_count):
                    sums = Sums(code, tile)
                    first = point * self._in_stride + tile_index * tile.rows * depth
                    for k in code.loop(depth):
                        # Prefetch the next panel's weights and the next point's inputs during this product.
                        step = tile_index * depth + k
                        next_panel = start + depth * tile.width
                        tiles.prefetch_step(code, weights, next_panel, step, ceil_div(tile.width, max_tiles))
                        next_point = (point + 1) * self._in_stride
                        prefetch_floats = ceil_div(tile.rows, plan.panels)
                        tiles.prefetch_step(code, inputs, next_point, panel * max_tiles * depth + step, prefetch_floats)
                        scalars = [code.load(inputs, first + row * depth + k, 1) for row in range(tile.rows)]
                        sums.multiply(scalars, weights, start + k * tile.width)
                    slot = (panel * plan.patches + tile_index * tile.rows) * tile.width
                    sums.save(products, point * self._out_stride + slot)

    def _transform_result(
        self, code: Writer, products: Buffer, patch: Index, coords: list[Index], group: Index
    ) -> None:
        """Emit the inverse transform Aᵀ m A of a patch's products m, and apply the epilogue.

        The parts of a patch that lie beyond the edge of the output are discarded.
        """
        conv = self.conv
        plan = self._plan
        lanes = code.cpu.lanes
        side = plan.side
        size = plan.side + 2
        width = plan.tile.width
        _, rows, columns, _ = self.conv.shape
        results = code.stack(side * side * width)
        for panel in code.loop(plan.panels):
            for vector in code.loop(width // lanes):
                start = code.let((panel * plan.patches + patch) * width + vector * lanes)
                transformed_columns = []
                for x in range(size):
                    column = [code.load(products, (y * size + x) * self._out_stride + start) for y in range(size)]
                    column = [code.let(value) for value in column]
                    transformed_columns.append([_combine(code, factors, column) for factors in self._output_matrix])
                for y, x in itertools.product(range(side), repeat=2):
                    value = _combine(code, self._output_matrix[x], [column[y] for column in transformed_columns])
                    code.store(results, (y * side + x) * width + vector * lanes, value)
            for y in code.loop(minimum(side, rows - coords[1] * side)):
                for x in code.loop(minimum(side, columns - coords[2] * side)):
                    pixel = (coords[0] * rows + coords[1] * side + y) * columns + coords[2] * side + x
                    start = (y * side + x) * width
                    conv.epilogue.finish(code, pixel, group * plan.panels + panel, width, results, start)
