"""The definitions of our operators, as unscheduled tensor expressions.

The definitions say only what is computed. TVM fuses them with the operators that follow, and `lowering` then emits the
loops.
"""

import functools
import itertools
import json
import math
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tvm import te, tirx

from harness.backends.tvm.kernels.writer import Expr, Index, ceil_div, divide, index, unwrap

# The block names by which `lowering` recognises the parts of a fused function.
GATHERED = "gathered_input"
SUMS = "convolution_sums"
PRODUCT = "batched_product"
POWERS = "softmax_powers"
# The annotation that gives the number of leading axes that index independent rows. `rows` reads it.
ROW_AXES = "row_axes"


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution. The default, with no spatial axes, describes a matrix product.

    `padding` lists the padding at the start of each axis, followed by the padding at the end of each axis.
    """

    size: Sequence[int] = ()
    strides: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    groups: int = 1

    @property
    def pointwise(self) -> bool:
        """Return whether each output pixel reads only the input pixel at the same position."""
        return {*self.size, *self.strides} <= {1} and not any(self.padding)

    def pads(self, axis: int) -> Sequence[int]:
        """Return the padding at the start and at the end of an axis."""
        return self.padding[axis % len(self.size) :: len(self.size)]

    def input_coord(self, axis: int, coord: Index, tap: Index) -> Index:
        """Return the input coordinate that a tap reads for an output coordinate. The result may lie in the padding."""
        return coord * self.strides[axis] + tap * self.dilation[axis] - self.pads(axis)[0]


def _gathered(sources: Sequence[te.Tensor], window: Window) -> te.Tensor:
    """Return the sources concatenated along their channels and padded with zeros."""

    def joined(sources: Sequence[te.Tensor], pixel: Sequence[Expr], channel: Expr) -> Expr:
        first, *rest = sources
        value = first(*pixel, channel)
        depth = first.shape[-1]
        return tirx.if_then_else(channel < depth, value, joined(rest, pixel, channel - depth)) if rest else value

    pixels = list(sources[0].shape)[:-1]
    channels = sum(source.shape[-1] for source in sources)
    if not any(window.padding):
        return te.compute(
            (*pixels, channels), lambda *indices: joined(sources, indices[:-1], indices[-1]), name=GATHERED
        )
    batch, *dims = pixels

    def padded(*indices: Expr) -> Expr:
        coords = [coord - window.pads(axis)[0] for axis, coord in enumerate(indices[1:-1])]
        inside = tirx.all(*(tirx.all(coord >= 0, coord < dim) for coord, dim in zip(coords, dims, strict=True)))
        return tirx.if_then_else(inside, joined(sources, (indices[0], *coords), indices[-1]), tirx.const(0, "float32"))

    padded_dims = [dim + sum(window.pads(axis)) for axis, dim in enumerate(dims)]
    return te.compute((batch, *padded_dims, channels), padded, name=GATHERED)


def convolution(window: Window, sources: Sequence[te.Tensor], weights: te.Tensor, shape: Sequence[Expr]) -> te.Tensor:
    """Define a channels-last convolution, with weights of shape (*taps, depth, channels) and a result of `shape`.

    A pointwise convolution may have any number of leading axes. The window is attached to the block as an annotation,
    for `lowering` to read.
    """
    data = _gathered(sources, window)
    *_, depth, channels = weights.shape
    *taps, k = (te.reduce_axis((0, dim), f"r{axis}") for axis, dim in enumerate(list(weights.shape)[:-1]))

    def value(*indices: Expr) -> Expr:
        *pixel, c = indices
        if not window.pointwise:
            pixel[1:] = (
                window.input_coord(axis, pixel[1 + axis], tap) + window.pads(axis)[0] for axis, tap in enumerate(taps)
            )
        first_channel = c // (channels // window.groups) * depth if window.groups > 1 else 0
        return te.sum(data(*pixel, first_channel + k) * weights(*taps, k, c), axis=[*taps, k])

    return te.compute(shape, value, name=SUMS, attrs={"window": json.dumps(asdict(window))})


def _taps_that_reach(window: Window, axis: int, coord: Expr, dim: Expr) -> list[tuple[Index, Expr, Expr]]:
    """List the taps of a transposed convolution that may contribute to an output coordinate along an axis.

    Each entry holds the tap, the input coordinate that it reads, and the condition under which it contributes.
    """
    size = window.size[axis]
    stride = window.strides[axis]
    dilation = window.dilation[axis]
    coord = coord + window.pads(axis)[0]
    if dilation == 1:
        # Without dilation, only every stride-th tap can land on this output, starting at tap number `phase`.
        last, phase = divide(coord, stride)
        candidates = [
            (phase + step * stride, last - step, phase + step * stride < size) for step in range(ceil_div(size, stride))
        ]
    else:
        starts = [coord - tap * dilation for tap in range(size)]
        candidates = [(tap, start // stride, start % stride == 0) for tap, start in enumerate(starts)]
    return [(tap, source, tirx.all(exists, source >= 0, source < dim)) for tap, source, exists in candidates]


def overlap_add(window: Window, data: te.Tensor, weights: te.Tensor | None, shape: Sequence[Expr]) -> te.Tensor:
    """Define the overlap-add (col2im) step of a channels-last transposed convolution.

    If `weights` is None, `data` holds the products of each input pixel with every tap, and its last axis is ordered
    (group, tap, channel). For a depthwise layer, `data` is the input itself and `weights` has the shape (tap, channel).
    """
    group_channels = unwrap(shape[-1]) // window.groups
    tap_count = math.prod(window.size)

    def value(*indices: Expr) -> Expr:
        n, *coords, c = indices
        terms = []
        reaching = (_taps_that_reach(window, axis, coord, data.shape[1 + axis]) for axis, coord in enumerate(coords))
        for choice in itertools.product(*reaching):
            taps, pixel, conditions = zip(*choice, strict=True)
            tap = sum(axis_tap * math.prod(window.size[axis + 1 :]) for axis, axis_tap in enumerate(taps))
            if weights is None:
                skipped = c // group_channels * (tap_count - 1) * group_channels if window.groups > 1 else 0
                term = data(n, *pixel, skipped + tap * group_channels + c)
            else:
                term = data(n, *pixel, c) * weights(tap, c)
            terms.append(tirx.if_then_else(tirx.all(*conditions), term, tirx.const(0, "float32")))
        return functools.reduce(operator.add, terms)

    return te.compute(shape, value, name="overlap_add")


def broadcast_coords(shape: Sequence[Index], coords: Sequence[Index]) -> list[Index]:
    """Map coordinates in a broadcast result to the coordinates in an operand of the given shape."""
    pairs = zip(map(unwrap, shape), coords[len(coords) - len(shape) :], strict=True)
    return [0 if isinstance(dim, int) and dim == 1 else coord for dim, coord in pairs]


def batched_product(left: te.Tensor, right: te.Tensor, shape: Sequence[Expr]) -> te.Tensor:
    """Define a matrix product over the last two axes, broadcasting the leading axes."""
    k = te.reduce_axis((0, left.shape[-1]), "k")

    def value(*indices: Expr) -> Expr:
        left_batch, right_batch = (broadcast_coords(list(tensor.shape)[:-2], indices[:-2]) for tensor in (left, right))
        return te.sum(left(*left_batch, indices[-2], k) * right(*right_batch, k, indices[-1]), axis=k)

    return te.compute(shape, value, name=PRODUCT)


def softmax(data: te.Tensor) -> te.Tensor:
    """Define a softmax along the last axis. Each row's maximum is subtracted first, so that exp cannot overflow."""
    *rows, length = data.shape
    j, k = (te.reduce_axis((0, length), name) for name in "jk")
    row_max = te.compute(rows, lambda *row: te.max(data(*row, j), axis=j), name="top", attrs={ROW_AXES: len(rows)})
    powers = te.compute(data.shape, lambda *indices: tirx.exp(data(*indices) - row_max(*indices[:-1])), name=POWERS)
    total = te.compute(rows, lambda *row: te.sum(powers(*row, k), axis=k), name="total")
    scale = te.compute(rows, lambda *row: 1 / total(*row), name="scale")
    return te.compute(data.shape, lambda *indices: powers(*indices) * scale(*indices[:-1]), name="softmax")


