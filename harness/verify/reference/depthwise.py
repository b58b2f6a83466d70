"""Compute a depthwise convolution in float64 quickly.

On a CPU, PyTorch has no kernel for it, and makes one convolution for each channel. That takes most of the reference's
time on networks such as MobileNet and ConvNeXt. Here, each position of the kernel takes one step for all channels.
"""

import itertools
import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def applies(arguments: dict[str, Any]) -> bool:
    """Return whether this call of `aten.convolution` is depthwise, and would take fewer steps with `convolve`."""
    values, weight = arguments["input"], arguments["weight"]
    kernel = weight.shape[2:]
    return (
        values.is_cpu
        and values.dtype == weight.dtype == torch.float64
        and not arguments["transposed"]
        and values.shape[1] == len(weight) == arguments["groups"] > math.prod(kernel)
        and all(len(arguments[name]) == len(kernel) for name in ("stride", "padding", "dilation"))
    )


def convolve(arguments: dict[str, Any]) -> Tensor:
    """Return the result of a call that `applies` accepts."""
    weight, bias = arguments["weight"], arguments["bias"]
    kernel = weight.shape[2:]
    by_channel = (-1, *[1] * len(kernel))
    windows = functional.pad(arguments["input"], [side for side in reversed(arguments["padding"]) for _ in range(2)])
    for axis, (size, stride, gap) in enumerate(zip(kernel, arguments["stride"], arguments["dilation"], strict=True), 2):
        windows = windows.unfold(axis, gap * (size - 1) + 1, stride)[..., ::gap]
    positions: list[Any] = [(..., *position) for position in itertools.product(*map(range, kernel))]
    result = torch.zeros_like(windows[positions[0]])
    for position in positions:
        result.addcmul_(windows[position], weight[position].view(by_channel))
    return result if bias is None else result.add_(bias.view(by_channel))
