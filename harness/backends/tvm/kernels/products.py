"""The graph rule that replaces convolutions and matrix products by our operators, which get register-tiled kernels."""

import functools
import math
import re
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from tvm import relax

from harness.backends.tvm.kernels import layout, operators
from harness.backends.tvm.kernels.operators import Window
from harness.backends.tvm.kernels.rewriting import (
    FUSES_ITS_EPILOGUE,
    INJECTIVE,
    call_operator,
    constant,
    float_shape,
    producer,
)
from harness.backends.tvm.kernels.writer import Index, ceil_div, index

Weights = NDArray[np.float32]

# An input with fewer channels than this, such as an RGB image, is padded by copying. With so little work per tap, a
# bounds check on each tap would cost more than the copy.
_FEW_CHANNELS = 8
# A grouped convolution with a window wider than this also gets a padded copy, because many of its runs of columns would
# need bounds checks.
_WIDE_WINDOW = 7
# The most parts of a concatenation that a convolution reads in place. Each part adds a copy of the inner loop.
_MAX_SOURCES = 8
# The most taps that may contribute to an output of a transposed convolution. The sum over these taps is unrolled.
_MAX_OVERLAPS = 64
# A product of two activations with fewer columns than this is left to `loops`. Vectorising along so few columns would
# leave most lanes empty.
_MIN_COLUMNS = 4


def _sources(builder: relax.BlockBuilder, data: relax.Expr) -> list[relax.Expr]:
    """Return the parts of a channel concatenation, which a convolution can read in place without the concatenation.

    Return `[data]` if `data` is not such a concatenation, or if its parts are too many, repeated or of symbolic depth.
    """
    concat = producer(builder, data, "concat")
    if concat is None or concat.attrs.axis not in (-1, data.ty.ndim - 1) or not isinstance(concat.args[0], relax.Tuple):
        return [data]
    parts = [source for part in concat.args[0].fields for source in _sources(builder, part)]
    fixed_channels = all((shape := float_shape(part)) and isinstance(shape[-1], int) for part in parts)
    return parts if fixed_channels and len(parts) == len(set(parts)) <= _MAX_SOURCES else [data]


def _window(call: relax.Call, weights: Weights) -> Window:
    geometry = (list(map(int, part)) for part in (call.attrs.strides, call.attrs.padding, call.attrs.dilation))
    strides, padding, dilation = geometry
    return Window(weights.shape[2:], strides, padding, dilation, int(call.attrs.groups))


