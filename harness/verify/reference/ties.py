"""Find the values of an output that depend on a tie or a threshold, so that a backend may decide it another way."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.tensors.dispatch import Arguments, Mode, arguments_of
from harness.verify.arrays import to_array
from harness.verify.tensors import FLOOR, TIE_WIDTH, Array, ReferenceOutput, distances, sizes_of

_SELECTIONS = {"topk", "sort", "argmax", "argmin", "max", "min"}
_THRESHOLDS = {"gt", "ge", "lt", "le", "floor", "ceil", "round", "trunc", "sign"}
_LEAST_DRAWS = 6  # draws that are tried on each operator alone, and at least on the whole model
_MOST_DRAWS = 96
_PATIENCE = 16  # draws that find nothing new
_DRAWS_S = 3.0


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__)


def _selects(func: Any, args: Any, result: Any) -> bool:
    """Whether this operator returns indices that it chose by comparing values."""
    name = _name(func)
    return name in _SELECTIONS and (name.startswith("arg") or isinstance(result, tuple)) and args[0].ndim > 0


def _selected(result: Any) -> Tensor:
    chosen: Tensor = result if isinstance(result, Tensor) else result[1]
    return chosen


def _with_tie_noise(values: Tensor, draw: int, ramp: bool) -> Tensor:
    """`values` in float64, each moved by less than a tie's width. Each odd draw is the opposite of the draw before."""
    if draw < 2:
        noise = torch.linspace(-1 if ramp else 1, 1, values.numel(), dtype=torch.float64).view(values.shape)
    else:
        generator = torch.Generator().manual_seed(draw // 2)
        noise = 2 * torch.rand(values.shape, generator=generator, dtype=torch.float64) - 1
    wide = values.double().nan_to_num(torch.nan, 1e300, -1e300)
    width: Any = 0.4
    if values.is_floating_point():
        width = TIE_WIDTH * torch.as_tensor(sizes_of(to_array(wide)), device=values.device) + 1e-300
    noisy: Tensor = wide + (-1) ** draw * noise.to(values.device) * width
    return noisy


def _other_result(func: Any, args: Any, kwargs: Any, result: Any, draw: int) -> Any:
    """What this operator gives if its ties and thresholds fall as in `draw`. None if it has neither."""
    name = _name(func)
    if _selects(func, args, result):
        other = func(_with_tie_noise(args[0], draw, ramp=True), *args[1:], **kwargs)
        return other if isinstance(other, Tensor) else (result[0], other[1])
    if name == "nms":
        return func(
            args[0].double(), _with_tie_noise(args[1], draw, ramp=True), args[2] + (-1) ** (draw // 2) * TIE_WIDTH
        )
    truncates = name == "_to_copy" and not result.is_floating_point() and result.dtype != torch.bool
    if (name in _THRESHOLDS or truncates) and getattr(args[0], "dtype", None) == torch.float64:
        # A value that float32 holds exactly comes from a clamp, a count or the input, and every backend has it too.
        rounded = (args[0] != args[0].float()) & args[0].isfinite()
        if len(args) > 1:
            rounded = rounded & (args[0] != args[1])
        return func(torch.where(rounded, _with_tie_noise(args[0], draw, ramp=False), args[0]), *args[1:], **kwargs)
    return None


class _TieBreaker(Mode):
    """Within this, ties and thresholds fall as in the draw with this number."""

    def __init__(self, draw: int) -> None:
        super().__init__()
        self._draw = draw

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        other = _other_result(func, args, kwargs, result, self._draw)
        return result if other is None else other


class TieRecorder(Mode):
    """Records each top-k, sort and argmax that runs within it. `ties` counts the operators that met a tie."""

    def __init__(self) -> None:
        super().__init__()
        self._seen: list[tuple[Array, int, Array, bool]] = []
        self.ties = 0

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        if _selects(func, args, result):
            given = arguments_of(func, args, kwargs)
            ranked = args[0].flatten() if given["dim"] is None else args[0]
            axis = (given["dim"] or 0) % ranked.ndim
            self._seen.append((to_array(ranked), axis, to_array(_selected(result)), not self.ties))
        for draw in range(_LEAST_DRAWS):
            if (other := _other_result(func, args, kwargs, result, draw)) is None:
                break
            if not _selected(other).equal(_selected(result)):
                self.ties += 1
                break
        return result

    def expected(self, values: Array) -> ReferenceOutput:
        """The reference for this output.

        Indices are judged by the values that they pick, unless an earlier tie affects those.
        """
        if values.dtype.kind in "iu":
            for ranked, axis, indices, settled in reversed(self._seen):
                if settled and np.array_equal(indices.ravel(), values.ravel()):
                    return ReferenceOutput(values, ranked, axis)
        return ReferenceOutput(values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values)


def _widened(wanted: ReferenceOutput, other: Array) -> ReferenceOutput:
    """`wanted`, changed so that it also accepts this other right answer."""
    values, sizes = wanted.values, wanted.tie_sizes
    if other.shape != values.shape:
        counts = [other.size, values.size, *(() if sizes is None else sizes)]
        sizes = np.array([min(counts), max(counts)])
    if sizes is not None:
        tie_dependent, taken = np.ones(values.shape, dtype=bool), other
    else:
        tie_dependent = np.asarray(values.size > 0 and distances(wanted, other) > FLOOR)
        if not tie_dependent.any():
            return wanted
        tie_dependent, taken = (
            tie_dependent | (False if wanted.tie_dependent is None else wanted.tie_dependent),
            other[tie_dependent],
        )
    known = () if wanted.tie_values is None else wanted.tie_values
    tie_values = np.unique(np.concatenate([known, values[tie_dependent].ravel(), taken.ravel()], dtype=np.float64))
    return replace(wanted, tie_dependent=np.asarray(tie_dependent), tie_values=tie_values, tie_sizes=sizes)


def _tie_state(answer: Mapping[str, ReferenceOutput]) -> list[Any]:
    parts = (part for wanted in answer.values() for part in (wanted.tie_dependent, wanted.tie_values, wanted.tie_sizes))
    return [part.tobytes() for part in parts if part is not None]


def with_ties(
    answer: dict[str, ReferenceOutput], run: Callable[[Mode], Mapping[str, Array]]
) -> dict[str, ReferenceOutput]:
    """Run the model with its ties broken in many ways, and record in the answer which values change."""
    deadline, last_change = time.monotonic() + _DRAWS_S, 0
    for draw in range(_MOST_DRAWS):
        if draw >= _LEAST_DRAWS and (draw - last_change > _PATIENCE or time.monotonic() > deadline):
            break
        other, before = run(_TieBreaker(draw)), _tie_state(answer)
        answer = {path: _widened(wanted, other[path]) if path in other else wanted for path, wanted in answer.items()}
        if _tie_state(answer) != before:
            last_change = draw
    return answer
