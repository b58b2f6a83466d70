"""Products of two activations, as in attention: the register tiles of `tiles`, on a panel that each task packs."""

import math
from collections.abc import Sequence

from harness.backends.tvm.kernels import operators, tiles
from harness.backends.tvm.kernels.tiles import Epilogue, Sums
from harness.backends.tvm.kernels.writer import Buffer, Index, Writer, address, least, pieces, ravel, shape_of, unravel


class Batched:
    """A task is one panel of columns of one matrix, or a share of its rows if there are too few for the threads."""

    def __init__(self, code: Writer, left: Buffer, right: Buffer, shape: Sequence[Index], epilogue: Epilogue) -> None:
        self._left, self._right, self._shape, self._epilogue = left, right, shape, epilogue
        self._depth, cpu = code.shape(left)[-1], code.cpu
        *batch, rows, columns = map(code.usual, shape)
        self._tile = min(tiles.candidates(cpu), key=lambda tile: tile.cycles(cpu, rows, columns))
        tasks = math.prod(batch) * pieces(columns, self._tile.width)
        self._shares = 1 if tasks % cpu.threads == 0 or tasks > 8 * cpu.threads else cpu.threads

    @property
    def operations(self) -> Index:
        return 2 * math.prod(self._shape) * self._depth

    def write(self, code: Writer) -> None:
        (*batch, rows, columns), tile, depth = self._shape, self._tile, self._depth
        left, right = code.flat(self._left), code.flat(self._right)
        count, panels = code.let(pieces(rows, tile.rows)), code.let(pieces(columns, tile.width))
        share, grid = code.let(pieces(count, self._shares)), [math.prod(batch), self._shares, panels]
        for task in code.parallel(math.prod(grid)):
            matrix, part, panel = map(code.let, unravel(task, grid))
            one, other = (code.let(_number(buffer, unravel(matrix, batch))) for buffer in (self._left, self._right))
            packed, results = code.heap(depth * tile.width), code.stack(tile.rows * tile.width)
            self._pack(code, right, other * depth * columns + panel * tile.width, panel, packed)
            for member in code.loop(least(share, count - part * share)):
                first, sums = code.let((part * share + member) * tile.rows), Sums(code, tile)
                starts = (one * rows + least(first + row, rows - 1) for row in range(tile.rows))
                lines = [code.view(address(left, start * depth)) for start in starts]
                for k in code.loop(depth):
                    sums.multiply([code.load(line, k, 1) for line in lines], packed, k * tile.width)
                sums.save(results, 0)
                for row in code.loop(least(tile.rows, rows - first)):
                    self._epilogue.finish(
                        code, matrix * rows + first + row, panel, tile.width, results, row * tile.width
                    )

    def _pack(self, code: Writer, right: Buffer, start: Index, panel: Index, packed: Buffer) -> None:
        """Zeros fill the last panel."""
        columns, width = self._shape[-1], self._tile.width
        for k in code.loop(self._depth):
            code.store(packed, k * width, code.splat(0, width))
            for offset, lanes in tiles.spans(code, panel, width, columns):
                code.store(packed, k * width + offset, code.load(right, start + k * columns + offset, lanes))


def _number(operand: Buffer, places: Sequence[Index]) -> Index:
    """Which of an operand's matrices goes into the result's at these places."""
    batch = shape_of(operand)[:-2]
    return ravel(operators.broadcast_places(batch, places), batch)
