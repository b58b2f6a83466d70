"""TVM's runtime with its default, pinned threads. The schedules are ours, since it has none for convolutions."""

import os
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree
from tuning import exported, keep_memory

from harness import compile_for_tvm


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    keep_memory()
    os.environ |= {"TVM_NUM_THREADS": str(torch.get_num_threads()), "TVM_BIND_THREADS": "1"}
    import tvm.relax

    path, nesting = exported(module, example_inputs)
    if not (library := path.with_suffix(".so")).exists():
        compile_for_tvm(path, torch.get_num_threads()).export_library(str(library))
    main = tvm.relax.VirtualMachine(tvm.runtime.load_module(str(library)), tvm.cpu())["main"]

    def run(pictures: torch.Tensor) -> Any:
        results = main(tvm.runtime.from_dlpack(pictures))
        return _pytree.tree_unflatten(map(torch.from_dlpack, [results] if nesting.is_leaf() else results), nesting)

    return run
