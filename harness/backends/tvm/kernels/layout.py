"""Graph rules that keep tensors in channels-last layout between convolutions.

`products` puts a transpose to channels-last before each convolution, and a transpose back after it. The rules here sink
the second transpose past the operators that read it, until it meets the next convolution's transpose and the two
cancel.
"""

import functools
import re
from collections.abc import Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from harness.backends.tvm.kernels import operators
from harness.backends.tvm.kernels.rewriting import OPAQUE, call_operator, constant, float_shape, producer
from harness.backends.tvm.kernels.writer import index

# The operators that work element by element, and so commute with a transpose or a reshape of all their operands.
ELEMENTWISE = frozenset(
    f"relax.{name}"
    for names in (
        "abs add clip divide erf exp log maximum minimum multiply negative power rsqrt sigmoid sqrt subtract tanh",
        "astype equal greater greater_equal less less_equal where",
        "nn.gelu nn.gelu_tanh nn.leakyrelu nn.relu nn.silu nn.softplus",
    )
    for name in names.split()
)


def axes_of(call: relax.Call) -> list[int]:
    """Return the permutation of a `permute_dims` call as non-negative axes."""
    rank = call.args[0].ty.ndim
    return list(range(rank))[::-1] if call.attrs.axes is None else [int(axis) % rank for axis in call.attrs.axes]


def _to_channels_first(rank: int) -> list[int]:
    """Return the permutation that turns a channels-last tensor into a channels-first tensor."""
    return [0, rank - 1, *range(1, rank - 1)]


def _channels_last_source(builder: relax.BlockBuilder, expr: relax.Expr) -> relax.Expr | None:
    """Return the channels-last tensor that was transposed to give `expr`, or None if `expr` is no such transpose."""
    call = producer(builder, expr, "permute_dims")
    return (
        call.args[0]
        if call is not None and call.ty.ndim > 2 and axes_of(call) == _to_channels_first(call.ty.ndim)
        else None
    )


def channels_last(builder: relax.BlockBuilder, expr: relax.Expr, rank: int | None = None) -> relax.Expr:
    """Convert a channels-first tensor to channels-last, by undoing an earlier transpose where possible.

    A tensor with fewer than `rank` axes first gets leading axes of size 1, as in broadcasting. A constant is transposed
    at build time, and a scalar is returned unchanged.
    """
    rank = rank or expr.ty.ndim
    missing = list(range(rank - expr.ty.ndim))
    axes = [0, *range(2, rank), 1]
    if not missing and (source := _channels_last_source(builder, expr)) is not None:
        return source
    if expr.ty.ndim == 0:
        return expr
    if (values := constant(expr)) is not None:
        return relax.const(np.ascontiguousarray(np.expand_dims(values, missing).transpose(axes)), values.dtype.name)
    return builder.emit(relax.op.permute_dims(relax.op.expand_dims(expr, missing) if missing else expr, axes))


def channels_first(builder: relax.BlockBuilder, expr: relax.Expr) -> relax.Expr:
    """Return a transpose of a channels-last tensor to channels-first."""
    value = builder.emit(expr)
    return relax.op.permute_dims(value, _to_channels_first(value.ty.ndim))


def _channels_last_axes(axes: Sequence[int], rank: int) -> list[int]:
    """Map axes of a channels-first tensor to the same axes of its channels-last form."""
    return [_to_channels_first(rank)[int(axis)] for axis in axes]


def _with_channels_last(call: relax.Call) -> tvm.ir.Attrs:
    """Return a copy of the call's attributes with the layouts changed to channels-last, such as NCHW to NHWC."""
    layout = f"N{call.attrs.layout[2:]}C"
    layouts = {name: layout for name in ("layout", "out_layout") if hasattr(call.attrs, name)}
    type_info = type(call.attrs).__tvm_ffi_type_info__
    return tvm.ir.make_node(
        type_info.type_key, **{field.name: getattr(call.attrs, field.name) for field in type_info.fields} | layouts
    )


