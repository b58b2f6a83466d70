"""Share buffers between tensors, largest first. TVM's planner goes in order, and lets small tensors take large ones."""

import math
from dataclasses import dataclass

import tvm
from tvm import relax, tirx

from harness.backends.tvm.kernels.rewriting import float_shape


@dataclass
class _Life:
    """A tensor's bytes, and the numbers of the first and last step that need it."""

    size: int
    first: int
    last: int


def _lives(steps: list[relax.Binding], result: relax.Expr) -> dict[relax.Var, _Life]:
    """Of the float tensors with a fixed shape, other than the results. Whatever is not a kernel may give a view."""
    lives: dict[relax.Var, _Life] = {}
    views: dict[relax.Var, set[relax.Var]] = {}

    def behind(expr: relax.Expr) -> set[relax.Var]:
        return {tensor for variable in relax.analysis.all_vars(expr) for tensor in views.get(variable, ())}

    for number, step in enumerate(steps):
        callee, used = getattr(step.value, "op", None), behind(step.value)
        for tensor in used:
            lives[tensor].last = number
        if not isinstance(callee, tvm.ir.GlobalVar):
            views[step.var] = used
        if getattr(callee, "name", None) == "relax.builtin.alloc_tensor":
            shape = float_shape(step.var)
            if shape and all(isinstance(side, int) for side in shape):
                lives[step.var], views[step.var] = _Life(4 * math.prod(shape), number, number), {step.var}
    returned = behind(result)
    return {tensor: life for tensor, life in lives.items() if tensor not in returned}


def _shared(lives: dict[relax.Var, _Life]) -> list[list[relax.Var]]:
    """The tensors of each buffer, with the largest first."""
    buffers: list[list[relax.Var]] = []
    for tensor, life in sorted(lives.items(), key=lambda item: -item[1].size):
        free = (one for one in buffers if all(lives[t].last < life.first or life.last < lives[t].first for t in one))
        if (buffer := next(free, None)) is None:
            buffers.append(buffer := [])
        buffer.append(tensor)
    return buffers


def plan(module: tvm.IRModule) -> tvm.IRModule:
    """For a model of fused kernels. TVM's planner is left with the rest, and with a model that branches."""
    passes = relax.transform
    explicit = [passes.ToNonDataflow(), passes.RemovePurityChecking(), passes.CallTIRRewrite()]
    main = (planned := tvm.transform.Sequential(explicit)(module))["main"]
    steps = [step for block in main.body.blocks for step in block.bindings]
    if any(isinstance(step.value, relax.If) for step in steps):
        return module
    lives, device = _lives(steps, main.body.body), tirx.const(0, "int64")
    builder = relax.BlockBuilder()
    storages: dict[relax.Var, relax.Var] = {}
    with builder.function("main", main.params, dict(main.attrs), pure=main.is_pure):
        for tensors in _shared(lives):
            storage = relax.op.memory.alloc_storage(
                relax.ShapeExpr([lives[tensors[0]].size]), device, "global", "float32"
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
