"""How much of an output hangs on operators that eager computes better than float32 demands.

A runtime may compute sigmoid as 0.5 + 0.5 tanh, which is right to a rounding at 1, but not to a rounding of a value
in the tail; tanh and its kin likewise near zero. It may add up a long sum in order, where eager adds in pairs.
Eager's own error gives no hint of either.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.verify.tensors import CEILING, Array, Expected

_EPS = float(np.finfo(np.float32).eps)
_KIN = {"sigmoid", "tanh", "erf", "softplus", "elu", "expm1", "log1p"}
_SUMS = {"sum", "mean", "var", "std", "linalg_vector_norm"}
_LONG = 1024  # terms


class Shifted(TorchDispatchMode):
    """Within this, each such operator comes out as much too high as it may. `used` says whether there was one."""

    used = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__.removesuffix("_")
        if name in _KIN and result.is_floating_point():
            self.used = True
            result.copy_(torch.where(result <= 1, (result + 2 * _EPS).clamp(max=1), result))
        elif name in _SUMS and result.is_floating_point() and args[0].numel() >= _LONG * result.numel() > 0:
            self.used = True
            size = func(args[0].abs(), *args[1:], **kwargs or {}) if name in ("sum", "mean") else result
            result.add_(size.nan_to_num(0, 0, 0), alpha=_EPS * (args[0].numel() / result.numel()) ** 0.5)
        return result


@np.errstate(invalid="ignore")
def with_slack(expected: Expected, plain: Array | None, shifted: Array | None) -> Expected:
    """Allow each value what the shift did to it, up to the ceiling on budgets."""
    if expected.exact or plain is None or shifted is None or not plain.shape == shifted.shape == expected.values.shape:
        return expected
    moved = np.nan_to_num(np.abs(shifted - plain), nan=0.0, posinf=0.0)
    return replace(expected, slack=np.minimum(moved, CEILING * expected.scale))
