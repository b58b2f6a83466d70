"""A Relax module to a TVM executable with our kernels."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import tvm
from tvm import s_tir, tirx
from tvm.target import Target, codegen

from harness.backends.tvm.kernels import graph, lowering, memory, weights
from harness.backends.tvm.kernels.lowering import Lowered
from harness.backends.tvm.kernels.writer import Cpu
from harness.backends.tvm.stock import BuiltLibrary
from harness.core.backend import Shapes

_PIPELINE = "torchderby"
_USUAL_CACHE = 2**20  # bytes, where the CPU does not tell


def cpu_of(target: Target) -> Cpu:
    """With this machine's cache."""
    threads = int(target.attrs["num-cores"])
    cache = (torch.cpu.get_capabilities().get("l2_cache_size") or _USUAL_CACHE) // 4
    for feature, lanes, registers in (("avx512f", 16, 32), ("avx", 8, 16), ("neon", 4, 32)):
        if codegen.target_has_features(feature, target):
            return Cpu(lanes, registers, threads, cache)
    return Cpu(4, 16, threads, cache)


def _pipeline() -> tuple[Any, ...]:
    """TVM's passes for its own functions, and only the last few for ours: the others cannot follow a chosen pointer."""
    usual, *finishing = tirx.get_tir_pipeline("default")
    passes = tirx.transform
    short = [
        s_tir.transform.LowerOpaqueBlock(),
        passes.ConvertSSA(),
        passes.StmtSimplify(),
        passes.FlattenBuffer(),
        passes.VectorizeLoop(),
        passes.MakePackedAPI(),
    ]

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        ours = passes.Filter(lambda function: lowering.WRITTEN in function.attrs)(module)
        result = usual(passes.Filter(lambda function: lowering.WRITTEN not in function.attrs)(module))
        result.update(tvm.transform.Sequential(short)(ours))
        return result

    return tvm.transform.module_pass(run, opt_level=0, name=_PIPELINE), *finishing


def machine_code(module: tvm.IRModule, target: Target) -> Any:
    """Compile a model, or a module of bare kernels."""
    tirx.register_tir_pipeline(_PIPELINE, _pipeline)
    return tvm.compile(module, target, tir_pipeline=_PIPELINE)


def usual_sizes(module: tvm.IRModule, shapes: Shapes) -> dict[str, int]:
    """What each symbolic size is when the inputs have these shapes."""
    return {
        side.name: size
        for parameter, shape in zip(module["main"].params, shapes, strict=False)
        for side, size in zip(getattr(parameter.ty.shape, "values", ()), shape, strict=False)
        if isinstance(side, tvm.ir.Var)
    }


def kernels(fused: tvm.IRModule, cpu: Cpu, sizes: Mapping[str, int], winograd: bool = True) -> dict[str, Lowered]:
    found = {}
    for name, function in fused.functions_items():
        if isinstance(function, tirx.PrimFunc) and (lowered := lowering.lower(function, cpu, sizes, winograd)):
            found[name.name_hint] = lowered
    return found


def build(
    module: tvm.IRModule,
    target: Target,
    shapes: Sequence[Shapes] = (),
    *,
    fuse: bool = True,
    winograd: bool = True,
    detached: bool = False,
) -> BuiltLibrary:
    """For a CPU, planned for the first of `shapes`. If `detached`, the large weights stay outside the executable."""
    sizes = usual_sizes(module, shapes[0] if shapes else ())
    with target:
        prepared = graph.fused_kernels(module) if fuse else graph.plain_kernels(module)
        ours = kernels(prepared, cpu_of(target), sizes, winograd)
        installed = lowering.install(prepared, ours)
        installed, arrays = weights.detach(installed) if detached else (installed, [])
        executable = machine_code(memory.plan(installed), target)
    notes = []
    if not fuse:
        notes.append("Its kernels are unfused, and have only general loops.")
    elif sizes:
        notes.append("Symbolic sizes get the same tiled, parallel kernels, planned for the first shape.")
    tiled = {type(one.kernel).__name__ for one in ours.values() if one.kernel}
    return BuiltLibrary(executable, notes, ["Loops", *sorted(tiled)], arrays)
