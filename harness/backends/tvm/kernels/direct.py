"""Direct convolution as an implicit GEMM, which also serves for products with a constant matrix.

The register tiles read the input in place through a pointer per pixel, so the kernel needs neither an im2col buffer nor
a padded copy. For a tap in the padding, the pointer leads to a row of zeros.

Two levels of blocking keep the operands in the L2 cache. The tiles are grouped into "blocks" of consecutive pixels, and
the reduction is cut into "passes". All tiles of a block run a pass before the next pass starts, and so reuse the
weights of that pass.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from harness.backends.tvm.kernels import tiles
from harness.backends.tvm.kernels.tiles import Convolution, Sums
from harness.backends.tvm.kernels.writer import (
    Buffer,
    Index,
    Writer,
    address,
    ceil_div,
    divide,
    largest_divisor,
    minimum,
    ravel,
    select_pointer,
    unravel,
)

# The fraction of the L2 cache that the weights of a pass may fill.
_PASS_CACHE_SHARE = 1 / 16
# Weights that fill at most this fraction of the L2 cache are assumed to stay cached while the input streams through.
_RESIDENT_CACHE_SHARE = 1 / 4
# The fraction of the L2 cache that the input of a block may fill. That input stays cached while larger weights stream
# through.
_BLOCK_CACHE_SHARE = 1 / 4
# The range for the planned number of tiles in a block. More tiles reuse the weights more often, but need more stack for
# their partial sums. A block can end up smaller so that every thread has work.
_MIN_BLOCK_TILES, _MAX_BLOCK_TILES = 8, 24


@dataclass(frozen=True)
class _Sweep:
    """The reduction over a single source, and its division into passes.

    The reduction has `taps` taps of `depth` contiguous floats each. A pass covers `pass_taps` taps by `pass_depth`
    floats.
    """

    taps: int
    depth: int
    pass_taps: int
    pass_depth: int

    @property
    def passes(self) -> int:
        return self.taps // self.pass_taps * (self.depth // self.pass_depth)


@dataclass(frozen=True)
class _TilePosition:
    """A tile's position: its first pixel, its panel of output channels, and its index within its block."""

    first_pixel: Index
    panel: Index
    tile_index: Index


