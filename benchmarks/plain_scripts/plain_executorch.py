"""ExecuTorch by its guide for XNNPACK, with outputs that are not copied."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree
from tuning import keep_memory, stored


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    from executorch.extension.pybindings import portable_lib
    from executorch.runtime import Runtime

    keep_memory()
    if not (path := stored(module, example_inputs, ".pte")).exists():
        from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
        from executorch.exir import to_edge_transform_and_lower

        lowered = to_edge_transform_and_lower(
            torch.export.export(module, example_inputs), partitioner=[XnnpackPartitioner()]
        )
        path.write_bytes(lowered.to_executorch().buffer)
    portable_lib._unsafe_reset_threadpool(torch.get_num_threads())
    method = Runtime.get().load_program(path).load_method("forward")
    nesting = _pytree.tree_structure(module(*example_inputs))
    return lambda pictures: _pytree.tree_unflatten(method.execute([pictures], clone_outputs=False), nesting)
