"""ONNX Runtime by its tuning guide: every optimisation, spinning threads, finer blocks of work, and no denormals."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree
from tuning import exported, keep_memory


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    import onnxruntime

    keep_memory()
    path, nesting = exported(module, example_inputs)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    options.add_session_config_entry("session.dynamic_block_base", "4")
    options.add_session_config_entry("session.set_denormal_as_zero", "1")
    session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
    name = session.get_inputs()[0].name
    return lambda pictures: _pytree.tree_unflatten(
        map(torch.from_numpy, session.run(None, {name: pictures.numpy()})), nesting
    )
