"""An ONNX file to a TVM executable."""

from pathlib import Path

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.target import Target, codegen

from harness.backends.tvm import graph, schedules
from harness.backends.tvm.kernels import Vectors


def host(threads: int) -> Target:
    return Target({"kind": "llvm", "mcpu": codegen.llvm_get_system_cpu(), "num-cores": threads})


def _vectors(target: Target) -> Vectors:
    for feature, unit in (("avx512f", Vectors(16, 32)), ("avx", Vectors(8, 16)), ("neon", Vectors(4, 32))):
        if codegen.target_has_features(feature, target):
            return unit
    return Vectors(4, 16)


def build(model: Path, target: Target) -> relax.VMExecutable:
    module = relax.transform.DecomposeOpsForInference()(from_onnx(onnx.load(model)))
    with target:
        if target.kind.name == "llvm":
            unit = _vectors(target)
            module = schedules.apply(graph.fused_kernels(module, unit), unit)
        return tvm.compile(module, target)  # for a GPU, this applies TVM's default schedules
