"""PyTorch by its performance guide: channels last, inference mode, no denormals, and an allocator that keeps memory."""

from collections.abc import Callable
from typing import Any

import torch
from tuning import keep_memory


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    keep_memory()
    torch.set_flush_denormal(True)
    module = module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    @torch.inference_mode()
    def run(pictures: torch.Tensor) -> Any:
        return module(pictures.contiguous(memory_format=torch.channels_last))

    return run