def merge_transposes(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Replace two consecutive transposes by a single transpose, or by their input if they cancel."""
    if call.op.name != "relax.permute_dims" or (first := producer(builder, call.args[0], "permute_dims")) is None:
        return None
    axes = [axes_of(first)[axis] for axis in axes_of(call)]
    return first.args[0] if axes == sorted(axes) else relax.op.permute_dims(first.args[0], axes)


def sink_transposes(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Rewrite `f(to_channels_first(x))` as `to_channels_first(f(x))`, adjusting the axes or layout of f.

    The rule covers elementwise operators, concatenation, pooling, resizing, reductions, slices and splits.
    """
    name = call.op.name
    attrs = call.attrs
    if name in ELEMENTWISE or name == "relax.concat":
        return _sink_past_operands(builder, call)
    if not call.args or (data := _channels_last_source(builder, call.args[0])) is None:
        return None
    rank = data.ty.ndim
    name = name.removeprefix("relax.")
    if re.fullmatch(r"nn\.(max|avg)_pool\dd|image\.resize2d", name) and attrs.layout.startswith("NC"):
        return channels_first(builder, relax.Call(call.op, [data, *call.args[1:]], _with_channels_last(call)))
    match name:
        case "mean" | "sum" | "max" | "min" | "variance" if attrs.axis is not None:
            axes = _channels_last_axes(attrs.axis, rank)
            reduced = getattr(relax.op, name)(data, axes, attrs.keepdims)
            if attrs.keepdims:
                return channels_first(builder, reduced)
            # The remaining axes have the same order in both layouts only if the channels, or all the spatial axes, are
            # reduced.
            in_order = rank - 1 in axes or set(range(1, rank - 1)) <= set(axes)
            return reduced if in_order else None
        case "strided_slice" if isinstance(call.args[1], relax.Tuple):
            axes = relax.Tuple([index(axis) for axis in _channels_last_axes(call.args[1].fields, rank)])
            return channels_first(builder, relax.Call(call.op, [data, axes, *call.args[2:]], attrs))
        case "split" if isinstance(call.ty, tvm.ir.TupleType):
            parts = builder.emit(
                relax.op.split(data, attrs.indices_or_sections, *_channels_last_axes([attrs.axis], rank))
            )
            return relax.Tuple([channels_first(builder, parts[part]) for part in range(len(call.ty.fields))])
    return None


def _sink_past_operands(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Sink a transpose past an elementwise operator or a concatenation, converting every operand to channels-last."""
    is_concat = call.op.name == "relax.concat"
    if is_concat and (not isinstance(call.args[0], relax.Tuple) or call.attrs.axis is None):
        return None
    operands = call.args[0].fields if is_concat else call.args
    rank = call.ty.ndim
    if all(_channels_last_source(builder, operand) is None or operand.ty.ndim != rank for operand in operands):
        return None
    moved = [
        channels_last(builder, operand, rank) if isinstance(operand.ty, relax.TensorType) else operand
        for operand in operands
    ]
    if is_concat:
        return channels_first(builder, relax.op.concat(moved, *_channels_last_axes([call.attrs.axis], rank)))
    return channels_first(builder, relax.Call(call.op, moved, call.attrs))


def group_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Recognise an exported group norm, and compute it in channels-last layout.

    PyTorch exports a group norm as an instance norm between two reshapes, which would force a channels-first layout.
    After TVM's import, the pattern is `reshape((g - mean(g)) / sqrt(variance(g) + epsilon) * 1 + 0)`, where g is the
    input reshaped to (batch, groups, -1).
    """

    def operand(expr: relax.Expr | None, name: str, constant_value: float | None = None) -> relax.Expr | None:
        """Return the first operand of `expr` if `expr` is a call of `name`, and None otherwise.

        If `constant_value` is given, the second operand must be a constant that is filled with that value.
        """
        source_call = None if expr is None else producer(builder, expr, name)
        if source_call is None or constant_value is None:
            return None if source_call is None else source_call.args[0]
        return (
            source_call.args[0]
            if (values := constant(source_call.args[1])) is not None and (values == constant_value).all()
            else None
        )

    def over_groups(expr: relax.Expr | None, name: str, grouped: relax.Expr) -> bool:
        """Return whether `expr` applies the reduction `name` within each group of `grouped`, keeping the axis."""
        reduction = None if expr is None else producer(builder, expr, name)
        if reduction is None or not reduction.args[0].same_as(grouped):
            return False
        return bool(reduction.attrs.keepdims) and [int(axis) for axis in reduction.attrs.axis or ()] == [2]

    if (
        call.op.name != "relax.reshape"
        or not (shape := float_shape(call))
        or not isinstance(shape[1 % len(shape)], int)
    ):
        return None
    scaled = operand(operand(call.args[0], "add", 0), "multiply", 1)
    if scaled is None or (quotient := producer(builder, scaled, "divide")) is None:
        return None
    centred = producer(builder, quotient.args[0], "subtract")
    radicand = operand(quotient.args[1], "sqrt")
    if centred is None or radicand is None or (variance_plus_epsilon := producer(builder, radicand, "add")) is None:
        return None
    grouped = centred.args[0]
    epsilon = constant(variance_plus_epsilon.args[1])
    if not (
        over_groups(centred.args[1], "mean", grouped)
        and over_groups(variance_plus_epsilon.args[0], "variance", grouped)
    ):
        return None
    source = operand(grouped, "reshape")
    grouped_shape = float_shape(grouped)
    if (
        source is None
        or (data := _channels_last_source(builder, source)) is None
        or epsilon is None
        or epsilon.size != 1
    ):
        return None
    if (
        not grouped_shape
        or len(grouped_shape) != 3
        or not isinstance(grouped_shape[1], int)
        or shape[1] % grouped_shape[1]
    ):
        return None
    if not tvm_ffi.structural_equal([call.ty.shape, index(grouped_shape[0])], [source.ty.shape, index(shape[0])]):
        return None
    definition = functools.partial(operators.group_moments, grouped_shape[1], epsilon.item())
    moments = builder.emit(call_operator(builder, "moments", OPAQUE, definition, data))
    return channels_first(builder, relax.op.multiply(relax.op.subtract(data, moments[0]), moments[1]))
