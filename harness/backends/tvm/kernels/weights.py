"""Move a model's large constants out of its main function, which then takes them as arguments."""

import numpy as np
import tvm
from numpy.typing import NDArray
from tvm import relax

from harness.backends.tvm.kernels.rewriting import constant, rewrite

_MIN_DETACHED_FLOATS = 4096  # float32 constants with fewer elements stay in the library


def detach(module: tvm.IRModule) -> tuple[tvm.IRModule, list[NDArray[np.float32]]]:
    """Return the module without its large constants, and the arrays to pass after its inputs."""
    parameters: dict[relax.Expr, relax.Var] = {}

    def as_parameter(argument: relax.Expr) -> relax.Expr:
        """Return the parameter that replaces a large float32 constant, or any other constant unchanged."""
        values = constant(argument) if argument.ty.dtype == "float32" else None
        if values is None or values.size < _MIN_DETACHED_FLOATS:
            return argument
        return parameters.setdefault(argument, relax.Var(f"weights{len(parameters)}", argument.ty))

    def rule(_: relax.BlockBuilder, call: relax.Call) -> relax.Expr | None:
        if call.op.name != "relax.call_tir":
            return None
        arguments = [as_parameter(arg) if isinstance(arg, tvm.ir.GenericConst) else arg for arg in call.args[1].fields]
        return relax.Call(call.op, [call.args[0], relax.Tuple(arguments), *call.args[2:]], call.attrs, call.ty_args)

    module = rewrite(module, rule)
    # TVM checks the shape and type of the first `num_input` arguments on each call, and so skips the weights.
    main = module["main"].with_attr("num_input", len(module["main"].params))
    module["main"] = relax.Function(
        [*main.params, *parameters.values()], main.body, main.ret_ty, main.is_pure, main.attrs
    )
    return module, [np.asarray(constant(weight)) for weight in parameters]
