"""The shared parts of the product kernels: register tiles, weight panels, epilogues and a convolution's description."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from tvm import tirx

from harness.backends.tvm.kernels.operators import Window
from harness.backends.tvm.kernels.writer import Buffer, Cpu, Expr, Index, Writer, ceil_div, divide, index, shape_of

LINE_FLOATS = 16  # floats in a cache line
# The most rows in a tile. Each row may need its own pointer, and x86 has only 16 general-purpose registers.
_MAX_ROWS = 8


def spans(code: Writer, panel: Index, width: int, channels: Index) -> Iterator[tuple[Index, int]]:
    """Emit the control flow that covers a panel's channels with vectors, and yield each vector's offset and lane count.

    The last panel may be narrower than `width`, and its vectors stop at the last channel.
    """
    lanes = code.cpu.lanes
    all_panels_full = isinstance(channels, int) and channels % width == 0
    for is_full in code.either(all_panels_full or panel < divide(channels, width)[0]):
        # Treat a full panel as a single wide vector. The instructions for its hardware vectors then interleave, which
        # hides the latency of the activation function.
        if is_full:
            yield 0, width
        elif isinstance(channels, int):
            last_width = channels % width
            rest = channels % lanes
            yield from (
                (offset, count) for offset, count in [(0, last_width - rest), (last_width - rest, rest)] if count
            )
        else:
            vectors, rest = map(code.let, divide(channels - panel * width, lanes))
            yield from ((vector * lanes, lanes) for vector in code.loop(vectors))
            yield from ((vectors * lanes + lane, 1) for lane in code.loop(rest))


@dataclass(frozen=True)
class Epilogue:
    """The elementwise operators that are fused after a product, such as a bias, a residual and an activation.

    The buffers are flat, and pixels are numbered consecutively across the whole batch.
    """

    result: Buffer
    residuals: Sequence[Buffer]  # further inputs that have the result's shape
    value: Callable[[Index, Index, Expr], Expr]  # maps (pixel, channel, sum) to the value to store
    channels: Index
    groups: int = 1

    def finish_vector(
        self, code: Writer, pixel: Index, first_channel: Index, lanes: int, sums: Buffer, start: Index
    ) -> None:
        """Apply the epilogue to `lanes` channels of a pixel and store the results. The sums begin at `sums[start]`."""
        for lane in code.lanes(lanes):
            value = self.value(pixel, first_channel + lane, code.load(sums, start + lane, 1))
            code.store(self.result, pixel * self.channels + first_channel + lane, value)

    def finish(self, code: Writer, pixel: Index, panel: Index, width: int, sums: Buffer, start: Index) -> None:
        """Apply the epilogue to a panel of a pixel and store the results. The sums begin at `sums[start]`.

        Each group of a grouped convolution starts a new panel, so the last panel of every group may be partly empty.
        """
        group_channels = self.channels // self.groups
        group, panel = divide(panel, ceil_div(group_channels, width)) if self.groups > 1 else (0, panel)
        for offset, lanes in spans(code, panel, width, group_channels):
            self.finish_vector(
                code, pixel, group * group_channels + panel * width + offset, lanes, sums, start + offset
            )


@dataclass(frozen=True)
class Convolution:
    """A call of `operators.convolution`, with its channels-last buffers and its epilogue."""

    sources: Sequence[Buffer]  # the inputs, which are read as if concatenated along their channels
    window: Window
    input: Sequence[Index]  # the first source's shape
    shape: Sequence[Index]  # the result's shape
    epilogue: Epilogue

    @property
    def pixels(self) -> Index:
        return math.prod(self.shape[:-1])

    @property
    def channels(self) -> int:
        return int(self.shape[-1])

    @property
    def group_channels(self) -> int:
        """Return the number of output channels in each group."""
        return self.channels // self.window.groups

    @property
    def depths(self) -> list[int]:
        """Return, for each source, the number of input channels that a group reads."""
        return [shape_of(source)[-1] // self.window.groups for source in self.sources]

    @property
    def operations(self) -> Index:
        """Return the number of floating-point operations that a direct convolution needs."""
        return 2 * self.pixels * self.channels * sum(self.depths) * math.prod(self.window.size)

    def inside(self, axis: int, coord: Index) -> Expr | bool:
        """Return whether a coordinate along a spatial axis lies in the input rather than in the padding."""
        length = self.input[1:-1][axis]
        if isinstance(coord, int) and isinstance(length, int):
            return 0 <= coord < length
        if isinstance(coord, int):
            return False if coord < 0 else length > coord
        return tirx.all(coord >= 0, coord < length)


class Kernel(Protocol):
    """The interface of a convolution algorithm: Direct, Winograd or Grouped."""

    conv: Convolution

    @property
    def packing(self) -> Hashable:
        """Return a key for the weight layout. Kernels with equal keys can share their packed weights."""

    @property
    def size(self) -> int:
        """Return the number of floats in the packed weights."""

    def pack(self, weights: NDArray[np.float32]) -> NDArray[np.float32]:
        """Flatten weights of shape (*taps, depth, channels) into the order in which the kernel reads them."""

    def write(self, code: Writer, weights: Buffer) -> None:
        """Emit the kernel's loops, which read the packed weights from `weights`."""


