"""Take a model's large constants out of its function, which then takes them as arguments."""

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from harness.backends.tvm.kernels.rewriting import constant, rewrite

_LARGE = 4096  # floats


def detach(module: tvm.IRModule) -> tuple[tvm.IRModule, list[NDArray[np.float32]]]:
    """The module, and the arrays that follow its inputs."""
    parameters: dict[relax.Expr, relax.Var] = {}

    def outside(argument: relax.Expr) -> relax.Expr:
        values = constant(argument) if argument.ty.dtype == "float32" else None
        if values is None or values.size < _LARGE:
            return argument
        return parameters.setdefault(argument, relax.Var(f"weights{len(parameters)}", argument.ty))

    def rule(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        if call.op.name != "relax.call_tir":
            return None
        arguments = [outside(one) if isinstance(one, tvm.ir.GenericConst) else one for one in call.args[1].fields]
        return relax.Call(call.op, [call.args[0], relax.Tuple(arguments), *call.args[2:]], call.attrs, call.ty_args)

    module = rewrite(module, rule)
    main = module["main"].with_attr("num_input", len(module["main"].params))  # only those are checked in each call
    module["main"] = relax.Function(
        [*main.params, *parameters.values()], main.body, main.ret_ty, main.is_pure, main.attrs
    )
    return module, [np.asarray(constant(one)) for one in parameters]