class Products:
    """The rule that replaces float32 convolutions and matrix products.

    A product with a constant matrix becomes a pointwise convolution. The rule caches the weights that it rearranges, so
    layers that share weights still share them afterwards.
    """

    def __init__(self) -> None:
        self._weights: dict[tuple[relax.Expr, str, tuple[int, ...]], relax.Expr] = {}

    def __call__(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        name_match = re.fullmatch(r"relax\.(?:matmul|nn\.conv\dd(_transpose)?)", call.op.name)
        if name_match is None or not all(map(float_shape, call.args)) or not (shape := float_shape(call)):
            return None
        weights = constant(call.args[1])
        data_shape = float_shape(call.args[0]) or []
        if call.op.name == "relax.matmul":
            if weights is not None and weights.ndim == 2 and isinstance(data_shape[-1], int):
                return self._convolve(builder, Window(), call.args[0], self._shared_constant(call, weights), shape)
            return _batched(builder, call, shape)
        has_default_layout = call.attrs.data_layout.startswith("NC") and call.attrs.kernel_layout.startswith(
            "IO" if name_match[1] else "OI"
        )
        if (
            weights is None
            or not has_default_layout
            or not isinstance(data_shape[1], int)
            or call.attrs.out_layout != call.attrs.data_layout
        ):
            return None
        rule = self._transposed if name_match[1] else self._convolution
        result = rule(builder, call, weights, [shape[0], *shape[2:], shape[1]])
        return None if result is None else layout.channels_first(builder, result)

    def _convolution(
        self, builder: relax.BlockBuilder, call: relax.Call, weights: Weights, shape: list[Index]
    ) -> relax.Expr:
        """Return a channels-last convolution, with its weights rearranged to (*taps, depth, channels)."""
        arranged = self._shared_constant(call, np.moveaxis(weights, (1, 0), (-2, -1)))
        return self._convolve(
            builder, _window(call, weights), layout.channels_last(builder, call.args[0]), arranged, shape
        )

    def _transposed(
        self, builder: relax.BlockBuilder, call: relax.Call, weights: Weights, shape: list[Index]
    ) -> relax.Expr | None:
        """Return a transposed convolution as a matrix product followed by an overlap-add (col2im).

        The product multiplies each input pixel by every tap, and the overlap-add sums the results that land on the same
        output pixel. This method avoids multiplying the zeros that a dilated input would contain. A depthwise layer
        needs no matrix product, so its overlap-add applies the weights itself. Return None if too many taps overlap.
        """
        window = _window(call, weights)
        groups = int(call.attrs.groups)
        depth = weights.shape[0] // groups
        group_channels = weights.shape[1]
        axes = zip(window.size, window.strides, window.dilation, strict=True)
        overlaps = math.prod(ceil_div(size, stride) if dilation == 1 else size for size, stride, dilation in axes)
        if overlaps > _MAX_OVERLAPS:
            return None
        data = layout.channels_last(builder, call.args[0])
        depthwise_weights = None
        if depth == group_channels == 1:
            depthwise_weights = self._shared_constant(call, weights.reshape(groups, -1).T)
        else:
            matrix = weights.reshape(groups, depth, group_channels, -1).transpose(1, 0, 3, 2).reshape(depth, -1)
            rank = len(window.size)
            products_shape = [*(float_shape(data) or [])[:-1], matrix.shape[1]]
            pointwise = Window([1] * rank, [1] * rank, [0] * 2 * rank, [1] * rank, groups)
            arranged = self._shared_constant(call, np.expand_dims(matrix, list(range(rank))))
            data = builder.emit(self._convolve(builder, pointwise, data, arranged, products_shape))
        definition = functools.partial(operators.overlap_add, window)
        return call_operator(
            builder, "overlap_add", INJECTIVE, definition, data, depthwise_weights, list(map(index, shape))
        )

    def _convolve(
        self, builder: relax.BlockBuilder, window: Window, data: relax.Expr, weights: relax.Expr, shape: list[Index]
    ) -> relax.Expr:
        """Return a call of `operators.convolution`, padding the input first if that is cheaper than bounds checks."""
        if any(window.padding) and (
            window.size[-1] > _WIDE_WINDOW if window.groups > 1 else int(data.ty.shape[-1]) < _FEW_CHANNELS
        ):
            pads = [pad for axis in range(len(window.size)) for pad in window.pads(axis)]
            data = builder.emit(relax.op.nn.pad(data, [0, 0, *pads, 0, 0]))
            window = replace(window, padding=[0] * len(pads))
        sources = _sources(builder, data) if window.groups == 1 else [data]
        definition = functools.partial(operators.convolution, window)
        return call_operator(
            builder, "convolution", FUSES_ITS_EPILOGUE, definition, sources, weights, list(map(index, shape))
        )

    def _shared_constant(self, call: relax.Call, values: Weights) -> relax.Expr:
        """Return the call's rearranged weights as a constant, reusing the constant of an earlier call if possible."""
        if (key := (call.args[1], call.op.name, values.shape)) not in self._weights:
            self._weights[key] = relax.const(np.ascontiguousarray(values))
        return self._weights[key]


def _batched(builder: relax.BlockBuilder, call: relax.Call, shape: list[Index]) -> relax.Expr | None:
    """Return a call of `operators.batched_product`, or None if an operand is a vector or the result is too narrow."""
    if min(operand.ty.ndim for operand in call.args) < 2 or (isinstance(shape[-1], int) and shape[-1] < _MIN_COLUMNS):
        return None
    return call_operator(
        builder, "product", FUSES_ITS_EPILOGUE, operators.batched_product, *call.args, list(map(index, shape))
    )
