"""What our own operators compute, as plain tensor expressions, which TVM fuses with what follows them."""

import functools
import itertools
import json
import math
import operator
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tvm import te, tirx

from harness.backends.tvm.kernels.writer import Expr, Index, divide, index, pieces, plain

# Block names, by which `lowering` finds its way in a fused kernel.
GATHERED = "gathered_input"
SUMS = "convolution_sums"
PRODUCT = "batched_product"
POWERS = "softmax_powers"
ROW_AXES = "row_axes"  # an annotation: the operator treats each place along so many leading axes by itself


@dataclass(frozen=True)
class Window:
    """A convolution's geometry. `padding` has each axis's start, and then each end. The default is a matrix product."""

    size: Sequence[int] = ()
    strides: Sequence[int] = ()
    padding: Sequence[int] = ()
    dilation: Sequence[int] = ()
    groups: int = 1

    @property
    def pointwise(self) -> bool:
        return {*self.size, *self.strides} <= {1} and not any(self.padding)

    def pads(self, axis: int) -> Sequence[int]:
        return self.padding[axis % len(self.size) :: len(self.size)]

    def reach(self, axis: int, place: Index, tap: Index) -> Index:
        """The place along this axis of the input, perhaps in its padding, that this tap of this output reads."""
        return place * self.strides[axis] + tap * self.dilation[axis] - self.pads(axis)[0]


def _gathered(sources: Sequence[te.Tensor], window: Window) -> te.Tensor:
    """The sources joined along their channels, and padded."""

    def joined(sources: Sequence[te.Tensor], pixel: Sequence[Expr], channel: Expr) -> Expr:
        first, *rest = sources
        value, depth = first(*pixel, channel), first.shape[-1]
        return tirx.if_then_else(channel < depth, value, joined(rest, pixel, channel - depth)) if rest else value

    pixels, channels = list(sources[0].shape)[:-1], sum(source.shape[-1] for source in sources)
    if not any(window.padding):
        return te.compute((*pixels, channels), lambda *at: joined(sources, at[:-1], at[-1]), name=GATHERED)
    batch, *sides = pixels

    def padded(*at: Expr) -> Expr:
        places = [place - window.pads(axis)[0] for axis, place in enumerate(at[1:-1])]
        inside = tirx.all(*(tirx.all(place >= 0, place < side) for place, side in zip(places, sides, strict=True)))
        return tirx.if_then_else(inside, joined(sources, (at[0], *places), at[-1]), tirx.const(0, "float32"))

    longer = [side + sum(window.pads(axis)) for axis, side in enumerate(sides)]
    return te.compute((batch, *longer, channels), padded, name=GATHERED)


def convolution(window: Window, sources: Sequence[te.Tensor], weights: te.Tensor, shape: Sequence[Expr]) -> te.Tensor:
    """Channels last, with weights of (*taps, depth, channels). A pointwise one may have any number of leading axes."""
    data, (*_, depth, channels) = _gathered(sources, window), weights.shape
    *taps, k = (te.reduce_axis((0, side), f"r{axis}") for axis, side in enumerate(list(weights.shape)[:-1]))

    def value(*at: Expr) -> Expr:
        *pixel, c = at
        if not window.pointwise:
            pixel[1:] = (window.reach(a, pixel[1 + a], tap) + window.pads(a)[0] for a, tap in enumerate(taps))
        first = c // (channels // window.groups) * depth if window.groups > 1 else 0
        return te.sum(data(*pixel, first + k) * weights(*taps, k, c), axis=[*taps, k])

    return te.compute(shape, value, name=SUMS, attrs={"window": json.dumps(asdict(window))})


