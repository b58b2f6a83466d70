"""Batched matrix products of two activations, as in attention.

Neither operand is constant, so each task packs a panel of the right operand at run time. It then multiplies with the
register tiles from `tiles`.
"""

import math
from collections.abc import Sequence

from harness.backends.tvm.kernels import operators, tiles
from harness.backends.tvm.kernels.tiles import Epilogue, Sums
from harness.backends.tvm.kernels.writer import (
    Buffer,
    Index,
    Writer,
    address,
    ceil_div,
    minimum,
    ravel,
    shape_of,
    unravel,
)


class Batched:
    """The kernel for `operators.batched_product`. Each task computes a panel of columns of a single matrix.

    If these tasks are few and do not divide evenly among the threads, each panel's rows are also split among the
    threads.
    """

    def __init__(self, code: Writer, left: Buffer, right: Buffer, shape: Sequence[Index], epilogue: Epilogue) -> None:
        self._left, self._right = left, right
        self._shape = shape
        self._epilogue = epilogue
        self._depth = code.shape(left)[-1]
        cpu = code.cpu
        *batch, rows, columns = map(code.planned_size, shape)
        self._tile = min(tiles.candidates(cpu), key=lambda tile: tile.cycles(cpu, rows, columns))
        tasks = math.prod(batch) * ceil_div(columns, self._tile.width)
        # Above eight tasks per thread, an uneven split idles a thread for less than an eighth of the time.
        self._row_parts = 1 if tasks % cpu.threads == 0 or tasks > 8 * cpu.threads else cpu.threads

    @property
    def operations(self) -> Index:
        """Return the number of floating-point operations in the product."""
        return 2 * math.prod(self._shape) * self._depth

    def write(self, code: Writer) -> None:
        *batch, rows, columns = self._shape
        tile = self._tile
        depth = self._depth
        left, right = code.flat(self._left), code.flat(self._right)
        tile_count = code.let(ceil_div(rows, tile.rows))
        panels = code.let(ceil_div(columns, tile.width))
        tiles_per_part = code.let(ceil_div(tile_count, self._row_parts))
        grid = [math.prod(batch), self._row_parts, panels]
        for task in code.parallel(math.prod(grid)):
            matrix, part, panel = map(code.let, unravel(task, grid))
            left_matrix, right_matrix = (
                code.let(_matrix_index(buffer, unravel(matrix, batch))) for buffer in (self._left, self._right)
            )
            packed = code.heap(depth * tile.width)
            results = code.stack(tile.rows * tile.width)
            self._pack(code, right, right_matrix * depth * columns + panel * tile.width, panel, packed)
            for tile_index in code.loop(minimum(tiles_per_part, tile_count - part * tiles_per_part)):
                first_row = code.let((part * tiles_per_part + tile_index) * tile.rows)
                sums = Sums(code, tile)
                starts = (left_matrix * rows + minimum(first_row + row, rows - 1) for row in range(tile.rows))
                left_rows = [code.view(address(left, start * depth)) for start in starts]
                for k in code.loop(depth):
                    sums.multiply([code.load(left_row, k, 1) for left_row in left_rows], packed, k * tile.width)
                sums.save(results, 0)
                for row in code.loop(minimum(tile.rows, rows - first_row)):
                    self._epilogue.finish(
                        code, matrix * rows + first_row + row, panel, tile.width, results, row * tile.width
                    )

    def _pack(self, code: Writer, right: Buffer, start: Index, panel: Index, packed: Buffer) -> None:
        """Copy a panel of the right operand into contiguous memory. Zeros pad the last panel to the tile's width."""
        columns = self._shape[-1]
        width = self._tile.width
        for k in code.loop(self._depth):
            code.store(packed, k * width, code.splat(0, width))
            for offset, lanes in tiles.spans(code, panel, width, columns):
                code.store(packed, k * width + offset, code.load(right, start + k * columns + offset, lanes))


def _matrix_index(operand: Buffer, batch_coords: Sequence[Index]) -> Index:
    """Return the index of the operand's matrix that is broadcast to these batch coordinates of the result."""
    batch = shape_of(operand)[:-2]
    return ravel(operators.broadcast_coords(batch, batch_coords), batch)
