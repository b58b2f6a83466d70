"""Move reshapes out from between a matrix product and the elementwise operators after it, so that TVM can fuse them."""

import tvm_ffi
from tvm import relax

from harness.backends.tvm.kernels.layout import ELEMENTWISE, axes_of
from harness.backends.tvm.kernels.rewriting import float_shape, producer


def _reshaped(builder: relax.BlockBuilder, value: relax.Expr, shape: relax.Expr) -> relax.Expr:
    """Return `value` reshaped to `shape`, bypassing an earlier reshape and emitting nothing if the shape matches."""
    if (earlier := producer(builder, value, "reshape")) is not None and float_shape(earlier.args[0]):
        value = earlier.args[0]
    return value if tvm_ffi.structural_equal(value.ty.shape, shape) else builder.emit(relax.op.reshape(value, shape))


def _after_product(builder: relax.BlockBuilder, value: relax.Expr) -> bool:
    """Return whether `value` is the result of a matrix product, with or without an added bias."""
    biased = producer(builder, value, "add")
    return producer(builder, value if biased is None else biased.args[0], "matmul") is not None


def simplify(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Merge consecutive reshapes, and remove a reshape that changes nothing.

    A transpose counts as a reshape if it keeps the last axis in place and moves only axes of size 1.
    """
    if call.op.name not in ("relax.reshape", "relax.permute_dims") or not float_shape(call):
        return None
    if not (shape := float_shape(call.args[0])):
        return None
    if call.op.name == "relax.permute_dims":
        long_axes = [axis for axis in axes_of(call) if not isinstance(shape[axis], int) or shape[axis] > 1]
        if long_axes != sorted(long_axes) or axes_of(call)[-1] != len(shape) - 1:
            return None
    return _reshaped(builder, call.args[0], call.ty.shape)


def sink(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Rewrite `f(reshape(product))` as `reshape(f(product))` for an elementwise operator f.

    Every tensor operand of f must have the result's shape, so that it can be reshaped to match the product.
    """
    if call.op.name not in ELEMENTWISE or not float_shape(call):
        return None
    tensors = [operand for operand in call.args if isinstance(operand.ty, relax.TensorType) and operand.ty.ndim]
    if not all(tvm_ffi.structural_equal(operand.ty.shape, call.ty.shape) for operand in tensors):
        return None
    for tensor in tensors:
        reshape = producer(builder, tensor, "reshape")
        if reshape is not None and float_shape(source := reshape.args[0]) and _after_product(builder, source):
            operands = [
                _reshaped(builder, operand, source.ty.shape) if any(map(operand.same_as, tensors)) else operand
                for operand in call.args
            ]
            return relax.op.reshape(builder.emit(relax.Call(call.op, operands, call.attrs)), call.ty.shape)
    return None