def _taps_that_reach(window: Window, axis: int, place: Expr, side: Expr) -> list[tuple[Index, Expr, Expr]]:
    """The taps of a transposed convolution that may add to this place, each with its input, and whether it does."""
    size, stride, dilation = window.size[axis], window.strides[axis], window.dilation[axis]
    place = place + window.pads(axis)[0]
    if dilation == 1:
        last, phase = divide(place, stride)
        found = [
            (phase + step * stride, last - step, phase + step * stride < size) for step in range(pieces(size, stride))
        ]
    else:
        starts = [place - tap * dilation for tap in range(size)]
        found = [(tap, start // stride, start % stride == 0) for tap, start in enumerate(starts)]
    return [(tap, source, tirx.all(exists, source >= 0, source < side)) for tap, source, exists in found]


def overlap_add(window: Window, data: te.Tensor, weights: te.Tensor | None, shape: Sequence[Expr]) -> te.Tensor:
    """A transposed convolution, channels last, from each input's products with every tap: (group, tap, channel).

    A depthwise one needs no such products beforehand. It takes the input itself, and `weights` of (tap, channel).
    """
    members, area = plain(shape[-1]) // window.groups, math.prod(window.size)

    def value(*at: Expr) -> Expr:
        n, *places, c = at
        terms = []
        reaching = (_taps_that_reach(window, axis, place, data.shape[1 + axis]) for axis, place in enumerate(places))
        for choice in itertools.product(*reaching):
            taps, pixel, conditions = zip(*choice, strict=True)
            tap = sum(one * math.prod(window.size[axis + 1 :]) for axis, one in enumerate(taps))
            if weights is None:
                skipped = c // members * (area - 1) * members if window.groups > 1 else 0
                term = data(n, *pixel, skipped + tap * members + c)
            else:
                term = data(n, *pixel, c) * weights(tap, c)
            terms.append(tirx.if_then_else(tirx.all(*conditions), term, tirx.const(0, "float32")))
        return functools.reduce(operator.add, terms)

    return te.compute(shape, value, name="overlap_add")


def broadcast_places(shape: Sequence[Index], places: Sequence[Index]) -> list[Index]:
    """Where a tensor of this shape is read for these places in a result that it is broadcast to."""
    pairs = zip(map(plain, shape), places[len(places) - len(shape) :], strict=True)
    return [0 if isinstance(side, int) and side == 1 else place for side, place in pairs]


def batched_product(left: te.Tensor, right: te.Tensor, shape: Sequence[Expr]) -> te.Tensor:
    """Matrix products along the last two axes. The others are broadcast."""
    k = te.reduce_axis((0, left.shape[-1]), "k")

    def value(*at: Expr) -> Expr:
        one, other = (broadcast_places(list(tensor.shape)[:-2], at[:-2]) for tensor in (left, right))
        return te.sum(left(*one, at[-2], k) * right(*other, k, at[-1]), axis=k)

    return te.compute(shape, value, name=PRODUCT)


def softmax(data: te.Tensor) -> te.Tensor:
    """Along the last axis."""
    *rows, length = data.shape
    j, k = (te.reduce_axis((0, length), name) for name in "jk")
    top = te.compute(rows, lambda *row: te.max(data(*row, j), axis=j), name="top", attrs={ROW_AXES: len(rows)})
    powers = te.compute(data.shape, lambda *at: tirx.exp(data(*at) - top(*at[:-1])), name=POWERS)
    total = te.compute(rows, lambda *row: te.sum(powers(*row, k), axis=k), name="total")
    scale = te.compute(rows, lambda *row: 1 / total(*row), name="scale")
    return te.compute(data.shape, lambda *at: powers(*at) * scale(*at[:-1]), name="softmax")


def layer_norm(epsilon: float, data: te.Tensor, gain: te.Tensor, bias: te.Tensor) -> te.Tensor:
    """Over the last axes, which are those of `gain`."""
    leading, count = len(data.shape) - len(gain.shape), index(math.prod(gain.shape)).astype("float32")
    rows, (j, k) = list(data.shape)[:leading], ([te.reduce_axis((0, side)) for side in gain.shape] for _ in range(2))
    total = te.compute(rows, lambda *row: te.sum(data(*row, *j), axis=j), name="total", attrs={ROW_AXES: leading})
    mean = te.compute(rows, lambda *row: total(*row) / count, name="mean")
    squares = te.compute(rows, lambda *row: te.sum(tirx.power(data(*row, *k) - mean(*row), 2.0), k), name="squares")
    scale = te.compute(rows, lambda *row: 1 / tirx.sqrt(squares(*row) / count + epsilon), name="scale")

    def value(*at: Expr) -> Expr:
        row, place = at[:leading], at[leading:]
        return (data(*at) - mean(*row)) * scale(*row) * gain(*place) + bias(*place)

    return te.compute(data.shape, value, name="layer_norm")


def group_moments(groups: int, epsilon: float, data: te.Tensor) -> list[te.Tensor]:
    """For each channel of a tensor that has them last, its group's mean and reciprocal standard deviation."""
    batch, *sides, channels = data.shape
    members = channels // groups
    count = (math.prod(sides) * members).astype("float32")
    compute = functools.partial(te.compute, name="moments")

    def without_last_side(term: Expr, shape: list[Expr]) -> te.Tensor:
        x = te.reduce_axis((0, shape[-1]))
        return compute((*shape[:-1], channels), lambda *at: te.sum(term(*at[:-1], x, at[-1]), axis=x))

    def group_means(term: Expr) -> te.Tensor:
        # One axis at a time: that gives the threads work, and keeps each sum short and so accurate.
        for rank in range(len(sides), 0, -1):
            term = without_last_side(term, [batch, *sides[:rank]])
        member = te.reduce_axis((0, members))
        sums = compute((batch, groups), lambda n, g: te.sum(term(n, g * members + member), axis=member))
        return compute((batch, *[1] * len(sides), channels), lambda *at: sums[at[0], at[-1] // members] / count)

    mean = group_means(data)
    variance = group_means(lambda *at: tirx.power(data(*at) - mean(at[0], *[0] * len(sides), at[-1]), 2.0))
    return [mean, compute(mean.shape, lambda *at: 1 / tirx.sqrt(variance(*at) + epsilon))]
