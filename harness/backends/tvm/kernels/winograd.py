"""3×3 convolutions by Winograd's method, which needs up to four times fewer multiplications."""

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
from harness.backends.tvm.kernels.tiles import LINE, Convolution, Sums, Tile
from harness.backends.tvm.kernels.writer import (
    Buffer,
    Expr,
    Index,
    Writer,
    address,
    least,
    pick,
    pieces,
    shape_of,
    unravel,
)

# By the side of a patch of outputs. For 4, the usual 0, ±1, ±2 lose about twice as much to rounding.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}
# Floats of weights per cycle that a core gets from beyond its own caches.
_BANDWIDTH = 1.5
# Cycles to transform one vector, when the scratch memory is in the cache. That doubles as it grows to twice the cache.
_TRANSFORM = 5
_MOST_PATCHES = 64
# Transformed weights are up to four times as large. Beyond this many floats, a layer with several blocks of patches
# transforms them in each call. Either way, each vector then counts as so many cycles: for that work, or for its memory.
_LARGE = 2**20
_LARGE_CYCLES = 11.2
_MOST_FLOATS = 2**23  # of one layer's transformed weights
# The estimates are rough, and the direct method rounds less.
_CLEARLY = 0.9


def _matrices(side: int) -> tuple[NDArray[np.float64], ...]:
    """Toom-Cook's transforms of the input, the weights and the result, with a last point at infinity."""
    points = np.array(_POINTS[side], np.float64)
    others = [np.delete(points, place) for place in range(len(points))]
    data = [np.append(np.poly(rest)[::-1], 0) for rest in others] + [np.poly(points)[::-1]]
    weights = [point ** np.arange(3) / np.prod(point - rest) for point, rest in zip(points, others, strict=True)]
    result = np.column_stack([points ** np.arange(side)[:, None], np.eye(side)[-1]])
    return np.array(data), np.array([*weights, [0, 0, 1]]), result


def _combine(code: Writer, factors: NDArray[np.float64], values: Sequence[Expr]) -> Expr:
    # A term with the factor 1 goes first, so that each of the others is one multiply-add.
    terms = sorted(zip(factors.tolist(), values, strict=True), key=lambda term: term[0] != 1)
    scaled = [value if factor == 1 else value * code.splat(factor) for factor, value in terms if factor]
    return code.let(functools.reduce(lambda total, term: operator.add(term, total), scaled))


@dataclass(frozen=True)
class _Plan:
    """A task transforms a block of `patches`, each of `side` by `side` outputs, for `panels` panels of channels."""

    side: int
    tile: Tile
    patches: int
    panels: int

    @property
    def points(self) -> int:
        return (self.side + 2) ** 2


def _count(conv: Convolution, side: int) -> list[Index]:
    return [conv.shape[0], pieces(conv.shape[1], side), pieces(conv.shape[2], side)]


def _cycles(code: Writer, conv: Convolution, plan: _Plan, count: int) -> float:
    cpu, depth, width = code.cpu, sum(conv.depths), plan.panels * plan.tile.width
    weights, scratch = plan.points * depth * width, plan.points * plan.patches * (depth + width)
    products = plan.points * depth * plan.tile.cycles(cpu, plan.patches, width)
    transforms = scratch / cpu.lanes * _TRANSFORM * (1 + min(scratch / (2 * cpu.cache), 1))
    tasks = pieces(pieces(count, plan.patches) * pieces(conv.channels, width), cpu.threads)
    memory, floats = weights / _BANDWIDTH, plan.points * depth * conv.channels
    if floats > _MOST_FLOATS:
        return math.inf
    for_size = floats / cpu.lanes * _LARGE_CYCLES if floats > _LARGE else 0
    return float(tasks * (max(products, memory) + min(products, memory) / 4 + transforms) + for_size)


