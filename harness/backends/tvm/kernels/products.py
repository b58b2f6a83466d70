"""Graph rules that turn convolutions and matrix products into our own operators, which get register tiles."""

import functools
import math
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from tvm import relax

from harness.backends.tvm.kernels import layout, operators
from harness.backends.tvm.kernels.operators import Window
from harness.backends.tvm.kernels.rewriting import FUSES_ITS_EPILOGUE, INJECTIVE, constant, float_shape, own, producer
from harness.backends.tvm.kernels.writer import Index, index, pieces

Weights = NDArray[np.float32]

# With fewer input channels, as in a picture, checking each tap for padding costs more than a padded copy.
_FEW_CHANNELS = 8
# Likewise for a grouped convolution with a wider window, many of whose runs of columns would reach into the padding.
_WIDE = 7
# Each part of a concatenation gets its own copy of the inner loop.
_MOST_SOURCES = 8
# The taps that add to one result of a transposed convolution are unrolled.
_MOST_OVERLAPS = 64
# With fewer columns, lanes are better spent along the depth of a product, as the general rule does.
_FEWEST_COLUMNS = 4


def _sources(builder: relax.BlockBuilder, data: relax.Expr) -> list[relax.Expr]:
    """The parts of a concatenation of channels, which a convolution can read where they lie. Otherwise just `data`."""
    joined = producer(builder, data, "concat")
    if joined is None or joined.attrs.axis not in (-1, data.ty.ndim - 1) or not isinstance(joined.args[0], relax.Tuple):
        return [data]
    parts = [source for part in joined.args[0].fields for source in _sources(builder, part)]
    known = all((shape := float_shape(part)) and isinstance(shape[-1], int) for part in parts)
    return parts if known and len(parts) == len(set(parts)) <= _MOST_SOURCES else [data]


def _window(call: relax.Call, weights: Weights) -> Window:
    geometry = (list(map(int, part)) for part in (call.attrs.strides, call.attrs.padding, call.attrs.dilation))
    strides, padding, dilation = geometry
    return Window(weights.shape[2:], strides, padding, dilation, int(call.attrs.groups))


class Products:
    """The rule. It remembers the weights that it has rearranged, so that shared ones stay shared."""

    def __init__(self) -> None:
        self._weights: dict[tuple[relax.Expr, str, tuple[int, ...]], relax.Expr] = {}

    def __call__(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        kind = re.fullmatch(r"relax\.(?:matmul|nn\.conv\dd(_transpose)?)", call.op.name)
        if kind is None or not all(map(float_shape, call.args)) or not (shape := float_shape(call)):
            return None
        weights, data = constant(call.args[1]), float_shape(call.args[0]) or []
        if call.op.name == "relax.matmul":
            if weights is not None and weights.ndim == 2 and isinstance(data[-1], int):
                return self._convolve(builder, Window(), call.args[0], self._shared(call, weights), shape)
            return _batched(builder, call, shape)
        usual = call.attrs.data_layout.startswith("NC") and call.attrs.kernel_layout.startswith(
            "IO" if kind[1] else "OI"
        )
        if (
            weights is None
            or not usual
            or not isinstance(data[1], int)
            or call.attrs.out_layout != call.attrs.data_layout
        ):
            return None
        rule = self._transposed if kind[1] else self._convolution
        result = rule(builder, call, weights, [shape[0], *shape[2:], shape[1]])
        return None if result is None else layout.channels_first(builder, result)

    def _convolution(
        self, builder: relax.BlockBuilder, call: relax.Call, weights: Weights, shape: list[Index]
    ) -> relax.Expr:
        arranged = self._shared(call, np.moveaxis(weights, (1, 0), (-2, -1)))
        return self._convolve(
            builder, _window(call, weights), layout.channels_last(builder, call.args[0]), arranged, shape
        )

    def _transposed(
        self, builder: relax.BlockBuilder, call: relax.Call, weights: Weights, shape: list[Index]
    ) -> relax.Expr | None:
        """One matrix product gives what each input adds through every tap, so no inserted zeros are multiplied."""
        window, groups = _window(call, weights), int(call.attrs.groups)
        depth, members = weights.shape[0] // groups, weights.shape[1]
        axes = zip(window.size, window.strides, window.dilation, strict=True)
        overlaps = math.prod(pieces(size, stride) if dilation == 1 else size for size, stride, dilation in axes)
        if overlaps > _MOST_OVERLAPS:
            return None
        data, taps = layout.channels_last(builder, call.args[0]), None
        if depth == members == 1:
            taps = self._shared(call, weights.reshape(groups, -1).T)
        else:
            matrix = weights.reshape(groups, depth, members, -1).transpose(1, 0, 3, 2).reshape(depth, -1)
            rank, products = len(window.size), [*(float_shape(data) or [])[:-1], matrix.shape[1]]
            pointwise = Window([1] * rank, [1] * rank, [0] * 2 * rank, [1] * rank, groups)
            arranged = self._shared(call, np.expand_dims(matrix, list(range(rank))))
            data = builder.emit(self._convolve(builder, pointwise, data, arranged, products))
        definition = functools.partial(operators.overlap_add, window)
        return own(builder, "overlap_add", INJECTIVE, definition, data, taps, list(map(index, shape)))

    def _convolve(
        self, builder: relax.BlockBuilder, window: Window, data: relax.Expr, weights: relax.Expr, shape: list[Index]
    ) -> relax.Expr:
        if any(window.padding) and (
            window.size[-1] > _WIDE if window.groups > 1 else int(data.ty.shape[-1]) < _FEW_CHANNELS
        ):
            pads = [pad for axis in range(len(window.size)) for pad in window.pads(axis)]
            data = builder.emit(relax.op.nn.pad(data, [0, 0, *pads, 0, 0]))
            window = replace(window, padding=[0] * len(pads))
        sources = _sources(builder, data) if window.groups == 1 else [data]
        definition = functools.partial(operators.convolution, window)
        return own(builder, "convolution", FUSES_ITS_EPILOGUE, definition, sources, weights, list(map(index, shape)))

    def _shared(self, call: relax.Call, values: Weights) -> relax.Expr:
        if (key := (call.args[1], call.op.name, values.shape)) not in self._weights:
            self._weights[key] = relax.const(np.ascontiguousarray(values))
        return self._weights[key]


def _batched(builder: relax.BlockBuilder, call: relax.Call, shape: list[Index]) -> relax.Expr | None:
    if min(one.ty.ndim for one in call.args) < 2 or (isinstance(shape[-1], int) and shape[-1] < _FEWEST_COLUMNS):
        return None
    return own(builder, "product", FUSES_ITS_EPILOGUE, operators.batched_product, *call.args, list(map(index, shape)))
