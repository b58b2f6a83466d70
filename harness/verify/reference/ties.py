"""Find the values of an output that depend on a tie or a threshold, which a correct backend may decide either way.

The reference runs several more times. In each run, called a draw, the inputs of selections and comparisons get noise
that is smaller than the width of a tie. The output values that change are recorded, along with what they became.
"""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core.tensors.dispatch import Arguments, Mode, arguments_of
from harness.verify.arrays import to_array
from harness.verify.tensors import FLOOR, TIE_WIDTH, Array, ReferenceOutput, distances, tie_scale

_SELECTIONS = {"topk", "sort", "argmax", "argmin", "max", "min"}
_THRESHOLDS = {"gt", "ge", "lt", "le", "floor", "ceil", "round", "trunc", "sign"}
_MIN_DRAWS = 6  # the draws that test a single operator for ties, and the fewest draws of the whole model
_MAX_DRAWS = 96
_MAX_FRUITLESS_DRAWS = 16  # stop after this many draws in a row have changed nothing
_MAX_SEARCH_S = 3.0  # stop after this long, once `_MIN_DRAWS` have run
_INTEGER_NOISE = 0.4  # below a half, so that the noise reorders only equal integers


def _name(func: Any) -> str:
    return str(func.overloadpacket.__name__)


def _selects(func: Any, args: Any, result: Any) -> bool:
    """Return whether this operator returns indices that it chose by comparing values."""
    name = _name(func)
    return name in _SELECTIONS and (name.startswith("arg") or isinstance(result, tuple)) and args[0].ndim > 0


def _selected(result: Any) -> Tensor:
    """Return an operator's decision, which is its only result, or the indices of a (values, indices) pair."""
    chosen: Tensor = result if isinstance(result, Tensor) else result[1]
    return chosen


