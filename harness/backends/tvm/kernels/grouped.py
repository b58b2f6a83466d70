"""Depthwise convolutions and narrow groups: a run of columns for one vector of channels, which holds whole groups.

Each input of a row is loaded once for all its taps.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from harness.backends.tvm.kernels import tiles
from harness.backends.tvm.kernels.tiles import Convolution, Sums, Tile
from harness.backends.tvm.kernels.writer import Buffer, Cpu, Expr, Index, Writer, every, least, pieces, ravel, unravel

_MOST_COLUMNS = 14  # longer runs are no faster, and take longer to compile
_MOST_TAPS = 7  # whose weights are in registers at a time
_MOST_UNROLLED = 128  # steps along a row of the window and the depth


def suits(cpu: Cpu, conv: Convolution) -> bool:
    """Wider groups fill the tiles of `Direct`."""
    if conv.window.groups == 1 or cpu.lanes % conv.members or conv.depths[0] > 2 * conv.members:
        return False
    return conv.depths[0] * conv.window.size[-1] <= _MOST_UNROLLED


class Grouped:
    def __init__(self, code: Writer, conv: Convolution) -> None:
        self.conv, self._lanes, self._depth = conv, code.cpu.lanes, conv.depths[0]
        columns, self._taps = code.usual(conv.shape[-2]), min(conv.window.size[-1], _MOST_TAPS)
        self._columns = pieces(columns, pieces(columns, min(code.cpu.registers - self._taps - 2, _MOST_COLUMNS)))
        rows = code.usual(math.prod(conv.shape[:-2]))
        self._vectors = pieces(conv.channels, self._lanes)
        # Threads take whole rows, as they did in the kernel before, unless there are too few to share out evenly.
        self._shares = 1 if rows % code.cpu.threads == 0 or rows > 8 * code.cpu.threads else code.cpu.threads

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
        source, share = code.flat(self.conv.sources[0]), pieces(self._vectors, self._shares)
        whole, rest = divmod(self.conv.channels, self._lanes)
        for task in code.parallel(self._shares * math.prod(rows)):
            part, *row = map(code.let, unravel(task, [self._shares, *rows]))
            for x, count, edge in self._runs(code, columns):
                for vector in code.loop(least(share, whole - part * share)):
                    self._run(code, source, weights, (*row, x, part * share + vector), count, edge, self._lanes)
                for _ in code.when(rest > 0 and part >= self._shares - 1):
                    self._run(code, source, weights, (*row, x, whole), count, edge, rest)

    def _runs(self, code: Writer, columns: Index) -> Iterator[tuple[Index, int, bool]]:
        """Each run's first column and length, and whether it may reach into the padding."""
        window, width, step = self.conv.window, self.conv.input[-2], self._columns

        def clear(x: Index) -> Expr | bool:
            left, right = window.reach(-1, x, 0) >= 0, window.reach(-1, x + step - 1, window.size[-1] - 1) < width
            return (left and right) if isinstance(left, bool) else tirx.all(left, right)

        if not isinstance(columns, int) or not isinstance(width, int):
            for run in code.loop(pieces(columns, step)):
                for inner in code.either(clear(run * step)):
                    yield run * step, step, not inner
            return
        for inner, group in itertools.groupby(range(0, columns, step), clear):
            starts = list(group)
            if inner:
                yield from ((starts[0] + run * step, step, False) for run in code.loop(len(starts)))
            else:
                yield from ((x, min(step, columns - x), True) for x in starts)

    def _run(
        self, code: Writer, source: Buffer, weights: Buffer, at: Sequence[Index], count: int, edge: bool, lanes: int
    ) -> None:
        conv, window, (n, *places, x, vector) = self.conv, self.conv.window, at
        (*heights, length), channels = window.size, conv.input[-1]
        sums = Sums(code, Tile(count, self._lanes), lanes)
        for line in code.loop(math.prod(heights)):
            row = [code.let(window.reach(a, places[a], tap)) for a, tap in enumerate(unravel(line, heights))]
            for _ in code.when(every([conv.inside(axis, place) for axis, place in enumerate(row)])):
                first = vector * (self._lanes // conv.members * self._depth)
                origin = code.let(ravel([n, *row, 0], conv.input[:-1]) * channels + first)
                start = (vector * math.prod(heights) + line) * length
                for k in code.loop(self._depth) if conv.members == self._lanes else range(self._depth):
                    for part in range(0, length, self._taps):
                        taps = {
                            dx: code.let(code.load(weights, ((start + dx) * self._depth + k) * self._lanes, lanes))
                            for dx in range(part, min(part + self._taps, length))
                        }
                        for offset, readers in self._readers(count, list(taps)):
                            place = x * window.strides[-1] + offset
                            for _ in code.when(not edge or conv.inside(-1, place)):
                                value = code.let(self._inputs(code, source, origin + place * channels, k, lanes))
                                for column, dx in readers:
                                    sums.add(column, 0, value * taps[dx])
        results = code.stack(count * self._lanes)
        sums.save(results, 0)
        for column in code.loop(least(count, conv.shape[-2] - x) if edge else count):
            pixel = ravel([n, *places, x + column], conv.shape[:-1])
            conv.epilogue.finish_vector(code, pixel, vector * self._lanes, lanes, results, column * self._lanes)

    def _readers(self, count: int, taps: Sequence[int]) -> list[tuple[int, list[tuple[int, int]]]]:
        """Each input column that a run reads through these taps, with the pairs of column and tap that read it."""
        readers: dict[int, list[tuple[int, int]]] = {}
        for column, dx in itertools.product(range(count), taps):
            readers.setdefault(self.conv.window.reach(-1, column, dx), []).append((column, dx))
        return sorted(readers.items())

    def _inputs(self, code: Writer, source: Buffer, start: Index, k: Index, lanes: int) -> Expr:
        """In each lane, input number `k` of that lane's group."""
        members, depth = self.conv.members, self._depth
        if members == lanes:
            return code.splat(code.load(source, start + k, 1), lanes)
        groups = code.load(source, start, lanes // members * depth)
        if members == depth == 1:
            return groups
        copies = [code.let(groups)] * pieces(members, depth)  # TVM's shuffle gives no more lanes than it takes
        return tirx.Shuffle(copies, [lane // members * depth + k for lane in range(lanes)])
