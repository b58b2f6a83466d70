"""A convolution or matrix product as register tiles that read the input where it lies, with no padded copy."""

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
    divide,
    largest_divisor,
    least,
    pick,
    pieces,
    ravel,
    unravel,
)

# Shares of the second-level cache. The weights of one pass, which every tile of a block then finds there:
_PASS = 1 / 16
# Weights up to this size stay there beside the pixels that pass through it.
_RESIDENT = 1 / 4
# The input of one block, which stays there while larger weights pass through it.
_BLOCK = 1 / 4
_FEWEST_TILES, _MOST_TILES = 8, 24  # in a block


@dataclass(frozen=True)
class _Sweep:
    """The reduction over one source: `taps` runs of `depth` floats, cut into passes of `pass_taps` by `pass_depth`."""

    taps: int
    depth: int
    pass_taps: int
    pass_depth: int

    @property
    def passes(self) -> int:
        return self.taps // self.pass_taps * (self.depth // self.pass_depth)


@dataclass(frozen=True)
class _Place:
    """A tile's first pixel, its panel of channels, and its number in its block."""

    first: Index
    panel: Index
    member: Index


class Direct:
    """A task is one block of pixels by one panel of channels."""

    def __init__(self, code: Writer, conv: Convolution) -> None:
        self.conv, window, cpu = conv, conv.window, code.cpu
        pixels = code.usual(conv.pixels)
        self._tile = tile = min(tiles.candidates(cpu), key=lambda tile: tile.cycles(cpu, pixels, conv.members))
        self._panels = window.groups * pieces(conv.members, tile.width)
        # Where nothing comes between the taps of a row, they are one long run.
        gaps = window.pointwise or window.groups > 1 or window.dilation[-1] > 1 or any(window.pads(-1))
        self._run = 1 if gaps else window.size[-1]
        self._sweeps = [self._sweep(depth, int(_PASS * cpu.cache) // tile.width) for depth in conv.depths]
        self._steps = sum(sweep.taps * sweep.depth for sweep in self._sweeps)
        self._single_pass = sum(sweep.passes for sweep in self._sweeps) == 1

        weights, count = self._steps * conv.channels, pieces(pixels, tile.rows)
        # The new floats for each pixel.
        read = window.groups * sum(conv.depths) * min(math.prod(window.size), math.prod(window.strides))
        resident = weights <= _RESIDENT * cpu.cache
        fitting = 0 if resident else int(_BLOCK * cpu.cache) // (read * tile.rows)
        blocks = pieces(count, min(max(fitting, _FEWEST_TILES), _MOST_TILES))
        # Weights that the tiles soon use up, or cannot keep in the cache, are prefetched one pass ahead.
        self._streams = not resident or count < _FEWEST_TILES**2
        # The threads share out whichever is larger, weights or input, and each reads all of the other.
        self._by_panel = weights > pixels * read and self._panels % cpu.threads == 0
        if not self._by_panel and (blocks > 1 or self._panels % cpu.threads):
            blocks = pieces(blocks, cpu.threads) * cpu.threads
        self._block = pieces(count, blocks)

    def _sweep(self, channels: int, limit: int) -> _Sweep:
        taps, depth = math.prod(self.conv.window.size) // self._run, channels * self._run
        part = largest_divisor(depth, limit)
        part = part if part > limit // 4 else depth
        return _Sweep(taps, depth, largest_divisor(taps, limit // depth), part)

    @property
    def packing(self) -> Hashable:
        return Direct, self._tile.width, self._run, self.conv.window.groups, *self.conv.depths

    @property
    def size(self) -> int:
        return int(self._panels * self._steps * self._tile.width + max(sweep.depth for sweep in self._sweeps))

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Source by source in each panel. Then come zeros, which a tap in the padding reads in place of a pixel."""
        parts = np.split(weights, list(itertools.accumulate(self.conv.depths[:-1])), axis=-2)
        matrix = np.concatenate([part.reshape(-1, self.conv.channels) for part in parts])
        panels = [tiles.panels(part, self._tile.width) for part in np.split(matrix, self.conv.window.groups, axis=1)]
        return np.concatenate([*panels, np.zeros(self.size - sum(map(len, panels)), np.float32)])

    def write(self, code: Writer, weights: Buffer) -> None:
        tile, count = self._tile, code.let(pieces(self.conv.pixels, self._tile.rows))
        blocks = code.let(pieces(count, self._block))
        sources = [code.flat(source) for source in self.conv.sources]
        for task in code.parallel(blocks * self._panels):
            if self._by_panel:
                share = self._panels // code.cpu.threads
                thread, block, panel = unravel(task, [code.cpu.threads, blocks, share])
                panel = thread * share + panel
            else:
                block, panel = unravel(task, [blocks, self._panels])
            block, panel = code.let(block), code.let(panel)
            partial = code.stack((1 if self._single_pass else self._block) * tile.rows * tile.width)
            start = panel * self._steps * tile.width
            for source, sweep in zip(sources, self._sweeps, strict=True):
                for turn in code.loop(sweep.passes):
                    for member in code.loop(least(self._block, count - block * self._block)):
                        first = code.let((block * self._block + member) * tile.rows)
                        sums = self._pass(code, sweep, source, turn, _Place(first, panel, member), weights, start)
                        slot = 0 if self._single_pass else member * tile.rows * tile.width
                        for fresh in code.either(sweep is self._sweeps[0] and turn < 1):
                            sums.save(partial, slot, add=not fresh)
                        for _ in code.when(sweep is self._sweeps[-1] and turn >= sweep.passes - 1):
                            self._finish(code, first, panel, partial, slot)
                start = start + sweep.taps * sweep.depth * tile.width

    def _base(self, first: Index) -> Index:
        """Where a tile really starts. The last one steps back, if it can, so that its rows stay evenly apart."""
        pixels, rows = self.conv.pixels, self._tile.rows
        return least(first, pixels - rows) if isinstance(pixels, int) and pixels % rows and pixels > rows else first

    def _finish(self, code: Writer, first: Index, panel: Index, partial: Buffer, slot: Index) -> None:
        tile, pixels = self._tile, self.conv.pixels
        even = isinstance(pixels, int) and pixels % tile.rows == 0
        for row in code.loop(tile.rows if even else least(tile.rows, pixels - first)):
            place = slot + (first - self._base(first) + row) * tile.width
            self.conv.epilogue.finish(code, first + row, panel, tile.width, partial, place)

    def _pass(
        self, code: Writer, sweep: _Sweep, source: Buffer, turn: Index, place: _Place, weights: Buffer, start: Index
    ) -> Sums:
        conv, tile = self.conv, self._tile
        steps = sweep.pass_taps * sweep.pass_depth
        start = code.let(start + turn * steps * tile.width)
        batch, part = unravel(turn, [sweep.taps // sweep.pass_taps, sweep.depth // sweep.pass_depth])
        groups, offset = conv.window.groups, part * sweep.pass_depth
        if groups > 1:
            offset = code.let(offset + divide(place.panel, self._panels // groups)[0] * sweep.depth)
        base = code.let(self._base(place.first))
        fits = isinstance(conv.pixels, int) and conv.pixels >= tile.rows
        pixels = [base + row if fits else least(base + row, conv.pixels - 1) for row in range(tile.rows)]
        places = [] if conv.window.pointwise else [[*map(code.let, unravel(p, conv.shape[:-1]))] for p in pixels]
        sums = Sums(code, tile)
        for tap in code.loop(sweep.pass_taps):
            if conv.window.pointwise:
                rows = [code.view(address(source, pixel * groups * sweep.depth + offset)) for pixel in pixels]
            else:
                tap_number = batch * sweep.pass_taps + tap
                rows = [self._row(code, sweep, source, at, tap_number, offset, weights) for at in places]
            for k in self._along_depth(code, sweep, place):
                step = tap * sweep.pass_depth + k
                if self._streams and self._block > 1:
                    share = pieces(tile.width, self._block)
                    tiles.fetch_ahead(code, weights, start + steps * tile.width, place.member * steps + step, share)
                sums.multiply([code.load(row, k, 1) for row in rows], weights, start + step * tile.width)
        return sums

    def _along_depth(self, code: Writer, sweep: _Sweep, place: _Place) -> Iterator[Index]:
        """A shallow product with a residual would wait for memory in its epilogue, so it fetches that on the way."""
        conv, tile = self.conv, self._tile
        fetches = conv.epilogue.residuals and self._single_pass and conv.window.pointwise and conv.window.groups == 1
        stretches = largest_divisor(sweep.pass_depth, 8) if fetches else 1
        rows, length = pieces(tile.rows, stretches), sweep.pass_depth // stretches
        for stretch in code.loop(stretches):
            for row, buffer in itertools.product(range(rows), (conv.epilogue.result, *conv.epilogue.residuals)):
                if fetches:
                    pixel = place.first + least(stretch * rows + row, tile.rows - 1)
                    tiles.fetch_ahead(code, buffer, pixel * conv.channels, place.panel, tile.width)
            yield from (stretch * length + k for k in code.loop(length))

    def _row(
        self, code: Writer, sweep: _Sweep, source: Buffer, at: list[Index], tap: Index, offset: Index, weights: Buffer
    ) -> Buffer:
        """What one tap of one output pixel reads."""
        window, depth = self.conv.window, self.conv.window.groups * sweep.depth // self._run
        taps = unravel(tap, [*window.size[:-1], window.size[-1] // self._run])
        places = [window.reach(axis, at[1 + axis], one) for axis, one in enumerate(taps)]
        pointer = address(source, ravel([at[0], *places], self.conv.input[:-1]) * depth + offset)
        checks = [self.conv.inside(axis, place) for axis, place in enumerate(places) if any(window.pads(axis))]
        zeros = address(weights, self._panels * self._steps * self._tile.width)
        return code.view(pick(tirx.all(*checks), pointer, zeros) if checks else pointer)