@dataclass(frozen=True)
class Tile:
    """The size of a register tile: `rows` pixels by `width` output channels."""

    rows: int
    width: int

    def cycles(self, cpu: Cpu, pixels: int, channels: int) -> float:
        """Estimate the cycles that a pixels × channels product takes with this tile, per step along the depth.

        A partly filled tile at the edge of the product costs as much as a full tile.
        """
        vectors = self.width // cpu.lanes
        loads = vectors + self.rows
        # A core issues two multiply-adds or two loads per cycle. A multiply-add has a latency of four cycles, so a step
        # with fewer than eight takes as long as a step with eight. The last two terms are small penalties for loads,
        # and weigh most on the vector loads of the weights.
        tile_cycles = max(self.rows * vectors, loads, 8) / 2 + loads / 8 + vectors / 4
        return float(ceil_div(pixels, self.rows) * ceil_div(channels, self.width) * tile_cycles)


def candidates(cpu: Cpu) -> list[Tile]:
    """Return the tiles of up to five vectors per row that fit in the CPU's vector registers.

    A tile needs a register for each accumulator, a register for each vector of weights, and a register for the
    broadcast input.
    """
    return [
        Tile(rows, vectors * cpu.lanes)
        for vectors in range(1, 6)
        for rows in range(1, _MAX_ROWS + 1)
        if (rows + 1) * vectors + 1 <= cpu.registers
    ]


def panels(weights: NDArray[np.float32], width: int) -> NDArray[np.float32]:
    """Pack a (depth, channels) matrix as (channels / width, depth, width), flattened. Zeros pad the last panel."""
    padded = np.pad(weights, [(0, 0), (0, -weights.shape[1] % width)]) if weights.shape[1] % width else weights
    return padded.reshape(len(padded), -1, width).transpose(1, 0, 2).ravel()


class Sums:
    """The accumulators of a register tile, which start at zero. This class emits the GEMM micro-kernel.

    Each accumulator is a full vector, unless `lanes` asks for fewer lanes.
    """

    def __init__(self, code: Writer, tile: Tile, lanes: int | None = None) -> None:
        self._code = code
        self._tile = tile
        zero = code.splat(0, lanes)
        offsets = range(0, tile.rows * tile.width, code.cpu.lanes)
        self._registers = {offset: code.stack(1, str(zero.ty.dtype)) for offset in offsets}
        for register in self._registers.values():
            code.emit(tirx.BufferStore(register, zero, [index(0)]))

    def value(self, row: int, offset: int = 0) -> Expr:
        """Return the accumulator that starts at channel `offset` of a row."""
        return self._code.load(self._registers[row * self._tile.width + offset], 0, 1)

    def add(self, row: int, offset: int, term: Expr) -> None:
        """Add a vector to the accumulator that starts at channel `offset` of a row."""
        register = self._registers[row * self._tile.width + offset]
        self._code.emit(tirx.BufferStore(register, term + self.value(row, offset), [index(0)]))

    def multiply(self, scalars: Sequence[Expr], weights: Buffer, start: Index) -> None:
        """Emit a rank-1 update: add each row's scalar times the weights that begin at `weights[start]`."""
        code = self._code
        vectors = {
            offset: code.let(code.load(weights, start + offset))
            for offset in range(0, self._tile.width, code.cpu.lanes)
        }
        for row, scalar in enumerate(scalars):
            broadcast = code.let(code.splat(scalar))
            for offset, vector in vectors.items():
                self.add(row, offset, broadcast * vector)

    def save(self, buffer: Buffer, start: Index, add: bool = False) -> None:
        """Store the tile in row-major order at `buffer[start]`. If `add` is true, add it to the values there."""
        code = self._code
        for offset, register in self._registers.items():
            value = code.load(register, 0, 1)
            code.store(buffer, start + offset, value + code.load(buffer, start + offset) if add else value)


def prefetch_step(code: Writer, buffer: Buffer, start: Index, step: Index, floats: int) -> None:
    """Prefetch the `floats` values that begin at `buffer[start + step * floats]`.

    A loop calls this function with its step number, which spreads the prefetching of a long range over the whole loop.
    """
    for offset in range(0, floats, LINE_FLOATS):
        code.prefetch(buffer, start + step * floats + offset)
