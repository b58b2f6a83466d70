"""Where a model's time goes in the `tvm` backend, kernel by kernel, and how near it comes to this machine's peak.

    python -m benchmarks.tvm_kernels MODEL... [--threads N] [--top N] [--cpu NAME]

A MODEL is a built-in name, one of torchvision's classifiers, which gets random weights, or an ONNX file of one shape.
The operations counted are those of convolutions and products, done directly, so Winograd's method can exceed the peak.
"""

import argparse
import collections
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchvision
import tvm
from tvm import relax, tirx

import suites
from harness import Workload
from harness.backends.export import files
from harness.backends.tvm import compiler, importing, runtime, stock
from harness.backends.tvm.kernels import graph, lowering, memory, weights
from harness.backends.tvm.kernels.tiles import Convolution, Sums, Tile
from harness.backends.tvm.kernels.writer import Writer, index
from suites import catalog

_CALLS = 7
_PEAK_STEPS = 10_000_000
_PEAK_SUMS = 12  # independent, and so enough to keep two units busy for the four or five cycles that each takes


def _imported(name: str) -> tvm.IRModule:
    if name.endswith(".onnx"):
        return importing.imported(Path(name))[0]
    if name in catalog.MODELS:
        workload = suites.load(name)
    else:
        workload = Workload(module=torchvision.models.get_model(name).eval(), inputs=(torch.randn(1, 3, 224, 224),))
    with tempfile.TemporaryDirectory() as folder:
        files.write(workload, "onnx", Path(folder))
        return importing.imported(files.path_of("onnx", Path(folder)))[0]


def _input(kind: relax.TensorType) -> Any:
    """Noise, or ones for tokens and masks."""
    shape = [int(side) for side in kind.shape]
    return (
        np.random.default_rng(0).standard_normal(shape, np.float32)
        if kind.dtype == "float32"
        else np.ones(shape, str(kind.dtype))
    )


def _seconds(call: Callable[[], object]) -> list[float]:
    call()
    times = []
    for _ in range(_CALLS):
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return times


def peak_gflops(target: tvm.target.Target) -> float:
    """The best of a few runs of a loop of multiply-adds that never leave the registers, on every thread."""
    cpu = compiler.cpu_of(target)
    code, floats = Writer(cpu, {}), _PEAK_SUMS * cpu.lanes
    data = tirx.decl_buffer([index(cpu.threads * floats)], "float32", layout=None)
    for thread in code.parallel(cpu.threads):
        sums = Sums(code, Tile(_PEAK_SUMS, cpu.lanes))
        factor = code.let(code.load(data, thread * floats))
        for row in range(_PEAK_SUMS):  # each starts from a value of its own, or LLVM would merge them
            sums.add(row, 0, code.load(data, thread * floats + row * cpu.lanes))
        for _ in code.loop(_PEAK_STEPS):
            for row in range(_PEAK_SUMS):
                sums.add(row, 0, sums.value(row) * factor)
        sums.save(data, thread * floats)
    function = tirx.PrimFunc([data], code.body()).with_attr({"global_symbol": "main", lowering.WRITTEN: True})
    loop = compiler.machine_code(tvm.IRModule({"main": function}), target).jit()["main"]
    zeros = tvm.runtime.tensor(np.zeros(cpu.threads * floats, np.float32))
    return 2 * floats * _PEAK_STEPS * cpu.threads / min(_seconds(lambda: loop(zeros))) / 1e9


def _described(conv: Convolution) -> str:
    size, shape = ("×".join(map(str, sides)) for sides in (conv.window.size or [1], conv.shape))
    groups = f" in {conv.window.groups} groups" if conv.window.groups > 1 else ""
    return f"{size}/{max(conv.window.strides, default=1)}, {sum(conv.depths) * conv.window.groups} to {shape}{groups}"


def _times(machine: relax.VirtualMachine, call: Callable[[], object]) -> dict[str, list[float]]:
    """For each kernel, the median seconds of each of its calls in one run of the model."""
    spans: dict[str, list[float]] = collections.defaultdict(list)

    def watch(_: Any, name: str, before: bool, *__: Any) -> int:
        spans[name].append(time.perf_counter())
        return int(relax.VMInstrumentReturnKind.NO_OP)

    machine.set_instrument(watch)
    for _ in range(_CALLS):
        call()
    return {
        name.removesuffix(lowering.SUFFIX): np.median(np.diff(np.reshape(stamps, (_CALLS, -1, 2))), 0).ravel().tolist()
        for name, stamps in spans.items()
        if not name.startswith("vm.builtin")
    }


def profile(name: str, target: tvm.target.Target, top: int) -> None:
    module = _imported(name)
    with target:
        fused = graph.fused_kernels(module)
        kernels = compiler.kernels(fused, compiler.cpu_of(target), {})
        installed, arrays = weights.detach(lowering.install(fused, kernels))
        executable = compiler.machine_code(memory.plan(installed), target)
    with tempfile.TemporaryDirectory() as folder:
        executable.export_library(str(Path(folder, runtime.LIBRARY)))
        runtime.write_weights(Path(folder), arrays)
        call = runtime.Machine(tvm, Path(folder), "cpu")
    call.bind_tensors([tvm.runtime.tensor(_input(parameter.ty)) for parameter in module["main"].params])
    whole_s, peak = statistics.median(_seconds(call)), peak_gflops(target)
    times, lines, total = _times(call._machine, call), [], 0
    for kernel_name, spans in sorted(times.items(), key=lambda item: -sum(item[1])):
        rate, what = "", kernel_name
        if (lowered := kernels.get(kernel_name)) and lowered.operations:
            total += (operations := lowered.operations * len(spans))
            rate = f"{operations / sum(spans) / 1e9:.0f}"
            if lowered.kernel:
                what = f"{type(lowered.kernel).__name__.lower()} {_described(lowered.kernel.conv)}"
        lines.append(f"{sum(spans) * 1e3:9.3f} {len(spans):5} {rate:>8}  {what}")
    rate = f"{total / whole_s / 1e9:.0f} GFLOP/s; the measured peak is {peak:.0f}"
    print(f"{name}: {total / 1e9:.2f} GFLOP in {whole_s * 1e3:.2f} ms, {rate}")
    print("       ms calls  GFLOP/s  kernel", *lines[:top], "", sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", metavar="MODEL")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--top", type=int, help="show only so many kernels")
    parser.add_argument("--cpu", help="build for this CPU of LLVM's, such as haswell for AVX2 (default: this one)")
    arguments = parser.parse_args()
    os.environ |= {"TVM_NUM_THREADS": str(arguments.threads), "TVM_BIND_THREADS": "0"}
    for name in arguments.models:
        profile(name, stock.host(arguments.threads, arguments.cpu), arguments.top)


if __name__ == "__main__":
    main()
