"""Depthwise convolutions, and grouped convolutions whose groups fit in a vector.

Such groups are too narrow for a GEMM tile. The kernel instead vectorises across groups: a vector of output channels
holds whole groups, and a "run" of adjacent output columns is accumulated in registers. Each input value in a row is
loaded once and used for all the taps that read it.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from harness.backends.tvm.kernels import tiles
from harness.backends.tvm.kernels.tiles import Convolution, Sums, Tile
from harness.backends.tvm.kernels.writer import (
    Buffer,
    Cpu,
    Expr,
    Index,
    Writer,
    all_of,
    ceil_div,
    minimum,
    ravel,
    unravel,
)

_MAX_COLUMNS = 14  # the longest run; longer runs are no faster and take longer to compile
_MAX_TAPS = 7  # the most taps whose weights are held in registers at a time
_MAX_UNROLLED = 128  # the limit on window width × group depth, because both loops may be unrolled


def suits(cpu: Cpu, conv: Convolution) -> bool:
    """Return whether this kernel should compute the convolution. Wider groups fill a GEMM tile, and go to `Direct`."""
    if conv.window.groups == 1 or cpu.lanes % conv.group_channels or conv.depths[0] > 2 * conv.group_channels:
        return False
    return conv.depths[0] * conv.window.size[-1] <= _MAX_UNROLLED


class Grouped:
    """The kernel for narrow groups. Each task computes a row of the output, or a share of that row's channels."""

    def __init__(self, code: Writer, conv: Convolution) -> None:
        self.conv = conv
        self._lanes = code.cpu.lanes
        self._depth = conv.depths[0]
        columns = code.planned_size(conv.shape[-2])
        self._taps = min(conv.window.size[-1], _MAX_TAPS)
        # Cut a row into runs of nearly equal length. Their accumulators get the registers that are left after the
        # weights and two temporaries.
        self._run_length = ceil_div(columns, ceil_div(columns, min(code.cpu.registers - self._taps - 2, _MAX_COLUMNS)))
        rows = code.planned_size(math.prod(conv.shape[:-2]))
        self._vectors = ceil_div(conv.channels, self._lanes)
        # Threads take whole rows, as they do in the preceding layer, so that a thread tends to find its input in its
        # own cache. If there are at most eight rows per thread and they do not divide evenly, the channels are split
        # among the threads instead.
        self._channel_parts = 1 if rows % code.cpu.threads == 0 or rows > 8 * code.cpu.threads else code.cpu.threads

    @property
    def packing(self) -> Hashable:
        return Grouped

    @property
    def size(self) -> int:
        return int(self._vectors * self._lanes * math.prod(self.conv.window.size) * self._depth)

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        return tiles.panels(weights.reshape(-1, self.conv.channels), self._lanes)

    def write(self, code: Writer, weights: Buffer) -> None:
        *rows, columns, _ = self.conv.shape
        source = code.flat(self.conv.sources[0])
        vectors_per_part = ceil_div(self._vectors, self._channel_parts)
        full_vectors, leftover_lanes = divmod(self.conv.channels, self._lanes)
        for task in code.parallel(self._channel_parts * math.prod(rows)):
            part, *row = map(code.let, unravel(task, [self._channel_parts, *rows]))
            for x, count, edge in self._runs(code, columns):
                for vector in code.loop(minimum(vectors_per_part, full_vectors - part * vectors_per_part)):
                    self._run(
                        code, source, weights, (*row, x, part * vectors_per_part + vector), count, edge, self._lanes
                    )
                for _ in code.when(leftover_lanes > 0 and part >= self._channel_parts - 1):
                    self._run(code, source, weights, (*row, x, full_vectors), count, edge, leftover_lanes)

    def _runs(self, code: Writer, columns: Index) -> Iterator[tuple[Index, int, bool]]:
        """Emit the loops over an output row. Yield each run's first column, its length, and whether it is at an edge.

        Only a run at an edge can read padding or pass the end of the row, so the other runs need no bounds checks.
        """
        window = self.conv.window
        width = self.conv.input[-2]
        run_length = self._run_length

        def is_interior(x: Index) -> Expr | bool:
            """Return whether a full run that starts at column `x` reads no padding."""
            left = window.input_coord(-1, x, 0) >= 0
            right = window.input_coord(-1, x + run_length - 1, window.size[-1] - 1) < width
            return (left and right) if isinstance(left, bool) else tirx.all(left, right)

        if not isinstance(columns, int) or not isinstance(width, int):
            for run in code.loop(ceil_div(columns, run_length)):
                for interior in code.either(is_interior(run * run_length)):
                    yield run * run_length, run_length, not interior
            return
        for interior, group in itertools.groupby(range(0, columns, run_length), is_interior):
            starts = list(group)
            if interior:
                yield from ((starts[0] + run * run_length, run_length, False) for run in code.loop(len(starts)))
            else:
                yield from ((x, min(run_length, columns - x), True) for x in starts)

    def _run(
        self,
        code: Writer,
        source: Buffer,
        weights: Buffer,
        position: Sequence[Index],
        count: int,
        edge: bool,
        lanes: int,
    ) -> None:
        """Emit a run of `count` columns for a vector of `lanes` channels, including the epilogue.

        `position` holds the batch index, the spatial coordinates of the first column, and the index of the vector.
        """
        conv = self.conv
        window = self.conv.window
        n, *coords, x, vector = position
        *heights, window_width = window.size
        channels = conv.input[-1]
        sums = Sums(code, Tile(count, self._lanes), lanes)
        for window_row in code.loop(math.prod(heights)):
            row = [
                code.let(window.input_coord(axis, coords[axis], tap))
                for axis, tap in enumerate(unravel(window_row, heights))
            ]
            for _ in code.when(all_of([conv.inside(axis, coord) for axis, coord in enumerate(row)])):
                first_channel = vector * (self._lanes // conv.group_channels * self._depth)
                origin = code.let(ravel([n, *row, 0], conv.input[:-1]) * channels + first_channel)
                start = (vector * math.prod(heights) + window_row) * window_width
                # With several groups in a vector, the depth is unrolled, because a shuffle needs constant indices.
                for k in code.loop(self._depth) if conv.group_channels == self._lanes else range(self._depth):
                    for first_tap in range(0, window_width, self._taps):
                        taps = {
                            dx: code.let(code.load(weights, ((start + dx) * self._depth + k) * self._lanes, lanes))
                            for dx in range(first_tap, min(first_tap + self._taps, window_width))
                        }
                        for offset, readers in self._readers(count, list(taps)):
                            coord = x * window.strides[-1] + offset
                            for _ in code.when(not edge or conv.inside(-1, coord)):
                                value = code.let(self._inputs(code, source, origin + coord * channels, k, lanes))
                                for column, dx in readers:
                                    sums.add(column, 0, value * taps[dx])
        results = code.stack(count * self._lanes)
        sums.save(results, 0)
        for column in code.loop(minimum(count, conv.shape[-2] - x) if edge else count):
            pixel = ravel([n, *coords, x + column], conv.shape[:-1])
            conv.epilogue.finish_vector(code, pixel, vector * self._lanes, lanes, results, column * self._lanes)

    def _readers(self, count: int, taps: Sequence[int]) -> list[tuple[int, list[tuple[int, int]]]]:
        """Return the offset of each input column that a run reads, with the (output column, tap) pairs that read it."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for column, dx in itertools.product(range(count), taps):
            readers.setdefault(self.conv.window.input_coord(-1, column, dx), []).append((column, dx))
        return sorted(readers.items())

    def _inputs(self, code: Writer, source: Buffer, start: Index, k: Index, lanes: int) -> Expr:
        """Return a vector in which each lane holds input channel `k` of that lane's group."""
        group_channels = self.conv.group_channels
        depth = self._depth
        if group_channels == lanes:
            return code.splat(code.load(source, start + k, 1), lanes)
        groups = code.load(source, start, lanes // group_channels * depth)
        if group_channels == depth == 1:
            return groups
        # TVM's Shuffle cannot return more lanes than its inputs have in total, so the input is repeated.
        copies = [code.let(groups)] * ceil_div(group_channels, depth)
        return tirx.Shuffle(copies, [lane // group_channels * depth + k for lane in range(lanes)])
