"""Find out which values an output of indices was chosen from, so that another choice among ties can pass."""

from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from harness.verify.tensors import Array, Expected
from harness.worker.arrays import to_array

_SELECTIONS = {"topk", "sort", "argmax", "argmin", "max", "min"}


class Selections(TorchDispatchMode):
    """Records each top-k, sort and argmax that runs within it."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seen: list[tuple[Array, int, Array]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name in _SELECTIONS and (name.startswith("arg") or isinstance(result, tuple)) and args[0].ndim:
            parameters = func._schema.arguments
            given = {parameter.name: parameter.default_value for parameter in parameters}
            given |= dict(zip(given, args, strict=False)) | (kwargs or {})
            ranked = args[0].flatten() if given["dim"] is None else args[0]
            indices = result if isinstance(result, torch.Tensor) else result[1]
            self._seen.append((to_array(ranked), (given["dim"] or 0) % ranked.ndim, to_array(indices)))
        return result

    def expected(self, values: Array) -> Expected:
        if values.dtype.kind in "iu":
            for ranked, axis, indices in reversed(self._seen):
                if np.array_equal(indices.ravel(), values.ravel()):
                    return Expected(values, ranked, axis)
        return Expected(values.astype(np.float64) if values.dtype.kind == "f" else values)