class Direct:
    """The direct convolution kernel. Each task computes a block of pixels for a single panel of output channels."""

    def __init__(self, code: Writer, conv: Convolution) -> None:
        self.conv = conv
        window = conv.window
        cpu = code.cpu
        pixels = code.planned_size(conv.pixels)
        self._tile = tile = min(tiles.candidates(cpu), key=lambda tile: tile.cycles(cpu, pixels, conv.group_channels))
        self._panels = window.groups * ceil_div(conv.group_channels, tile.width)
        # Without padding, dilation or groups, the taps in a row of the window read contiguous memory. They are then
        # merged into a single tap of greater depth.
        separate_taps = window.pointwise or window.groups > 1 or window.dilation[-1] > 1 or any(window.pads(-1))
        self._merged_taps = 1 if separate_taps else window.size[-1]
        self._sweeps = [self._sweep(depth, int(_PASS_CACHE_SHARE * cpu.cache) // tile.width) for depth in conv.depths]
        self._steps = sum(sweep.taps * sweep.depth for sweep in self._sweeps)  # length of the whole reduction
        self._single_pass = sum(sweep.passes for sweep in self._sweeps) == 1

        weight_floats = self._steps * conv.channels
        tile_count = ceil_div(pixels, tile.rows)
        # Each output pixel reads this many input floats that its neighbours have not already read.
        floats_per_pixel = window.groups * sum(conv.depths) * min(math.prod(window.size), math.prod(window.strides))
        resident = weight_floats <= _RESIDENT_CACHE_SHARE * cpu.cache
        tiles_that_fit = 0 if resident else int(_BLOCK_CACHE_SHARE * cpu.cache) // (floats_per_pixel * tile.rows)
        blocks = ceil_div(tile_count, min(max(tiles_that_fit, _MIN_BLOCK_TILES), _MAX_BLOCK_TILES))
        # Prefetch the weights a pass ahead if they do not stay cached, or if too few tiles reuse them to amortise the
        # first cache misses.
        self._prefetches_weights = not resident or tile_count < _MIN_BLOCK_TILES**2
        # Split the larger operand among the threads, because every thread must read all of the other operand. Splitting
        # the weights means splitting by panel, and splitting the input means splitting by block.
        self._by_panel = weight_floats > pixels * floats_per_pixel and self._panels % cpu.threads == 0
        if not self._by_panel and (blocks > 1 or self._panels % cpu.threads):
            blocks = ceil_div(blocks, cpu.threads) * cpu.threads
        self._block_tiles = ceil_div(tile_count, blocks)

    def _sweep(self, channels: int, limit: int) -> _Sweep:
        """Divide the reduction over a source with `channels` channels into equal passes of about `limit` steps."""
        taps = math.prod(self.conv.window.size) // self._merged_taps
        depth = channels * self._merged_taps
        pass_depth = largest_divisor(depth, limit)
        # A depth with no large divisor, such as a prime, stays whole rather than being cut into tiny passes.
        pass_depth = pass_depth if pass_depth > limit // 4 else depth
        return _Sweep(taps, depth, largest_divisor(taps, limit // depth), pass_depth)

    @property
    def packing(self) -> Hashable:
        return Direct, self._tile.width, self._merged_taps, self.conv.window.groups, *self.conv.depths

    @property
    def size(self) -> int:
        return int(self._panels * self._steps * self._tile.width + max(sweep.depth for sweep in self._sweeps))

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Pack the weights into panels, each ordered by source, and append the zeros that padding taps read."""
        parts = np.split(weights, list(itertools.accumulate(self.conv.depths[:-1])), axis=-2)
        matrix = np.concatenate([part.reshape(-1, self.conv.channels) for part in parts])
        panels = [tiles.panels(part, self._tile.width) for part in np.split(matrix, self.conv.window.groups, axis=1)]
        return np.concatenate([*panels, np.zeros(self.size - sum(map(len, panels)), np.float32)])

    def write(self, code: Writer, weights: Buffer) -> None:
        tile = self._tile
        tile_count = code.let(ceil_div(self.conv.pixels, self._tile.rows))
        blocks = code.let(ceil_div(tile_count, self._block_tiles))
        sources = [code.flat(source) for source in self.conv.sources]
        for task in code.parallel(blocks * self._panels):
            if self._by_panel:
                share = self._panels // code.cpu.threads
                thread, block, panel = unravel(task, [code.cpu.threads, blocks, share])
                panel = thread * share + panel
            else:
                block, panel = unravel(task, [blocks, self._panels])
            block, panel = code.let(block), code.let(panel)
            partial_sums = code.stack((1 if self._single_pass else self._block_tiles) * tile.rows * tile.width)
            start = panel * self._steps * tile.width
            for source, sweep in zip(sources, self._sweeps, strict=True):
                for pass_index in code.loop(sweep.passes):
                    for tile_index in code.loop(minimum(self._block_tiles, tile_count - block * self._block_tiles)):
                        first_pixel = code.let((block * self._block_tiles + tile_index) * tile.rows)
                        position = _TilePosition(first_pixel, panel, tile_index)
                        sums = self._pass(code, sweep, source, pass_index, position, weights, start)
                        slot = 0 if self._single_pass else tile_index * tile.rows * tile.width
                        for is_first_pass in code.either(sweep is self._sweeps[0] and pass_index < 1):
                            sums.save(partial_sums, slot, add=not is_first_pass)
                        for _ in code.when(sweep is self._sweeps[-1] and pass_index >= sweep.passes - 1):
                            self._finish(code, first_pixel, panel, partial_sums, slot)
                start = start + sweep.taps * sweep.depth * tile.width

    def _tile_start(self, first_pixel: Index) -> Index:
        """Return the pixel at which a tile really starts, which is normally `first_pixel`.

        A partial last tile is shifted back to end at the last pixel, if the pixel count is fixed and large enough. Its
        rows then keep a constant stride and need no clamping.
        """
        pixels = self.conv.pixels
        rows = self._tile.rows
        if isinstance(pixels, int) and pixels % rows and pixels > rows:
            return minimum(first_pixel, pixels - rows)
        return first_pixel

    def _finish(self, code: Writer, first_pixel: Index, panel: Index, partial_sums: Buffer, slot: Index) -> None:
        """Apply the epilogue to a finished tile, whose sums begin at `partial_sums[slot]`."""
        tile = self._tile
        pixels = self.conv.pixels
        all_tiles_full = isinstance(pixels, int) and pixels % tile.rows == 0
        for row in code.loop(tile.rows if all_tiles_full else minimum(tile.rows, pixels - first_pixel)):
            start = slot + (first_pixel - self._tile_start(first_pixel) + row) * tile.width
            self.conv.epilogue.finish(code, first_pixel + row, panel, tile.width, partial_sums, start)

    def _pass(
        self,
        code: Writer,
        sweep: _Sweep,
        source: Buffer,
        pass_index: Index,
        position: _TilePosition,
        weights: Buffer,
        start: Index,
    ) -> Sums:
        """Emit a pass of the reduction for a single tile, and return the tile's accumulators.

        `start` is the offset of the sweep's weights for this panel.
        """
        conv = self.conv
        tile = self._tile
        steps = sweep.pass_taps * sweep.pass_depth
        start = code.let(start + pass_index * steps * tile.width)
        tap_chunk, depth_chunk = unravel(pass_index, [sweep.taps // sweep.pass_taps, sweep.depth // sweep.pass_depth])
        groups = conv.window.groups
        offset = depth_chunk * sweep.pass_depth
        if groups > 1:
            offset = code.let(offset + divide(position.panel, self._panels // groups)[0] * sweep.depth)
        base = code.let(self._tile_start(position.first_pixel))
        fills_tile = isinstance(conv.pixels, int) and conv.pixels >= tile.rows
        pixels = [base + row if fills_tile else minimum(base + row, conv.pixels - 1) for row in range(tile.rows)]
        pixel_coords = (
            [] if conv.window.pointwise else [[*map(code.let, unravel(pixel, conv.shape[:-1]))] for pixel in pixels]
        )
        sums = Sums(code, tile)
        for tap in code.loop(sweep.pass_taps):
            if conv.window.pointwise:
                rows = [code.view(address(source, pixel * groups * sweep.depth + offset)) for pixel in pixels]
            else:
                tap_number = tap_chunk * sweep.pass_taps + tap
                rows = [
                    self._input_row(code, sweep, source, coords, tap_number, offset, weights) for coords in pixel_coords
                ]
            for k in self._along_depth(code, sweep, position):
                step = tap * sweep.pass_depth + k
                if self._prefetches_weights and self._block_tiles > 1:
                    # Each tile of the block prefetches an equal share of the next pass's weights.
                    share = ceil_div(tile.width, self._block_tiles)
                    next_pass = start + steps * tile.width
                    tiles.prefetch_step(code, weights, next_pass, position.tile_index * steps + step, share)
                sums.multiply([code.load(row, k, 1) for row in rows], weights, start + step * tile.width)
        return sums

    def _along_depth(self, code: Writer, sweep: _Sweep, position: _TilePosition) -> Iterator[Index]:
        """Emit the loop over the depth of a pass, and yield its index.

        A single-pass pointwise product with a residual would stall on cache misses in its epilogue. Its loop is
        therefore cut into at most eight chunks, and each chunk prefetches some of the tile's rows of the residuals and
        the result.
        """
        conv = self.conv
        tile = self._tile
        prefetches = conv.epilogue.residuals and self._single_pass and conv.window.pointwise and conv.window.groups == 1
        chunks = largest_divisor(sweep.pass_depth, 8) if prefetches else 1
        rows = ceil_div(tile.rows, chunks)
        length = sweep.pass_depth // chunks
        for chunk in code.loop(chunks):
            for row, buffer in itertools.product(range(rows), (conv.epilogue.result, *conv.epilogue.residuals)):
                if prefetches:
                    pixel = position.first_pixel + minimum(chunk * rows + row, tile.rows - 1)
                    tiles.prefetch_step(code, buffer, pixel * conv.channels, position.panel, tile.width)
            yield from (chunk * length + k for k in code.loop(length))

    def _input_row(
        self,
        code: Writer,
        sweep: _Sweep,
        source: Buffer,
        pixel_coords: list[Index],
        tap: Index,
        offset: Index,
        weights: Buffer,
    ) -> Buffer:
        """Return a view of the input that a tap of an output pixel reads, or of zeros for a tap in the padding."""
        window = self.conv.window
        depth = self.conv.window.groups * sweep.depth // self._merged_taps
        taps = unravel(tap, [*window.size[:-1], window.size[-1] // self._merged_taps])
        input_coords = [
            window.input_coord(axis, pixel_coords[1 + axis], axis_tap) for axis, axis_tap in enumerate(taps)
        ]
        pointer = address(source, ravel([pixel_coords[0], *input_coords], self.conv.input[:-1]) * depth + offset)
        checks = [self.conv.inside(axis, coord) for axis, coord in enumerate(input_coords) if any(window.pads(axis))]
        zeros = address(weights, self._panels * self._steps * self._tile.width)
        return code.view(select_pointer(tirx.all(*checks), pointer, zeros) if checks else pointer)