def choose(code: Writer, conv: Convolution) -> "Winograd | None":
    """The best plan, if the method applies and is clearly faster than the direct one."""
    window, cpu = conv.window, code.cpu
    if [*window.size, *window.strides, *window.dilation] != [3, 3, 1, 1, 1, 1] or window.groups > 1:
        return None
    if any(depth % cpu.lanes for depth in conv.depths):
        return None
    costs = {}
    for side, tile in itertools.product(_POINTS, tiles.candidates(cpu)):
        count, panels = code.usual(math.prod(_count(conv, side))), pieces(conv.channels, tile.width)
        blocks = range(tile.rows, min(count + tile.rows - 1, _MOST_PATCHES) + 1, tile.rows)
        shares = [share for share in range(1, panels + 1) if panels % share == 0]
        for patches, share in itertools.product(blocks, shares):
            plan = _Plan(side, tile, patches, share)
            costs[plan] = _cycles(code, conv, plan, count)
    pixels, best = code.usual(conv.pixels), min(costs, key=costs.__getitem__)
    step = min(tile.cycles(cpu, pixels, conv.channels) for tile in tiles.candidates(cpu))
    return Winograd(code, conv, best) if costs[best] < _CLEARLY * 9 * sum(conv.depths) * step / cpu.threads else None


