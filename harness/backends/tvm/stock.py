"""Import and compile a model with TVM alone.

This module avoids the TVM interfaces that our kernels depend on, so it also works with TVM versions that the kernels do
not support.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.target import Target, codegen


class BuiltLibrary(NamedTuple):
    """The result of a build.

    `notes` are sentences for the row's note. `kinds` lists what the build contains: the types of our CPU kernels, or
    CUDA graphs. `weights` are the arrays that the executable takes as arguments after the model's inputs.
    """

    executable: relax.VMExecutable
    notes: list[str]
    kinds: list[str]
    weights: Sequence[Any] = ()


def host(threads: int, cpu: str | None = None) -> Target:
    """Return an LLVM target for the CPU named `cpu`, which defaults to this machine's CPU."""
    return Target({"kind": "llvm", "mcpu": cpu or codegen.llvm_get_system_cpu(), "num-cores": threads})


def imported(model: Any) -> tvm.IRModule:
    """Convert an ONNX `ModelProto` to a Relax module, with operators such as batch norm decomposed for inference."""
    return relax.transform.DecomposeOpsForInference()(from_onnx(model))


def build(module: tvm.IRModule, target: Target) -> BuiltLibrary:
    """Compile the module with TVM's defaults: DLight's schedules on a GPU, and unscheduled loops on a CPU."""
    return BuiltLibrary(tvm.compile(module, target), [], [])
