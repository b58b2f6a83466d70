"""Find the operator that makes eager's output far less exact than float32 usually is."""

import traceback
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode, name_of
from harness.core.workload import Workload
from harness.verify.reference.rounding import DISTANCES
from harness.verify.tensors import FP32

# An operator is named only if it multiplies the error by at least this. An ordinary layer gives a factor of a few.
_MIN_GROWTH = 30


class _Growth(NamedTuple):
    factor: float  # the error of the operator's result over the largest error of its operands
    operator: str


class _Shadow(NamedTuple):
    """What a float32 tensor would be in float64."""

    values: Tensor
    error: float  # the tensor's largest error, as a share of its largest magnitude
    worst: _Growth  # the largest growth among the operators that the tensor was computed by


def _is_float32(tensor: Tensor) -> bool:
    return tensor.dtype == torch.float32


def _error(tensor: Tensor, exact: Tensor) -> float:
    if not tensor.numel() or tensor.shape != exact.shape:
        return 0.0
    difference, peak = (values.abs().nan_to_num(0, 0, 0).max().item() for values in (tensor - exact, exact))
    return difference / peak if peak else float(difference > 0)


class _Shadowed(Mode):
    """A dispatch mode that runs each float32 operator a second time, on the float64 shadows of its operands."""

    def __init__(self) -> None:
        super().__init__()
        self.shadows = WeakIdKeyDictionary()

    def _widened(self, tensor: Tensor) -> Tensor:
        if tensor in self.shadows:
            values: Tensor = self.shadows[tensor].values
            return values
        return tensor.double() if _is_float32(tensor) else tensor.clone()

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        operands = list(filter(_is_float32, trees.tensors((args, kwargs))))
        if not operands:
            return func(*args, **kwargs)
        shadows = [self.shadows[operand] for operand in operands if operand in self.shadows]
        wide_args, wide_kwargs = trees.map_tensors(self._widened, (args, kwargs))
        if wide_kwargs.get("dtype") == torch.float32:
            wide_kwargs["dtype"] = torch.float64
        result = func(*args, **kwargs)
        name = name_of(func)
        if "empty" in name:  # Its values are arbitrary.
            return result
        operand_error = max([FP32.rounding, *(shadow.error for shadow in shadows)])
        for tensor, exact in zip(trees.tensors(result), trees.tensors(func(*wide_args, **wide_kwargs)), strict=True):
            if _is_float32(tensor):
                error = _error(tensor, exact)
                growth = _Growth(error / operand_error, "cdist" if name in DISTANCES else name.lstrip("_"))
                self.shadows[tensor] = _Shadow(exact, error, max([growth, *(shadow.worst for shadow in shadows)]))
        return result


@torch.no_grad()
def operator_behind(path: str, workload: Workload, tensors: Sequence[Tensor]) -> str | None:
    """Return the operator in which the error of the output at `path` grows most, or None if none stands out.

    The module may change `tensors`.
    """
    inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), tensors)
    try:
        with _Shadowed() as mode:
            output = trees.results(workload.module(*inputs, **kwargs))[path]
    except Exception:  # An operator has no float64 form.
        traceback.print_exc()
        return None
    if not isinstance(output, Tensor) or output not in mode.shadows:
        return None
    worst: _Growth = mode.shadows[output].worst
    return worst.operator if worst.factor >= _MIN_GROWTH else None