class Winograd:
    def __init__(self, code: Writer, conv: Convolution, plan: _Plan) -> None:
        self.conv, self._plan, self._depth = conv, plan, sum(conv.depths)
        self._data, self._weights, self._result = _matrices(plan.side)
        self._groups = pieces(conv.channels, plan.panels * plan.tile.width)
        # One line more between the points, which would otherwise all fall into one set of the cache.
        self._in_stride = plan.patches * self._depth + LINE
        self._out_stride = plan.patches * plan.panels * plan.tile.width + LINE
        self._transformed = self._groups * plan.points * plan.panels * plan.tile.width * self._depth
        patches = code.usual(math.prod(_count(conv, plan.side)))
        self._stored = self._transformed <= _LARGE or patches <= _MOST_PATCHES

    @property
    def packing(self) -> Hashable:
        if not self._stored:
            return Direct, self._plan.tile.width, 1, 1, self._depth
        return Winograd, self._plan.side, self._plan.tile.width, self._plan.panels

    @property
    def size(self) -> int:
        return int((self._transformed if self._stored else self._transformed // self._plan.points * 9) + self._depth)

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """(group, point, panel, depth, width) if they are stored transformed, and then zeros for the padding."""
        plan = self._plan
        if self._stored:
            weights = (np.kron(self._weights, self._weights) @ weights.reshape(9, -1)).astype(np.float32)
        panels = tiles.panels(weights.reshape(-1, self.conv.channels), plan.tile.width)
        if self._stored:
            panels = panels.reshape(self._groups, plan.panels, plan.points, -1).transpose(0, 2, 1, 3).ravel()
        return np.concatenate([panels, np.zeros(self._depth, np.float32)])

    def _transform_weights(self, code: Writer, weights: Buffer) -> Buffer:
        plan, size, floats = self._plan, self._plan.side + 2, self._depth * self._plan.tile.width
        transformed = code.heap(self._transformed)
        for task in code.parallel(self._groups * plan.panels):
            group, panel = map(code.let, unravel(task, [self._groups, plan.panels]))
            for y in range(size):  # a row of points at a time, or their stores would all fall into one set of the cache
                for vector in code.loop(floats // code.cpu.lanes):
                    at = vector * code.cpu.lanes
                    taps = [code.load(weights, (task * 9 + tap) * floats + at) for tap in range(9)]
                    row = [_combine(code, self._weights[y], taps[x::3]) for x in range(3)]
                    for x in range(size):
                        start = ((group * plan.points + y * size + x) * plan.panels + panel) * floats
                        code.store(transformed, start + at, _combine(code, self._weights[x], row))
        return transformed

    def write(self, code: Writer, weights: Buffer) -> None:
        plan, grid = self._plan, _count(self.conv, self._plan.side)
        transformed = weights if self._stored else self._transform_weights(code, weights)
        count = code.let(math.prod(grid))
        blocks, depths = code.let(pieces(count, plan.patches)), self.conv.depths
        sources = [code.flat(source) for source in self.conv.sources]
        for task in code.parallel(blocks * self._groups):
            group, block = map(code.let, unravel(task, [self._groups, blocks]))
            first = block * plan.patches
            present = code.let(least(plan.patches, count - first))
            members = code.let(pieces(present, plan.tile.rows))
            inputs, products = code.heap(plan.points * self._in_stride), code.heap(plan.points * self._out_stride)
            for patch in code.loop(members * plan.tile.rows):  # the last is repeated, to fill the last tile
                place = [*map(code.let, unravel(least(first + patch, count - 1), grid))]
                for source, depth, before in zip(sources, depths, itertools.accumulate([0, *depths]), strict=False):
                    self._transform_input(code, source, depth, place, weights, inputs, patch * self._depth + before)
            self._multiply(code, inputs, members, transformed, group, products)
            for patch in code.loop(present):
                self._transform_result(code, products, patch, [*map(code.let, unravel(first + patch, grid))], group)

    def _transform_input(
        self,
        code: Writer,
        source: Buffer,
        depth: int,
        place: list[Index],
        weights: Buffer,
        inputs: Buffer,
        start: Index,
    ) -> None:
        conv, size, lanes = self.conv, self._plan.side + 2, code.cpu.lanes
        _, height, width, _ = conv.input
        top, left = (code.let(place[1 + axis] * self._plan.side - conv.window.padding[axis]) for axis in (0, 1))
        corner = code.let(((place[0] * height + top) * width + left) * depth)
        zeros = address(weights, shape_of(weights)[0] - depth)
        rows, columns = ([code.let(conv.inside(a, at + i)) for i in range(size)] for a, at in enumerate((top, left)))
        pixels = {
            (y, x): code.view(
                pick(tirx.all(rows[y], columns[x]), address(source, corner + (y * width + x) * depth), zeros)
            )
            for y, x in itertools.product(range(size), repeat=2)
        }
        for vector in code.loop(depth // lanes):
            halves = []
            for x in range(size):
                column = [code.let(code.load(pixels[y, x], vector * lanes)) for y in range(size)]
                halves.append([_combine(code, factors, column) for factors in self._data])
            for y, x in pixels:
                value = _combine(code, self._data[x], [half[y] for half in halves])
                code.store(inputs, (y * size + x) * self._in_stride + start + vector * lanes, value)

    def _multiply(
        self, code: Writer, inputs: Buffer, members: Index, weights: Buffer, group: Index, products: Buffer
    ) -> None:
        plan, tile, depth = self._plan, self._plan.tile, self._depth
        most = plan.patches // tile.rows
        for point in code.loop(plan.points):
            for panel in code.loop(plan.panels):
                start = code.let(((group * plan.points + point) * plan.panels + panel) * depth * tile.width)
                for member in code.loop(members):
                    sums = Sums(code, tile)
                    first = point * self._in_stride + member * tile.rows * depth
                    for k in code.loop(depth):
                        # The next panel's weights and the next point's inputs arrive while this one is worked on.
                        step = member * depth + k
                        tiles.fetch_ahead(code, weights, start + depth * tile.width, step, pieces(tile.width, most))
                        ahead, share = (point + 1) * self._in_stride, pieces(tile.rows, plan.panels)
                        tiles.fetch_ahead(code, inputs, ahead, panel * most * depth + step, share)
                        scalars = [code.load(inputs, first + row * depth + k, 1) for row in range(tile.rows)]
                        sums.multiply(scalars, weights, start + k * tile.width)
                    slot = (panel * plan.patches + member * tile.rows) * tile.width
                    sums.save(products, point * self._out_stride + slot)

    def _transform_result(self, code: Writer, products: Buffer, patch: Index, place: list[Index], group: Index) -> None:
        conv, plan, lanes = self.conv, self._plan, code.cpu.lanes
        side, size, width, (_, rows, columns, _) = plan.side, plan.side + 2, plan.tile.width, self.conv.shape
        results = code.stack(side * side * width)
        for panel in code.loop(plan.panels):
            for vector in code.loop(width // lanes):
                start = code.let((panel * plan.patches + patch) * width + vector * lanes)
                halves = []
                for x in range(size):
                    column = [code.load(products, (y * size + x) * self._out_stride + start) for y in range(size)]
                    column = [code.let(value) for value in column]
                    halves.append([_combine(code, factors, column) for factors in self._result])
                for y, x in itertools.product(range(side), repeat=2):
                    value = _combine(code, self._result[x], [half[y] for half in halves])
                    code.store(results, (y * side + x) * width + vector * lanes, value)
            for y in code.loop(least(side, rows - place[1] * side)):
                for x in code.loop(least(side, columns - place[2] * side)):
                    pixel = (place[0] * rows + place[1] * side + y) * columns + place[2] * side + x
                    start = (y * side + x) * width
                    conv.epilogue.finish(code, pixel, group * plan.panels + panel, width, results, start)
