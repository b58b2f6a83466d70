"""What the graph rules share: a way to replace calls, and questions about Relax expressions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from harness.backends.tvm.kernels.writer import Index, plain

Rule = Callable[[relax.BlockBuilder, relax.Call], relax.Expr | None]
# TVM's patterns of fusion: kInjective, kOutEWiseFusable and kOpaque.
INJECTIVE, FUSES_ITS_EPILOGUE, OPAQUE = 2, 4, 8


def rewrite(module: tvm.IRModule, *rules: Rule) -> tvm.IRModule:
    """Replace each call in `main` by the first `rule(builder, call)` that is not None."""

    @relax.expr_functor.mutator
    class Rewriter(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.builder_.normalize(self.visit_expr_post_order(call))
            for rule in rules if isinstance(call.op, tvm.ir.Op) else ():
                if (replacement := rule(self.builder_, call)) is not None:
                    return replacement
            return call

        def visit_dataflow_var_(self, variable: relax.DataflowVar) -> relax.Expr:
            renamed = self.get_var_remap(variable)
            variable = variable if renamed is None else renamed
            value = self.lookup_binding(variable)
            return value if isinstance(value, tvm.ir.GenericConst) else variable

    rewriter = Rewriter(module)
    rewriter.builder_.update_func(module.get_global_var("main"), rewriter.visit_expr(module["main"]))
    return rewriter.builder_.get()


def own(builder: relax.BlockBuilder, name: str, pattern: int, definition: Any, *arguments: Any) -> relax.Expr:
    """A call of one of our `operators`."""
    return builder.call_te(definition, *arguments, primfunc_name_hint=name, primfunc_attrs={"op_pattern": pattern})


def producer(builder: relax.BlockBuilder, expr: relax.Expr, name: str) -> relax.Call | None:
    """The call that gave this value, if it is of the operator `relax.NAME`."""

    def resolved(expr: relax.Expr) -> relax.Expr:
        if isinstance(expr, relax.TupleGetItem) and isinstance(whole := resolved(expr.tuple_value), relax.Tuple):
            return resolved(whole.fields[expr.index])
        value = builder.lookup_binding(expr) if isinstance(expr, relax.DataflowVar) else None
        return expr if value is None else resolved(value)

    call = resolved(expr)
    return call if isinstance(call, relax.Call) and getattr(call.op, "name", None) == f"relax.{name}" else None


def constant(expr: relax.Expr) -> NDArray[Any] | None:
    """A constant's values, not copied."""
    return np.from_dlpack(expr.value) if isinstance(expr, tvm.ir.GenericConst) else None


def float_shape(expr: relax.Expr) -> list[Index] | None:
    """The shape of a float32 tensor, if it is known, perhaps in symbols, and not empty."""
    kind = expr.ty
    if not isinstance(kind, relax.TensorType) or kind.dtype != "float32" or not isinstance(kind.shape, relax.ShapeExpr):
        return None
    shape = [plain(side) for side in kind.shape.values]
    return None if any(isinstance(side, int) and side == 0 for side in shape) else shape
