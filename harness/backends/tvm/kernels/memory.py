"""Plan memory statically: tensors whose lifetimes do not overlap share a buffer.

Tensors are assigned greedily in order of decreasing size. TVM's own planner assigns them in program order, which lets
small tensors occupy large buffers and so needs more memory.
"""

import math
from dataclasses import dataclass

import tvm
from tvm import relax, tirx

from harness.backends.tvm.kernels.rewriting import float_shape


@dataclass
class _Lifetime:
    """A tensor's size in bytes, and the indices of the first and last steps that need the tensor."""

    size_bytes: int
    first: int
    last: int


def _lifetimes(steps: list[relax.Binding], result: relax.Expr) -> dict[relax.Var, _Lifetime]:
    """Return the lifetime of each fixed-shape float32 tensor, except for the tensors that the model returns.

    A step that is not a kernel call may return a view of its arguments, so using its result keeps those arguments
    alive.
    """
    lifetimes: dict[relax.Var, _Lifetime] = {}
    aliases: dict[relax.Var, set[relax.Var]] = {}

    def referenced_tensors(expr: relax.Expr) -> set[relax.Var]:
        """Return the allocated tensors that the expression may refer to."""
        return {tensor for variable in relax.analysis.all_vars(expr) for tensor in aliases.get(variable, ())}

    for number, step in enumerate(steps):
        callee = getattr(step.value, "op", None)
        used = referenced_tensors(step.value)
        for tensor in used:
            lifetimes[tensor].last = number
        if not isinstance(callee, tvm.ir.GlobalVar):
            aliases[step.var] = used
        if getattr(callee, "name", None) == "relax.builtin.alloc_tensor":
            shape = float_shape(step.var)
            if shape and all(isinstance(dim, int) for dim in shape):
                lifetimes[step.var] = _Lifetime(4 * math.prod(shape), number, number)
                aliases[step.var] = {step.var}
    returned = referenced_tensors(result)
    return {tensor: lifetime for tensor, lifetime in lifetimes.items() if tensor not in returned}


def _assign_buffers(lifetimes: dict[relax.Var, _Lifetime]) -> list[list[relax.Var]]:
    """Assign the tensors to buffers by first fit. Return the tensors of each buffer, largest first."""
    buffers: list[list[relax.Var]] = []
    for tensor, lifetime in sorted(lifetimes.items(), key=lambda item: -item[1].size_bytes):
        free = (
            tenants
            for tenants in buffers
            if all(
                lifetimes[tenant].last < lifetime.first or lifetime.last < lifetimes[tenant].first for tenant in tenants
            )
        )
        if (buffer := next(free, None)) is None:
            buffers.append(buffer := [])
        buffer.append(tensor)
    return buffers


def plan(module: tvm.IRModule) -> tvm.IRModule:
    """Return a lowered module in which the fixed-shape intermediate tensors are allocated in shared buffers.

    The remaining tensors are left to TVM's planner, and so is the whole model if it contains a branch.
    """
    passes = relax.transform
    # These passes make each kernel's output an explicit `alloc_tensor` step.
    explicit = [passes.ToNonDataflow(), passes.RemovePurityChecking(), passes.CallTIRRewrite()]
    main = (planned := tvm.transform.Sequential(explicit)(module))["main"]
    steps = [step for block in main.body.blocks for step in block.bindings]
    if any(isinstance(step.value, relax.If) for step in steps):
        return module
    lifetimes = _lifetimes(steps, main.body.body)
    device = tirx.const(0, "int64")
    builder = relax.BlockBuilder()
    storages: dict[relax.Var, relax.Var] = {}
    with builder.function("main", main.params, dict(main.attrs), pure=main.is_pure):
        for tensors in _assign_buffers(lifetimes):
            storage = relax.op.memory.alloc_storage(
                relax.ShapeExpr([lifetimes[tensors[0]].size_bytes]), device, "global", "float32"
            )
            storages |= dict.fromkeys(tensors, builder.emit(storage))
        for step in steps:
            if step.var in storages:
                tensor = relax.op.memory.alloc_tensor(storages[step.var], 0, step.var.ty.shape, "float32")
                step = relax.VarBinding(step.var, builder.normalize(tensor))
            builder.emit_normalized(step)
        builder.emit_func_output(main.body.body)
    planned["main"] = builder.get()["main"]
    return planned
