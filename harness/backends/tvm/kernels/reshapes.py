"""Move reshapes out from between a matrix product and what could be fused after it."""

import tvm_ffi
from tvm import relax

from harness.backends.tvm.kernels.layout import ELEMENTWISE, axes_of
from harness.backends.tvm.kernels.rewriting import float_shape, producer


def _reshaped(builder: relax.BlockBuilder, value: relax.Expr, shape: relax.Expr) -> relax.Expr:
    if (earlier := producer(builder, value, "reshape")) is not None and float_shape(earlier.args[0]):
        value = earlier.args[0]
    return value if tvm_ffi.structural_equal(value.ty.shape, shape) else builder.emit(relax.op.reshape(value, shape))


def _after_product(builder: relax.BlockBuilder, value: relax.Expr) -> bool:
    """Whether it is a product's result, perhaps with a bias."""
    biased = producer(builder, value, "add")
    return producer(builder, value if biased is None else biased.args[0], "matmul") is not None


def simplify(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Join reshapes. A transpose that keeps its last axis and moves only axes of size 1 is one too."""
    if call.op.name not in ("relax.reshape", "relax.permute_dims") or not float_shape(call):
        return None
    if not (shape := float_shape(call.args[0])):
        return None
    if call.op.name == "relax.permute_dims":
        moved = [axis for axis in axes_of(call) if not isinstance(shape[axis], int) or shape[axis] > 1]
        if moved != sorted(moved) or axes_of(call)[-1] != len(shape) - 1:
            return None
    return _reshaped(builder, call.args[0], call.ty.shape)


def sink(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    if call.op.name not in ELEMENTWISE or not float_shape(call):
        return None
    tensors = [one for one in call.args if isinstance(one.ty, relax.TensorType) and one.ty.ndim]
    if not all(tvm_ffi.structural_equal(one.ty.shape, call.ty.shape) for one in tensors):
        return None
    for tensor in tensors:
        reshape = producer(builder, tensor, "reshape")
        if reshape is not None and float_shape(source := reshape.args[0]) and _after_product(builder, source):
            moved = [
                _reshaped(builder, one, source.ty.shape) if any(map(one.same_as, tensors)) else one for one in call.args
            ]
            return relax.op.reshape(builder.emit(relax.Call(call.op, moved, call.attrs)), call.ty.shape)
    return None
