"""OpenVINO by its guide for latency: that hint, pinned threads, and shared inputs and outputs."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree
from tuning import exported, keep_memory


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    import openvino

    keep_memory()
    path, nesting = exported(module, example_inputs)
    properties = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32", "ENABLE_CPU_PINNING": True}
    properties |= {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "ENABLE_HYPER_THREADING": True}
    request = openvino.Core().compile_model(path, "CPU", properties).create_infer_request()

    def run(pictures: torch.Tensor) -> Any:
        results = request.infer(pictures.numpy(), share_inputs=True, share_outputs=True).to_tuple()
        return _pytree.tree_unflatten(map(torch.from_numpy, results), nesting)

    return run
