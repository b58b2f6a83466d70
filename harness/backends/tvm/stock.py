"""An ONNX file to an executable by TVM alone. It needs none of the interfaces that our kernels do."""

from pathlib import Path
from typing import NamedTuple

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.target import Target, codegen


class BuiltLibrary(NamedTuple):
    """`notes` are what a reader of the results should know. `kinds` are those of our kernels that it holds."""

    executable: relax.VMExecutable
    notes: list[str]
    kinds: list[str]


def host(threads: int) -> Target:
    return Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu(), "num-cores": threads})


def imported(model: Path) -> tvm.IRModule:
    return relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(model)))


def build(model: Path, target: Target) -> BuiltLibrary:
    """With TVM's defaults: DLight's schedules on a GPU, and none on a CPU."""
    return BuiltLibrary(tvm.compile(imported(model), target), [], [])
