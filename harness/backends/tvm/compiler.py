"""Compile a Relax module into a TVM executable that uses our CPU kernels."""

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
_DEFAULT_L2_BYTES = 2**20  # in bytes; assumed when the CPU does not report the size of its L2 cache


def cpu_of(target: Target) -> Cpu:
    """Describe the target's vector unit and thread count. The L2 cache size is always taken from this machine."""
    threads = int(target.attrs["num-cores"])
    # torch 2.10, which detectron2 needs, lacks this function.
    capabilities: Any = getattr(torch.cpu, "get_capabilities", dict)()
    cache_floats = (capabilities.get("l2_cache_size") or _DEFAULT_L2_BYTES) // 4
    for feature, lanes, registers in (("avx512f", 16, 32), ("avx", 8, 16), ("neon", 4, 32)):
        if codegen.target_has_features(feature, target):
            return Cpu(lanes, registers, threads, cache_floats)
    return Cpu(4, 16, threads, cache_floats)


def _pipeline() -> tuple[Any, ...]:
    """Return a TIR pipeline that runs TVM's default passes on TVM's functions, and a minimal set of passes on ours.

    Our kernels choose between pointers at run time (see `writer.select_pointer`), which the other default passes cannot
    analyse.
    """
    default_passes, *finishing = tirx.get_tir_pipeline("default")
    passes = tirx.transform
    minimal_passes = [
        s_tir.transform.LowerOpaqueBlock(),
        passes.ConvertSSA(),
        passes.StmtSimplify(),
        passes.FlattenBuffer(),
        passes.VectorizeLoop(),
        passes.MakePackedAPI(),
    ]

    def run(module: tvm.IRModule, _: tvm.transform.PassContext) -> tvm.IRModule:
        ours = passes.Filter(lambda function: lowering.WRITTEN in function.attrs)(module)
        result = default_passes(passes.Filter(lambda function: lowering.WRITTEN not in function.attrs)(module))
        result.update(tvm.transform.Sequential(minimal_passes)(ours))
        return result

    return tvm.transform.module_pass(run, opt_level=0, name=_PIPELINE), *finishing


def machine_code(module: tvm.IRModule, target: Target) -> Any:
    """Compile a Relax model, or a module of TIR functions alone, with the pipeline that our kernels need."""
    tirx.register_tir_pipeline(_PIPELINE, _pipeline)
    return tvm.compile(module, target, tir_pipeline=_PIPELINE)


def usual_sizes(module: tvm.IRModule, shapes: Shapes) -> dict[str, int]:
    """Return the value of each symbolic size, by name, when the model's inputs have the given shapes."""
    return {
        dim.name: size
        for parameter, shape in zip(module["main"].params, shapes, strict=False)
        for dim, size in zip(getattr(parameter.ty.shape, "values", ()), shape, strict=False)
        if isinstance(dim, tvm.ir.Var)
    }


def kernels(fused: tvm.IRModule, cpu: Cpu, sizes: Mapping[str, int], winograd: bool = True) -> dict[str, Lowered]:
    """Schedule each TIR function that we support, and return the results by function name.

    `sizes` holds the values of the symbolic sizes to optimise for.
    """
    lowered_by_name = {}
    for name, function in fused.functions_items():
        if isinstance(function, tirx.PrimFunc) and (lowered := lowering.lower(function, cpu, sizes, winograd)):
            lowered_by_name[name.name_hint] = lowered
    return lowered_by_name


def build(
    module: tvm.IRModule,
    target: Target,
    shapes: Sequence[Shapes] = (),
    *,
    fuse: bool = True,
    winograd: bool = True,
    detached: bool = False,
) -> BuiltLibrary:
    """Compile the module for a CPU. The kernels are optimised for the first entry of `shapes`.

    If `detached` is true, the large weights are left out of the executable and returned in the result's `weights`.
    """
    sizes = usual_sizes(module, shapes[0] if shapes else ())
    with target:
        prepared = graph.fused_kernels(module) if fuse else graph.plain_kernels(module)
        lowered_by_name = kernels(prepared, cpu_of(target), sizes, winograd)
        installed = lowering.install(prepared, lowered_by_name)
        installed, arrays = weights.detach(installed) if detached else (installed, [])
        executable = machine_code(memory.plan(installed), target)
    notes = []
    if not fuse:
        notes.append("The kernels are unfused, and use only torchderby's general-purpose loops.")
    elif sizes:
        notes.append("Symbolic sizes get the same tiled, parallel kernels, planned for the first shape.")
    # "Loops" stands for the general-purpose schedule, and marks every build that has our kernels.
    kernel_types = {type(lowered.kernel).__name__ for lowered in lowered_by_name.values() if lowered.kernel}
    return BuiltLibrary(executable, notes, ["Loops", *sorted(kernel_types)], arrays)
