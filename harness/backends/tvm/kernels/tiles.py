"""What the convolution kernels share: the convolution to compute, and the register tile of a matrix product."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from harness.backends.tvm.kernels.operators import Window
from harness.backends.tvm.kernels.writer import Buffer, Cpu, Expr, Index, Writer, divide, index, pieces, shape_of

LINE = 16  # floats in a cache line
# Each row of a tile may need its own pointer, and x86 has few registers for those.
_MOST_ROWS = 8


def spans(code: Writer, panel: Index, width: int, channels: Index) -> Iterator[tuple[Index, int]]:
    """The vectors that cover a panel up to the last channel: each one's offset and lanes."""
    lanes = code.cpu.lanes
    even = isinstance(channels, int) and channels % width == 0
    for whole in code.either(even or panel < divide(channels, width)[0]):
        if whole:  # as one wide vector, the steps of several activations interleave and hide each other's latency
            yield 0, width
        elif isinstance(channels, int):
            last, rest = channels % width, channels % lanes
            yield from ((offset, count) for offset, count in [(0, last - rest), (last - rest, rest)] if count)
        else:
            vectors, rest = map(code.let, divide(channels - panel * width, lanes))
            yield from ((vector * lanes, lanes) for vector in code.loop(vectors))
            yield from ((vectors * lanes + lane, 1) for lane in code.loop(rest))


@dataclass(frozen=True)
class Epilogue:
    """What is fused after a product. Pixels count on through the batch, and the buffers are flat."""

    result: Buffer
    residuals: Sequence[Buffer]
    value: Callable[[Index, Index, Expr], Expr]  # from the pixel, the channel and the sum
    channels: Index
    groups: int = 1

    def finish_vector(self, code: Writer, pixel: Index, first: Index, lanes: int, sums: Buffer, start: Index) -> None:
        """Store the results for these channels of a pixel, whose sums lie in `sums` from `start` on."""
        for lane in code.lanes(lanes):
            value = self.value(pixel, first + lane, code.load(sums, start + lane, 1))
            code.store(self.result, pixel * self.channels + first + lane, value)

    def finish(self, code: Writer, pixel: Index, panel: Index, width: int, sums: Buffer, start: Index) -> None:
        """Likewise for a whole panel. Each group starts a new one, so its last may reach beyond its channels."""
        members = self.channels // self.groups
        group, panel = divide(panel, pieces(members, width)) if self.groups > 1 else (0, panel)
        for offset, lanes in spans(code, panel, width, members):
            self.finish_vector(code, pixel, group * members + panel * width + offset, lanes, sums, start + offset)


@dataclass(frozen=True)
class Convolution:
    """An `operators.convolution`, with its buffers and what is fused after it."""

    sources: Sequence[Buffer]
    window: Window
    input: Sequence[Index]  # the first source's shape
    shape: Sequence[Index]
    epilogue: Epilogue

    @property
    def pixels(self) -> Index:
        return math.prod(self.shape[:-1])

    @property
    def channels(self) -> int:
        return int(self.shape[-1])

    @property
    def members(self) -> int:
        """The channels of one group's result."""
        return self.channels // self.window.groups

    @property
    def depths(self) -> list[int]:
        """The channels that one group reads of each source."""
        return [shape_of(source)[-1] // self.window.groups for source in self.sources]

    @property
    def operations(self) -> Index:
        return 2 * self.pixels * self.channels * sum(self.depths) * math.prod(self.window.size)

    def inside(self, axis: int, place: Index) -> Expr | bool:
        """Whether this place along an axis is in the input, and not in its padding."""
        side = self.input[1:-1][axis]
        if isinstance(place, int) and isinstance(side, int):
            return 0 <= place < side
        if isinstance(place, int):
            return False if place < 0 else side > place
        return tirx.all(place >= 0, place < side)


class Kernel(Protocol):
    """One way to compute a convolution."""

    conv: Convolution

    @property
    def packing(self) -> Hashable:
        """Kernels that agree in this pack the same weights alike."""

    @property
    def size(self) -> int:
        """Of the packed weights."""

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Weights of (*taps, depth, channels), flat and in the order in which the kernel reads them."""

    def write(self, code: Writer, weights: Buffer) -> None: ...


@dataclass(frozen=True)
class Tile:
    """The sums that stay in registers: `rows` pixels by `width` channels."""

    rows: int
    width: int

    def cycles(self, cpu: Cpu, pixels: int, channels: int) -> float:
        """For one step along the depth of a whole product, counting the work wasted at its edges."""
        vectors = self.width // cpu.lanes
        loads = vectors + self.rows
        # Two multiply-adds issue per cycle and each takes four, so fewer than eight in flight leave the units idle.
        step = max(self.rows * vectors, loads, 8) / 2 + loads / 8 + vectors / 4
        return float(pieces(pixels, self.rows) * pieces(channels, self.width) * step)


def candidates(cpu: Cpu) -> list[Tile]:
    return [
        Tile(rows, vectors * cpu.lanes)
        for vectors in range(1, 6)
        for rows in range(1, _MOST_ROWS + 1)
        if (rows + 1) * vectors + 1 <= cpu.registers
    ]


def panels(weights: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """(depth, channels) to (channels / width, depth, width), flat. Zeros fill the last panel."""
    whole = np.pad(weights, [(0, 0), (0, -weights.shape[1] % width)]) if weights.shape[1] % width else weights
    return whole.reshape(len(whole), -1, width).transpose(1, 0, 2).ravel()


class Sums:
    """A tile's sums, in registers. They start at zero. With `lanes`, only so many of each vector are used."""

    def __init__(self, code: Writer, tile: Tile, lanes: int | None = None) -> None:
        self._code, self._tile, zero = code, tile, code.splat(0, lanes)
        places = range(0, tile.rows * tile.width, code.cpu.lanes)
        self._registers = {place: code.stack(1, str(zero.ty.dtype)) for place in places}
        for register in self._registers.values():
            code.emit(tirx.BufferStore(register, zero, [index(0)]))

    def value(self, row: int, offset: int = 0) -> Expr:
        return self._code.load(self._registers[row * self._tile.width + offset], 0, 1)

    def add(self, row: int, offset: int, term: Expr) -> None:
        register = self._registers[row * self._tile.width + offset]
        self._code.emit(tirx.BufferStore(register, term + self.value(row, offset), [index(0)]))

    def multiply(self, scalars: Sequence[Expr], weights: Buffer, start: Index) -> None:
        """One step of a matrix product: each row's scalar times the weights from `start` on."""
        code = self._code
        vectors = {at: code.let(code.load(weights, start + at)) for at in range(0, self._tile.width, code.cpu.lanes)}
        for row, scalar in enumerate(scalars):
            spread = code.let(code.splat(scalar))
            for offset, vector in vectors.items():
                self.add(row, offset, spread * vector)

    def save(self, buffer: Buffer, start: Index, add: bool = False) -> None:
        code = self._code
        for place, register in self._registers.items():
            value = code.load(register, 0, 1)
            code.store(buffer, start + place, value + code.load(buffer, start + place) if add else value)


def fetch_ahead(code: Writer, buffer: Buffer, start: Index, step: Index, floats: int) -> None:
    """In step number `step` of a loop, prefetch that step's share of what lies from `start` on."""
    for offset in range(0, floats, LINE):
        code.prefetch(buffer, start + step * floats + offset)
