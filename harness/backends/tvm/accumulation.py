"""Make an fp16 module accumulate its products in fp32, as cuDNN and cuBLAS do. By default TVM accumulates in fp16."""

from typing import Any

import tvm
from tvm import relax

from harness.backends.tvm.kernels import rewriting

_CONVOLUTION_ATTRIBUTES = ("strides", "padding", "dilation", "groups", "data_layout", "kernel_layout", "out_layout")
# For each operator that accumulates: the function that creates a call, and the attributes to copy to the new call.
_PRODUCTS = {
    "relax.matmul": (relax.op.matmul, ()),
    "relax.nn.conv1d": (relax.op.nn.conv1d, _CONVOLUTION_ATTRIBUTES),
    "relax.nn.conv2d": (relax.op.nn.conv2d, _CONVOLUTION_ATTRIBUTES),
    "relax.nn.conv3d": (relax.op.nn.conv3d, _CONVOLUTION_ATTRIBUTES),
    "relax.nn.conv2d_transpose": (relax.op.nn.conv2d_transpose, (*_CONVOLUTION_ATTRIBUTES, "output_padding")),
}


def _with_fp32_sum(builder: Any, call: Any) -> Any:
    """Rewrite an fp16 product to give an fp32 result, followed by a cast to fp16. Return None for other calls."""
    if call.op.name not in _PRODUCTS or call.ty.dtype != "float16":
        return None
    operator, attributes = _PRODUCTS[call.op.name]
    widened = operator(*call.args, **{name: getattr(call.attrs, name) for name in attributes}, out_dtype="float32")
    return relax.op.astype(builder.emit(widened), "float16")


def in_fp32(module: tvm.IRModule) -> tvm.IRModule:
    """Return the module with its fp16 matrix products and convolutions accumulating in fp32."""
    return rewriting.rewrite(module, _with_fp32_sum)
