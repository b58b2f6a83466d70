"""Helpers for the graph rules: a pass that replaces calls, and queries on Relax expressions."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from harness.backends.tvm.kernels.writer import Index, unwrap

Rule = Callable[[relax.BlockBuilder, relax.Call], relax.Expr | None]
# Values of TVM's OpPatternKind, which tells FuseOps what an operator may be fused with: kInjective (other injective
# operators, or a reduction after it), kOutEWiseFusable (the elementwise operators after it) and kOpaque (nothing).
INJECTIVE, FUSES_ITS_EPILOGUE, OPAQUE = 2, 4, 8


def rewrite(module: tvm.IRModule, *rules: Rule) -> tvm.IRModule:
    """Apply the rules to each operator call in the module's `main`, visiting producers before their consumers.

    A rule is called as `rule(builder, call)`, and returns a replacement expression, or None if it does not apply. The
    first replacement wins.
    """

    @relax.expr_functor.mutator
    class Rewriter(relax.PyExprMutator):  # type: ignore[misc]
        def visit_call_(self, call: relax.Call) -> relax.Expr:
            call = self.builder_.normalize(self.visit_expr_post_order(call))
            for rule in rules if isinstance(call.op, tvm.ir.Op) else ():
                if (replacement := rule(self.builder_, call)) is not None:
                    return replacement
            return call

        def visit_dataflow_var_(self, variable: relax.DataflowVar) -> relax.Expr:
            """Replace a variable that is bound to a constant by the constant, so that the rules can read its value."""
            renamed = self.get_var_remap(variable)
            variable = variable if renamed is None else renamed
            value = self.lookup_binding(variable)
            return value if isinstance(value, tvm.ir.GenericConst) else variable

    rewriter = Rewriter(module)
    rewriter.builder_.update_func(module.get_global_var("main"), rewriter.visit_expr(module["main"]))
    return rewriter.builder_.get()


def call_operator(builder: relax.BlockBuilder, name: str, pattern: int, definition: Any, *arguments: Any) -> relax.Expr:
    """Return a call of the tensor expression `definition` from `operators`, with the given name and fusion pattern."""
    return builder.call_te(definition, *arguments, primfunc_name_hint=name, primfunc_attrs={"op_pattern": pattern})


def producer(builder: relax.BlockBuilder, expr: relax.Expr, name: str) -> relax.Call | None:
    """Return the call that computes `expr` if its operator is `relax.<name>`, and None otherwise."""

    def resolved(expr: relax.Expr) -> relax.Expr:
        """Follow variable bindings and tuple indexing back to the expression that defines a value."""
        if isinstance(expr, relax.TupleGetItem) and isinstance(parent := resolved(expr.tuple_value), relax.Tuple):
            return resolved(parent.fields[expr.index])
        value = builder.lookup_binding(expr) if isinstance(expr, relax.DataflowVar) else None
        return expr if value is None else resolved(value)

    call = resolved(expr)
    return call if isinstance(call, relax.Call) and getattr(call.op, "name", None) == f"relax.{name}" else None


def constant(expr: relax.Expr) -> NDArray[Any] | None:
    """Return a constant's values as a NumPy view, or None if the expression is not a constant."""
    return np.from_dlpack(expr.value) if isinstance(expr, tvm.ir.GenericConst) else None


def float_shape(expr: relax.Expr) -> list[Index] | None:
    """Return the shape of a float32 tensor, which may contain symbolic sizes.

    Return None for any other type, for an unknown shape, and for a tensor without elements.
    """
    expr_type = expr.ty
    if (
        not isinstance(expr_type, relax.TensorType)
        or expr_type.dtype != "float32"
        or not isinstance(expr_type.shape, relax.ShapeExpr)
    ):
        return None
    shape = [unwrap(dim) for dim in expr_type.shape.values]
    return None if any(isinstance(dim, int) and dim == 0 for dim in shape) else shape
