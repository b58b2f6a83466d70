"""TorchScript by its guide: traced, frozen, and optimised for inference."""

from collections.abc import Callable
from typing import Any

import torch
from tuning import keep_memory


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    keep_memory()
    traced = torch.jit.trace(module, example_inputs, strict=False, check_trace=False)
    return torch.jit.optimize_for_inference(torch.jit.freeze(traced))
