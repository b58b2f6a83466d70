"""Keep tensors channels-last between convolutions, by moving each transpose back past whatever reads it."""

import functools
import re
from collections.abc import Sequence

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

from harness.backends.tvm.kernels import operators
from harness.backends.tvm.kernels.rewriting import OPAQUE, constant, float_shape, own, producer
from harness.backends.tvm.kernels.writer import index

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
    count = call.args[0].ty.ndim
    return list(range(count))[::-1] if call.attrs.axes is None else [int(axis) % count for axis in call.attrs.axes]


def _to_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


def _behind(builder: relax.BlockBuilder, expr: relax.Expr) -> relax.Expr | None:
    """The channels-last tensor of which this is a transpose, if there is one."""
    call = producer(builder, expr, "permute_dims")
    return call.args[0] if call is not None and call.ty.ndim > 2 and axes_of(call) == _to_first(call.ty.ndim) else None


def channels_last(builder: relax.BlockBuilder, expr: relax.Expr, rank: int | None = None) -> relax.Expr:
    """A channels-first tensor, or one that broadcasts to such a tensor of this rank, with its channels last."""
    rank = rank or expr.ty.ndim
    missing, axes = list(range(rank - expr.ty.ndim)), [0, *range(2, rank), 1]
    if not missing and (source := _behind(builder, expr)) is not None:
        return source
    if expr.ty.ndim == 0:
        return expr
    if (values := constant(expr)) is not None:
        return relax.const(np.ascontiguousarray(np.expand_dims(values, missing).transpose(axes)), values.dtype.name)
    return builder.emit(relax.op.permute_dims(relax.op.expand_dims(expr, missing) if missing else expr, axes))


def channels_first(builder: relax.BlockBuilder, expr: relax.Expr) -> relax.Expr:
    value = builder.emit(expr)
    return relax.op.permute_dims(value, _to_first(value.ty.ndim))


def _moved(axes: Sequence[int], rank: int) -> list[int]:
    return [_to_first(rank)[int(axis)] for axis in axes]


def _with_channels_last(call: relax.Call) -> tvm.ir.Attrs:
    layout = f"N{call.attrs.layout[2:]}C"
    layouts = {name: layout for name in ("layout", "out_layout") if hasattr(call.attrs, name)}
    kind = type(call.attrs).__tvm_ffi_type_info__
    return tvm.ir.make_node(
        kind.type_key, **{field.name: getattr(call.attrs, field.name) for field in kind.fields} | layouts
    )


def merge_transposes(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    if call.op.name != "relax.permute_dims" or (first := producer(builder, call.args[0], "permute_dims")) is None:
        return None
    axes = [axes_of(first)[axis] for axis in axes_of(call)]
    return first.args[0] if axes == sorted(axes) else relax.op.permute_dims(first.args[0], axes)


def sink_transposes(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    name, attrs = call.op.name, call.attrs
    if name in ELEMENTWISE or name == "relax.concat":
        return _sink_many(builder, call)
    if not call.args or (data := _behind(builder, call.args[0])) is None:
        return None
    rank, name = data.ty.ndim, name.removeprefix("relax.")
    if re.fullmatch(r"nn\.(max|avg)_pool\dd|image\.resize2d", name) and attrs.layout.startswith("NC"):
        return channels_first(builder, relax.Call(call.op, [data, *call.args[1:]], _with_channels_last(call)))
    match name:
        case "mean" | "sum" | "max" | "min" | "variance" if attrs.axis is not None:
            axes = _moved(attrs.axis, rank)
            reduced = getattr(relax.op, name)(data, axes, attrs.keepdims)
            if attrs.keepdims:
                return channels_first(builder, reduced)
            in_order = rank - 1 in axes or set(range(1, rank - 1)) <= set(axes)  # is what is left
            return reduced if in_order else None
        case "strided_slice" if isinstance(call.args[1], relax.Tuple):
            axes = relax.Tuple([index(axis) for axis in _moved(call.args[1].fields, rank)])
            return channels_first(builder, relax.Call(call.op, [data, axes, *call.args[2:]], attrs))
        case "split" if isinstance(call.ty, tvm.ir.TupleType):
            parts = builder.emit(relax.op.split(data, attrs.indices_or_sections, *_moved([attrs.axis], rank)))
            return relax.Tuple([channels_first(builder, parts[part]) for part in range(len(call.ty.fields))])
    return None


def _sink_many(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    joins = call.op.name == "relax.concat"
    if joins and (not isinstance(call.args[0], relax.Tuple) or call.attrs.axis is None):
        return None
    operands = call.args[0].fields if joins else call.args
    rank = call.ty.ndim
    if all(_behind(builder, operand) is None or operand.ty.ndim != rank for operand in operands):
        return None
    moved = [channels_last(builder, one, rank) if isinstance(one.ty, relax.TensorType) else one for one in operands]
    if joins:
        return channels_first(builder, relax.op.concat(moved, *_moved([call.attrs.axis], rank)))
    return channels_first(builder, relax.Call(call.op, moved, call.attrs))


def group_norm(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """PyTorch exports a group norm as an instance norm between two reshapes, which would need channels first."""

    def operand(expr: relax.Expr | None, name: str, other: float | None = None) -> relax.Expr | None:
        """The first operand of `expr`, if that is a call of `name` whose second is `other` throughout."""
        found = None if expr is None else producer(builder, expr, name)
        if found is None or other is None:
            return None if found is None else found.args[0]
        return found.args[0] if (values := constant(found.args[1])) is not None and (values == other).all() else None

    def over_groups(expr: relax.Expr | None, name: str, grouped: relax.Expr) -> bool:
        found = None if expr is None else producer(builder, expr, name)
        if found is None or not found.args[0].same_as(grouped):
            return False
        return bool(found.attrs.keepdims) and [int(axis) for axis in found.attrs.axis or ()] == [2]

    if (
        call.op.name != "relax.reshape"
        or not (shape := float_shape(call))
        or not isinstance(shape[1 % len(shape)], int)
    ):
        return None
    scaled = operand(operand(call.args[0], "add", 0), "multiply", 1)
    if scaled is None or (quotient := producer(builder, scaled, "divide")) is None:
        return None
    centred, spread = producer(builder, quotient.args[0], "subtract"), operand(quotient.args[1], "sqrt")
    if centred is None or spread is None or (guarded := producer(builder, spread, "add")) is None:
        return None
    grouped, epsilon = centred.args[0], constant(guarded.args[1])
    if not (over_groups(centred.args[1], "mean", grouped) and over_groups(guarded.args[0], "variance", grouped)):
        return None
    source, split = operand(grouped, "reshape"), float_shape(grouped)
    if source is None or (data := _behind(builder, source)) is None or epsilon is None or epsilon.size != 1:
        return None
    if not split or len(split) != 3 or not isinstance(split[1], int) or shape[1] % split[1]:
        return None
    if not tvm_ffi.structural_equal([call.ty.shape, index(split[0])], [source.ty.shape, index(shape[0])]):
        return None
    definition = functools.partial(operators.group_moments, split[1], epsilon.item())
    moments = builder.emit(own(builder, "moments", OPAQUE, definition, data))
    return channels_first(builder, relax.op.multiply(relax.op.subtract(data, moments[0]), moments[1]))