def layer_norm(epsilon: float, data: te.Tensor, gain: te.Tensor, bias: te.Tensor) -> te.Tensor:
    """Define a layer norm over the trailing axes that `gain` covers, computing the variance in a second pass."""
    leading = len(data.shape) - len(gain.shape)
    count = index(math.prod(gain.shape)).astype("float32")
    rows = list(data.shape)[:leading]
    j, k = ([te.reduce_axis((0, dim)) for dim in gain.shape] for _ in range(2))
    total = te.compute(rows, lambda *row: te.sum(data(*row, *j), axis=j), name="total", attrs={ROW_AXES: leading})
    mean = te.compute(rows, lambda *row: total(*row) / count, name="mean")
    squares = te.compute(rows, lambda *row: te.sum(tirx.power(data(*row, *k) - mean(*row), 2.0), k), name="squares")
    scale = te.compute(rows, lambda *row: 1 / tirx.sqrt(squares(*row) / count + epsilon), name="scale")

    def value(*indices: Expr) -> Expr:
        row, within_row = indices[:leading], indices[leading:]
        return (data(*indices) - mean(*row)) * scale(*row) * gain(*within_row) + bias(*within_row)

    return te.compute(data.shape, value, name="layer_norm")


def group_moments(groups: int, epsilon: float, data: te.Tensor) -> list[te.Tensor]:
    """Define a group norm's mean and reciprocal standard deviation for a channels-last tensor.

    Both results have the shape (batch, 1, ..., 1, channels), in which each channel holds the value for its group.
    """
    batch, *dims, channels = data.shape
    group_channels = channels // groups
    count = (math.prod(dims) * group_channels).astype("float32")
    compute = functools.partial(te.compute, name="moments")

    def sum_last_spatial_axis(term: Expr, shape: list[Expr]) -> te.Tensor:
        x = te.reduce_axis((0, shape[-1]))
        return compute((*shape[:-1], channels), lambda *indices: te.sum(term(*indices[:-1], x, indices[-1]), axis=x))

    def group_means(term: Expr) -> te.Tensor:
        # Reduce the spatial axes one at a time. That leaves outer axes to split among the threads, and short sums have
        # less rounding error.
        for rank in range(len(dims), 0, -1):
            term = sum_last_spatial_axis(term, [batch, *dims[:rank]])
        member = te.reduce_axis((0, group_channels))
        sums = compute((batch, groups), lambda n, g: te.sum(term(n, g * group_channels + member), axis=member))
        return compute(
            (batch, *[1] * len(dims), channels),
            lambda *indices: sums[indices[0], indices[-1] // group_channels] / count,
        )

    mean = group_means(data)
    variance = group_means(
        lambda *indices: tirx.power(data(*indices) - mean(indices[0], *[0] * len(dims), indices[-1]), 2.0)
    )
    return [mean, compute(mean.shape, lambda *indices: 1 / tirx.sqrt(variance(*indices) + epsilon))]
