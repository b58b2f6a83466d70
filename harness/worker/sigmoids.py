"""How much of an output hangs on the last bits of a sigmoid.

A runtime may compute sigmoid as 0.5 + 0.5 tanh, which is right to a rounding at 1, but not to a rounding of a value
in the tail. A square root or logarithm after it magnifies that, and eager's own error gives no hint of it.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.verify.tensors import CEILING, Array, Expected

_SHIFT = 2 * float(np.finfo(np.float32).eps)


class Shifted(TorchDispatchMode):
    """Within this, every sigmoid comes out two roundings too high. `used` says whether there was one."""

    used = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func.overloadpacket in (torch.ops.aten.sigmoid, torch.ops.aten.sigmoid_):
            self.used = True
            result.add_(_SHIFT).clamp_(max=1)
        return result


@np.errstate(invalid="ignore")
def with_slack(expected: Expected, plain: Array | None, shifted: Array | None) -> Expected:
    """Allow each value what the shift did to it, up to the ceiling on budgets."""
    if expected.exact or plain is None or shifted is None or not plain.shape == shifted.shape == expected.values.shape:
        return expected
    moved = np.nan_to_num(np.abs(shifted - plain), nan=0.0, posinf=0.0)
    return replace(expected, slack=np.minimum(moved, CEILING * expected.scale))
