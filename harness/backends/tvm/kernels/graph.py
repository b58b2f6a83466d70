"""Turn an imported model into fused TIR functions for the CPU.

The rewrite rules match operators and shapes, never a particular model. `rewriting.rewrite` describes how a rule is
called.
"""

import functools
import re

import numpy as np
import tvm
from tvm import relax, tirx

from harness.backends.tvm.kernels import layout, operators, reshapes
from harness.backends.tvm.kernels.products import Products
from harness.backends.tvm.kernels.rewriting import FUSES_ITS_EPILOGUE, call_operator, float_shape, rewrite


def _restore_clip(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Turn the importer's TIR functions for Clip back into Relax's `maximum` and `minimum`.

    The importer lowers Clip straight to loops, which the layout rules cannot see through. Every ReLU6 would then need a
    transpose before and after it.
    """
    if call.op.name != "relax.call_tir":
        return None
    name_match = re.fullmatch(r"(maximum|minimum)\d*", call.args[0].name_hint)
    if name_match is None or len(call.args[1].fields) != 2:
        return None
    return getattr(relax.op, name_match[1])(*call.args[1].fields)


def _lower_nms(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Lower non-maximum suppression, and declare that the selected indices have the shape (n, 3).

    TVM's own lowering loses that shape, and then cannot lower the operators that read the indices.
    """
    if call.op.name != "relax.vision.all_class_non_max_suppression" or call.attrs.output_format != "onnx":
        return None
    indices, count = call.op.get_attr("FLegalize")(builder, call).fields
    indices_type = relax.TensorType([tirx.Var("selected", "int64"), 3], "int64")
    return relax.Tuple([builder.match_cast(indices, indices_type), count])


def _lower_dynamic_slice(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Lower a slice with run-time bounds early. Until then the slice has no shape, and FoldConstant fails on it."""
    return call.op.get_attr("FLegalize")(builder, call) if call.op.name == "relax.dynamic_strided_slice" else None


def _fold_in_numpy(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Evaluate cheap operators on constants with NumPy.

    TVM's FoldConstant pass compiles a kernel for each such call, for example for every bias and every bound of a Clip,
    which would take most of the build time.
    """
    if call.op.name not in ("relax.reshape", "relax.permute_dims", "relax.isnan", "relax.where"):
        return None
    values = [argument.value.numpy() for argument in call.args if isinstance(argument, tvm.ir.GenericConst)]
    match call.op.name, values:
        case "relax.reshape", [value] if (shape := float_shape(call)) and all(isinstance(dim, int) for dim in shape):
            folded = value.reshape(shape)
        case "relax.permute_dims", [value]:
            folded = value.transpose(None if call.attrs.axes is None else [int(axis) for axis in call.attrs.axes])
        case "relax.isnan", [value]:
            folded = np.isnan(value)
        case "relax.where", [_, _, _]:
            folded = np.where(*values)
        case _:
            return None
    return relax.const(np.array(folded, order="C"), str(call.ty.dtype))


def _use_row_operators(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Replace a softmax or layer norm over the trailing axes by our operator, which `rows` computes row by row."""
    if call.op.name not in ("relax.nn.softmax", "relax.nn.layer_norm") or not all(map(float_shape, call.args)):
        return None
    rank = call.ty.ndim
    attrs = call.attrs
    if call.op.name == "relax.nn.softmax":
        on_last_axis = rank > 1 and attrs.axis % rank == rank - 1
        return (
            call_operator(builder, "softmax", FUSES_ITS_EPILOGUE, operators.softmax, *call.args)
            if on_last_axis
            else None
        )
    axes = [int(axis) % rank for axis in attrs.axes]
    if not axes[0] or axes != list(range(axes[0], rank)) or not (attrs.center and attrs.scale):
        return None
    definition = functools.partial(operators.layer_norm, attrs.epsilon)
    return call_operator(builder, "layer_norm", FUSES_ITS_EPILOGUE, definition, *call.args)


def plain_kernels(module: tvm.IRModule) -> tvm.IRModule:
    """Lower each operator to its own unscheduled TIR function. Call this function inside `with target:`."""
    steps = [relax.backend.DispatchSampling(), relax.backend.DispatchSortScan(), relax.transform.LegalizeOps()]
    return tvm.transform.Sequential(steps)(module)


def fused_kernels(module: tvm.IRModule) -> tvm.IRModule:
    """Rewrite the model to channels-last layout and our operators, then lower it to fused, unscheduled TIR functions.

    Call this function inside `with target:`.
    """
    passes = relax.transform
    module = passes.FoldConstant()(
        rewrite(rewrite(module, _lower_nms), _restore_clip, _lower_dynamic_slice, _fold_in_numpy)
    )
    module = rewrite(module, reshapes.simplify, reshapes.sink)
    module = rewrite(
        module, Products(), _use_row_operators, layout.merge_transposes, layout.sink_transposes, layout.group_norm
    )
    module = plain_kernels(passes.DeadCodeElimination()(passes.CanonicalizeBindings()(module)))
    return tvm.transform.Sequential(
        [
            passes.AnnotateTIROpPattern(),
            passes.FoldConstant(),
            passes.FuseOps(),
            passes.FuseTIR(),
            passes.RewriteDataflowReshape(),
            passes.DeadCodeElimination(),
        ]
    )(module)
