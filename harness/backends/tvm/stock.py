"""A model to an executable by TVM alone. It needs none of the interfaces that our kernels do."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.target import Target, codegen


class BuiltLibrary(NamedTuple):
    """`notes` are what a reader of the results should know. `kinds` are those of our kernels that it holds.

    `weights` are arrays that its function takes after the inputs.
    """

    executable: relax.VMExecutable
    notes: list[str]
    kinds: list[str]
    weights: Sequence[Any] = ()


def host(threads: int, cpu: str | None = None) -> Target:
    return Target({"kind": "llvm", "mcpu": cpu or codegen.llvm_get_system_cpu(), "num-cores": threads})


def imported(model: Any) -> tvm.IRModule:
    """From an ONNX `ModelProto`."""
    return relax.transform.DecomposeOpsForInference()(from_onnx(model))


def build(module: tvm.IRModule, target: Target) -> BuiltLibrary:
    """With TVM's defaults: DLight's schedules on a GPU, and none on a CPU."""
    return BuiltLibrary(tvm.compile(module, target), [], [])