def _with_tie_noise(values: Tensor, draw: int, ramp: bool) -> Tensor:
    """Return `values` in float64, each moved by at most the width of a tie.

    Draw 0 moves the values along a rising ramp if `ramp` is true, and otherwise moves them all up. Later even draws are
    random. Each odd draw has the noise of the draw before it, negated.
    """
    if draw < 2:
        noise = torch.linspace(-1 if ramp else 1, 1, values.numel(), dtype=torch.float64).view(values.shape)
    else:
        generator = torch.Generator().manual_seed(draw // 2)
        noise = 2 * torch.rand(values.shape, generator=generator, dtype=torch.float64) - 1
    wide = values.double().nan_to_num(torch.nan, 1e300, -1e300)
    width: Any = _INTEGER_NOISE
    if values.is_floating_point():
        width = TIE_WIDTH * torch.as_tensor(tie_scale(to_array(wide)), device=values.device) + 1e-300
    noisy: Tensor = wide + (-1) ** draw * noise.to(values.device) * width
    return noisy


def _result_in_draw(func: Any, args: Any, kwargs: Any, result: Any, draw: int) -> Any:
    """Return the operator's result with this draw's noise, or None if the operator has no ties or thresholds."""
    name = _name(func)
    if _selects(func, args, result):
        noisy_result = func(_with_tie_noise(args[0], draw, ramp=True), *args[1:], **kwargs)
        return noisy_result if isinstance(noisy_result, Tensor) else (result[0], noisy_result[1])
    if name == "nms":
        return func(
            args[0].double(), _with_tie_noise(args[1], draw, ramp=True), args[2] + (-1) ** (draw // 2) * TIE_WIDTH
        )
    truncates = name == "_to_copy" and not result.is_floating_point() and result.dtype != torch.bool
    if (name in _THRESHOLDS or truncates) and getattr(args[0], "dtype", None) == torch.float64:
        # A value that float32 holds exactly comes from a clamp, a count or the input, and every backend has it too.
        is_inexact = (args[0] != args[0].float()) & args[0].isfinite()
        if len(args) > 1:
            is_inexact = is_inexact & (args[0] != args[1])
        return func(torch.where(is_inexact, _with_tie_noise(args[0], draw, ramp=False), args[0]), *args[1:], **kwargs)
    return None


class _TieBreaker(Mode):
    """A dispatch mode that decides every tie and threshold by the noise of the given draw."""

    def __init__(self, draw: int) -> None:
        super().__init__()
        self._draw = draw

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        noisy_result = _result_in_draw(func, args, kwargs, result, self._draw)
        return result if noisy_result is None else noisy_result


class TieRecorder(Mode):
    """A dispatch mode that records each top-k, sort and argmax.

    `ties` counts the operator calls that met a tie or came close to a threshold.
    """

    def __init__(self) -> None:
        super().__init__()
        # Each entry holds the ranked tensor, the axis, the chosen indices, and whether no tie had come before.
        self._selections: list[tuple[Array, int, Array, bool]] = []
        self.ties = 0

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        if _selects(func, args, result):
            arguments = arguments_of(func, args, kwargs)
            ranked = args[0].flatten() if arguments["dim"] is None else args[0]
            axis = (arguments["dim"] or 0) % ranked.ndim
            self._selections.append((to_array(ranked), axis, to_array(_selected(result)), not self.ties))
        for draw in range(_MIN_DRAWS):
            if (noisy_result := _result_in_draw(func, args, kwargs, result, draw)) is None:
                break
            if not _selected(noisy_result).equal(_selected(result)):
                self.ties += 1
                break
        return result

    def expected(self, values: Array) -> ReferenceOutput:
        """Return the reference for an output with these values.

        If the output is the indices of a recorded selection, a backend's indices are judged by the values that they
        pick. That does not apply after an earlier tie, which may have changed the ranked values themselves.
        """
        if values.dtype.kind in "iu":
            for ranked, axis, indices, precedes_ties in reversed(self._selections):
                if precedes_ties and np.array_equal(indices.ravel(), values.ravel()):
                    return ReferenceOutput(values, ranked, axis)
        return ReferenceOutput(values.astype(np.float64, copy=False) if values.dtype.kind == "f" else values)


def _also_accepting(expected: ReferenceOutput, alternative: Array) -> ReferenceOutput:
    """Return `expected`, extended so that it also accepts `alternative`, which is the same output in another draw."""
    values = expected.values
    sizes = expected.tie_sizes
    if alternative.shape != values.shape:
        counts = [alternative.size, values.size, *(() if sizes is None else sizes)]
        sizes = np.array([min(counts), max(counts)])
    if sizes is not None:
        # Once the shape varies, values cannot be compared by position, so all of them depend on the ties.
        tie_dependent = np.ones(values.shape, dtype=bool)
        new_values = alternative
    else:
        tie_dependent = np.asarray(values.size > 0 and distances(expected, alternative) > FLOOR)
        if not tie_dependent.any():
            return expected
        new_values = alternative[tie_dependent]
        if expected.tie_dependent is not None:
            tie_dependent = tie_dependent | expected.tie_dependent
    earlier_values = () if expected.tie_values is None else expected.tie_values
    tie_values = np.unique(
        np.concatenate([earlier_values, values[tie_dependent].ravel(), new_values.ravel()], dtype=np.float64)
    )
    return replace(expected, tie_dependent=np.asarray(tie_dependent), tie_values=tie_values, tie_sizes=sizes)


def _tie_state(answer: Mapping[str, ReferenceOutput]) -> list[Any]:
    """Return a snapshot of what the answer records about ties, which shows whether a draw added anything."""
    parts = (part for output in answer.values() for part in (output.tie_dependent, output.tie_values, output.tie_sizes))
    return [part.tobytes() for part in parts if part is not None]


def with_ties(
    answer: dict[str, ReferenceOutput], run: Callable[[Mode], Mapping[str, Array]]
) -> dict[str, ReferenceOutput]:
    """Run the model with its ties broken in many ways, and return the answer with the changing values recorded."""
    deadline = time.monotonic() + _MAX_SEARCH_S
    last_change = 0
    for draw in range(_MAX_DRAWS):
        if draw >= _MIN_DRAWS and (draw - last_change > _MAX_FRUITLESS_DRAWS or time.monotonic() > deadline):
            break
        outputs = run(_TieBreaker(draw))
        before = _tie_state(answer)
        answer = {
            path: _also_accepting(expected, outputs[path]) if path in outputs else expected
            for path, expected in answer.items()
        }
        if _tie_state(answer) != before:
            last_change = draw
    return answer
