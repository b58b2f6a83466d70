"""Run an ExecuTorch program, on the CPU."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

PROGRAM = "model.pte"


def bindings() -> Any:
    """Import ExecuTorch's Python bindings, without their warning that they are experimental."""
    with warnings.catch_warnings(action="ignore"):
        from executorch.extension.pybindings import portable_lib
    return portable_lib


def lowered(program: torch.export.ExportedProgram) -> Any:
    """Lower an exported program to ExecuTorch, and delegate every operator that XNNPACK supports."""
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    return to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()


def threads_in_use() -> int:
    return int(bindings()._threadpool_get_thread_count())


def function_of(program: Path | bytes, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    """Load a program from a file or from bytes, and return a function from a list of input tensors to the outputs."""
    # Reset the thread pool only if its size must change, because programs that are already loaded lose their pool.
    if threads != threads_in_use():
        bindings()._unsafe_reset_threadpool(threads)
    from executorch.runtime import Runtime

    loaded = Runtime.get().load_program(program)
    return lambda inputs: loaded.load_method("forward").execute(inputs)


def load(folder: Path, device: str, threads: int) -> Callable[[list[torch.Tensor]], Any]:
    """Load a saved folder, and return a function from a list of input tensors to the outputs."""
    return function_of(folder / "artefact" / PROGRAM, threads)
