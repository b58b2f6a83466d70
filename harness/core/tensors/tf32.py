"""PyTorch's switches for computing float32 products at a lower precision, such as TF32.

There are two sets: the older `allow_tf32` and the newer `fp32_precision`. PyTorch raises when an older one is read
while the two disagree, and `torch.export` reads them. So `allow` sets both, and `reduced_flags` reads only the newer.
"""

from operator import attrgetter

import torch

_FLAGS = {"cuda": ("cuda.matmul", "cudnn.conv", "cudnn.rnn"), "cpu": ("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")}
_PARENTS = ("cudnn", "mkldnn")


def allow(allowed: bool) -> None:
    """Allow or forbid TF32, whatever a model's file has set before."""
    torch.backends.fp32_precision = "none"  # type: ignore[attr-defined]
    for name in (*_PARENTS, *_FLAGS["cuda"], *_FLAGS["cpu"]):
        attrgetter(name)(torch.backends).fp32_precision = "none"
    torch.set_float32_matmul_precision("high" if allowed else "highest")
    torch.backends.cudnn.allow_tf32 = allowed


def reduced_flags(device: str) -> list[str]:
    """Return each flag that lets this device compute below float32, with its value."""
    values = {name: attrgetter(name)(torch.backends).fp32_precision for name in _FLAGS[device]}
    return [
        f"torch.backends.{name}.fp32_precision to {value}"
        for name, value in values.items()
        if value not in ("none", "ieee")
    ]
