"""An imported model to fused kernels for the CPU. Every rule goes by an operator and its shapes."""

import functools
import re

import numpy as np
import tvm
from tvm import relax, tirx

from harness.backends.tvm.kernels import layout, operators, reshapes
from harness.backends.tvm.kernels.products import Products
from harness.backends.tvm.kernels.rewriting import FUSES_ITS_EPILOGUE, float_shape, own, rewrite


def _restore_clip(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """The importer lowers Clip to loops at once, which would force a transpose on both sides of every ReLU6."""
    if call.op.name != "relax.call_tir":
        return None
    lowered = re.fullmatch(r"(maximum|minimum)\d*", call.args[0].name_hint)
    if lowered is None or len(call.args[1].fields) != 2:
        return None
    return getattr(relax.op, lowered[1])(*call.args[1].fields)


def _lower_nms(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """TVM's lowering forgets that the result has three columns, and then cannot lower what reads it."""
    if call.op.name != "relax.vision.all_class_non_max_suppression" or call.attrs.output_format != "onnx":
        return None
    places, count = call.op.get_attr("FLegalize")(builder, call).fields
    kind = relax.TensorType([tirx.Var("selected", "int64"), 3], "int64")
    return relax.Tuple([builder.match_cast(places, kind), count])


def _lower_dynamic_slice(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """A slice with bounds that come at run time has no shape until it is lowered, and FoldConstant would fail on it."""
    return call.op.get_attr("FLegalize")(builder, call) if call.op.name == "relax.dynamic_strided_slice" else None


def _fold_in_numpy(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """FoldConstant compiles a kernel for each bias and each bound of a Clip, which would be most of a build's time."""
    if call.op.name not in ("relax.reshape", "relax.permute_dims", "relax.isnan", "relax.where"):
        return None
    values = [argument.value.numpy() for argument in call.args if isinstance(argument, tvm.ir.GenericConst)]
    match call.op.name, values:
        case "relax.reshape", [value] if (shape := float_shape(call)) and all(isinstance(s, int) for s in shape):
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


def _by_rows(builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """Softmax and layer norm along the last axes, in the form that `rows` needs."""
    if call.op.name not in ("relax.nn.softmax", "relax.nn.layer_norm") or not all(map(float_shape, call.args)):
        return None
    rank, attrs = call.ty.ndim, call.attrs
    if call.op.name == "relax.nn.softmax":
        last = rank > 1 and attrs.axis % rank == rank - 1
        return own(builder, "softmax", FUSES_ITS_EPILOGUE, operators.softmax, *call.args) if last else None
    axes = [int(axis) % rank for axis in attrs.axes]
    if not axes[0] or axes != list(range(axes[0], rank)) or not (attrs.center and attrs.scale):
        return None
    definition = functools.partial(operators.layer_norm, attrs.epsilon)
    return own(builder, "layer_norm", FUSES_ITS_EPILOGUE, definition, *call.args)


def plain_kernels(module: tvm.IRModule) -> tvm.IRModule:
    """An imported model as unscheduled kernels, one for each operator. Call this inside the target's scope."""
    steps = [relax.backend.DispatchSampling(), relax.backend.DispatchSortScan(), relax.transform.LegalizeOps()]
    return tvm.transform.Sequential(steps)(module)


def fused_kernels(module: tvm.IRModule) -> tvm.IRModule:
    """Likewise, but channels last, with our own operators, and fused."""
    passes = relax.transform
    module = passes.FoldConstant()(
        rewrite(rewrite(module, _lower_nms), _restore_clip, _lower_dynamic_slice, _fold_in_numpy)
    )
    module = rewrite(module, reshapes.simplify, reshapes.sink)
    module = rewrite(module, Products(), _by_rows, layout.merge_transposes, layout.sink_transposes, layout.group_norm)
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
