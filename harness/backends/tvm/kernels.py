"""Convolutions written for the CPU: channels last, weights packed at build time, one register tile at a time."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tvm import te, tirx

# Block names, by which `schedules` finds its way in a fused kernel.
PADDED = "padded_input"
TILES = "register_tiles"


@dataclass(frozen=True)
class Vectors:
    """A CPU's vector unit."""

    lanes: int
    registers: int


@dataclass(frozen=True)
class Tile:
    """The outputs that stay in registers through one whole reduction."""

    columns: int
    channels: int


@dataclass(frozen=True)
class Window:
    """A convolution's geometry; `padding` is top, left, bottom, right."""

    strides: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]


def _round_up(count: int, step: int) -> int:
    return math.ceil(count / step) * step


def choose_tile(columns: int, channels: int, unit: Vectors, depthwise: bool) -> Tile:
    """The tile that fits the registers and needs the fewest cycles, counting the work wasted at the edges."""

    def cycles(tile: Tile) -> float:
        vectors = math.ceil(tile.channels / unit.lanes)
        products = tile.columns * vectors
        loads = vectors + (products if depthwise else tile.columns)
        # Two multiply-adds issue per cycle and each takes four, so fewer than eight in flight leave the units idle.
        step = max(products, loads, 8) + loads / 2
        return math.ceil(columns / tile.columns) * math.ceil(channels / tile.channels) * step

    if depthwise:  # these read the input by channel, so a tile cannot hang over the last one
        widths = [math.gcd(channels, unit.lanes * count) for count in (1, 2)]
    else:
        widths = [unit.lanes * count for count in (1, 2, 3, 4)]
    tiles = [
        Tile(count, width)
        for width in widths
        for count in range(1, 15)
        if (count + 1) * math.ceil(width / unit.lanes) + 1 <= unit.registers
    ]
    return min(tiles, key=cycles)


def pack(weights: NDArray[np.float32], tile: Tile) -> NDArray[np.float32]:
    """OIHW to (O / tile, H, W, I, tile), so that a tile reads its weights in one sweep. Zeros fill the last tile."""
    spare = -len(weights) % tile.channels
    whole = np.pad(weights, [(0, spare), (0, 0), (0, 0), (0, 0)])
    return np.ascontiguousarray(whole.reshape(-1, tile.channels, *weights.shape[1:]).transpose(0, 3, 4, 2, 1))


def _padded(data: te.Tensor, padding: tuple[int, ...]) -> te.Tensor:
    if not any(padding):
        return data
    top, left, bottom, right = padding
    batch, height, width, channels = data.shape

    def value(n: tirx.Var, y: tirx.Var, x: tirx.Var, c: tirx.Var) -> tirx.Expr:
        inside = tirx.all(y >= top, y < height + top, x >= left, x < width + left)
        return tirx.if_then_else(inside, data[n, y - top, x - left, c], tirx.const(0, data.dtype))

    return te.compute((batch, height + top + bottom, width + left + right, channels), value, name=PADDED)


def convolution(
    data: te.Tensor, packed: te.Tensor, window: Window, shape: tuple[int, ...], tile: Tile, depthwise: bool
) -> te.Tensor:
    """An NHWC convolution whose result has `shape`. It is computed on whole tiles, then cropped."""
    batch, rows, columns, channels = shape
    source = _padded(data, window.padding)
    dy, dx, depth = (te.reduce_axis((0, packed.shape[axis]), name) for axis, name in enumerate(("dy", "dx", "k"), 1))

    def value(n: tirx.Var, y: tirx.Var, x: tirx.Var, c: tirx.Var) -> tirx.Expr:
        # Columns past the edge repeat the last one: wasted work, but no branch in the inner loop.
        column = tirx.min(x, columns - 1) if columns % tile.columns else x
        pixel = source[
            n,
            y * window.strides[0] + dy * window.dilation[0],
            column * window.strides[1] + dx * window.dilation[1],
            c if depthwise else depth,
        ]
        return te.sum(pixel * packed[c // tile.channels, dy, dx, depth, c % tile.channels], axis=[dy, dx, depth])

    whole = (batch, rows, _round_up(columns, tile.columns), _round_up(channels, tile.channels))
    attrs = {"columns": tile.columns, "channels": tile.channels, "depthwise": int(depthwise)}
    tiles = te.compute([tirx.const(side, "int64") for side in whole], value, name=TILES, attrs=attrs)
    return te.compute([tirx.const(side, "int64") for side in shape], lambda *at: tiles[at], name="cropped")
