"""Set and read PyTorch's flags for computing float32 products at a lower precision, such as TF32.

There are two sets of flags: the older `allow_tf32` and the newer `fp32_precision`. PyTorch raises an error when an
older flag is read while the two sets disagree, and `torch.export` reads the older flags. So `allow` sets both sets, and
`reduced_flags` reads only the newer set.
"""

from operator import attrgetter

import torch

_FLAGS = {"cuda": ("cuda.matmul", "cudnn.conv", "cudnn.rnn"), "cpu": ("mkldnn.matmul", "mkldnn.conv", "mkldnn.rnn")}
_PARENTS = ("cudnn", "mkldnn")  # each has a flag of its own, which the flags below it inherit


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
