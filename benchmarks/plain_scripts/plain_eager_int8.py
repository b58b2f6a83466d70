"""torchao's int8 by its guide for x86, lowered to oneDNN's operators."""

from collections.abc import Callable
from typing import Any

import torch
from tuning import keep_memory, quantised


def compile(module: torch.nn.Module, example_inputs: Any) -> Callable[..., Any]:
    from torchao.quantization.pt2e.lowering import lower_pt2e_quantized_to_x86

    keep_memory()
    lowered: Callable[..., Any] = lower_pt2e_quantized_to_x86(quantised(module, example_inputs), example_inputs)
    return lowered
