"""Graph rewrites for the CPU. Every rule goes by an operator and its shapes."""

import math
import re
from typing import Any

import numpy as np
import tvm
from tvm import relax, tirx

from harness.backends.tvm import kernels

_FUSES_ITS_EPILOGUE = 4  # TVM's kOutEWiseFusable


def _static_shape(expr: relax.Expr) -> tuple[int, ...] | None:
    """The shape of a float32 tensor, if it is known and not empty."""
    kind = expr.ty
    if not isinstance(kind, relax.TensorType) or kind.dtype != "float32" or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    if not all(isinstance(side, tirx.IntImm) and side.value for side in kind.shape.values):
        return None
    return tuple(side.value for side in kind.shape.values)


def _rewrite(module: tvm.IRModule, rule: Any) -> tvm.IRModule:
    """Replace each call in `main` by `rule(builder, call)`, unless that is None."""

    @relax.expr_functor.mutator
    class Rewriter(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.builder_.normalize(self.visit_expr_post_order(call))
            replacement = rule(self.builder_, call) if isinstance(call.op, tvm.ir.Op) else None
            return call if replacement is None else replacement

        def visit_dataflow_var_(self, variable: relax.DataflowVar) -> relax.Expr:
            renamed = self.get_var_remap(variable)
            variable = variable if renamed is None else renamed
            value = self.lookup_binding(variable)
            return value if isinstance(value, tvm.ir.GenericConst) else variable

    rewriter = Rewriter(module)
    rewriter.builder_.update_func(module.get_global_var("main"), rewriter.visit_expr(module["main"]))
    return rewriter.builder_.get()


def _restore_clip(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """The importer lowers Clip to loops at once, which would force a transpose on both sides of every ReLU6."""
    lowered = call.op.name == "relax.call_tir" and re.fullmatch(r"(maximum|minimum)\d*", call.args[0].name_hint)
    return getattr(relax.op, lowered[1])(*call.args[1].fields) if lowered and len(call.args[1].fields) == 2 else None


def _fold_in_numpy(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
    """FoldConstant compiles a kernel for each bias and each bound of a Clip, which would be most of a build's time."""
    values = [argument.value.numpy() for argument in call.args if isinstance(argument, tvm.ir.GenericConst)]
    match call.op.name, values:
        case "relax.reshape", [value] if shape := _static_shape(call):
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


class _Packer:
    """Turns convolutions and matrix products with constant weights into `kernels.convolution`."""

    def __init__(self, unit: kernels.Vectors) -> None:
        self._unit = unit
        self._packed: dict[tuple[relax.Expr, int], relax.Expr] = {}  # shared weights stay shared

    def __call__(self, builder: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        rule = {"relax.nn.conv2d": self._conv2d, "relax.matmul": self._matmul}.get(call.op.name)
        if rule is None or not isinstance(call.args[1], tvm.ir.GenericConst):
            return None
        data, weights, result = (_static_shape(expr) for expr in (*call.args, call))
        return rule(builder, call, data, weights, result) if data and weights and result else None

    def _conv2d(self, builder: relax.BlockBuilder, call: relax.Call, *shapes: tuple[int, ...]) -> relax.Expr | None:
        attrs = call.attrs
        axes = [attrs.data_layout.index(axis) for axis in "NHWC"]
        data, result = (tuple(shape[axis] for axis in axes) for shape in (shapes[0], shapes[2]))
        depthwise = 1 < attrs.groups == data[3] == result[3]
        if attrs.kernel_layout != "OIHW" or not (depthwise or attrs.groups == 1):
            return None
        window = kernels.Window(*(tuple(map(int, part)) for part in (attrs.strides, attrs.padding, attrs.dilation)))
        if attrs.data_layout == "NHWC":
            return self._kernel(builder, call.args[0], call.args[1], window, result, depthwise)
        pixels = builder.emit(relax.op.permute_dims(call.args[0], axes))
        convolved = builder.emit(self._kernel(builder, pixels, call.args[1], window, result, depthwise))
        return relax.op.permute_dims(convolved, ["NHWC".index(axis) for axis in attrs.data_layout])

    def _matmul(self, builder: relax.BlockBuilder, call: relax.Call, *shapes: tuple[int, ...]) -> relax.Expr | None:
        data, weights, result = shapes
        if len(weights) != 2:
            return None
        rows = math.prod(data[:-1])
        pixels = builder.emit(relax.op.reshape(call.args[0], (1, 1, rows, data[-1])))
        window = kernels.Window((1, 1), (0, 0, 0, 0), (1, 1))
        product = self._kernel(builder, pixels, call.args[1], window, (1, 1, rows, result[-1]), depthwise=False)
        return relax.op.reshape(builder.emit(product), result)

    def _kernel(
        self,
        builder: relax.BlockBuilder,
        data: relax.Expr,
        weights: relax.Expr,
        window: kernels.Window,
        shape: tuple[int, ...],
        depthwise: bool,
    ) -> relax.Expr:
        tile = kernels.choose_tile(shape[2], shape[3], self._unit, depthwise)
        key = (weights, tile.channels)
        if key not in self._packed:
            values = weights.value.numpy()
            self._packed[key] = relax.const(
                kernels.pack(values if values.ndim == 4 else values.T[..., None, None], tile)
            )
        return builder.call_te(
            lambda data, packed: kernels.convolution(data, packed, window, shape, tile, depthwise),
            data,
            self._packed[key],
            primfunc_name_hint="depthwise" if depthwise else "convolution",
            primfunc_attrs={"op_pattern": _FUSES_ITS_EPILOGUE},
        )


def _channels_last(module: tvm.IRModule) -> tvm.IRModule:
    # A transposed convolution would follow its neighbours to channels last, where TVM cannot lower it.
    layouts = {"relax.nn.conv2d": ["NHWC", "OIHW"], "relax.nn.conv2d_transpose": ["NCHW", "IOHW"]}
    try:
        return relax.transform.ConvertLayout(layouts)(module)
    except tvm.error.InternalError:  # it trips on attention; each convolution then transposes for itself
        return module


def fused_kernels(module: tvm.IRModule, unit: kernels.Vectors) -> tvm.IRModule:
    """An imported model as fused, unscheduled kernels. Call this inside the target's scope."""
    passes = relax.transform
    module = _channels_last(_rewrite(module, _restore_clip))
    module = passes.FoldConstant()(_rewrite(module, _fold_in_numpy))
    module = _rewrite(module, _Packer(unit))
    return tvm.transform.Sequential(
        [
            relax.backend.DispatchSortScan(),
            passes.DeadCodeElimination(),
            passes.LegalizeOps(),
            passes.AnnotateTIROpPattern(),
            passes.FoldConstant(),
            passes.FuseOps(),
            passes.FuseTIR(),
        ]
    )(module)
