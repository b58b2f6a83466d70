"""Tell cheaply whether a backend's outputs are as close to eager's as correct outputs usually are.

The error is that of `tensors.py`, with eager's values as the reference. Measuring each value's sensitivity and
allowance would take several more calls of the model, so they are borrowed from the inputs that have a float64 answer.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.verify import judge
from harness.verify.reference.stored import Reference
from harness.verify.reference.test_inputs import MAX_ADDITIVE_FILL
from harness.verify.scale import fill_from_neighbours
from harness.verify.tensors import FLOOR, Array, ReferenceOutput, distances

_FILE = "screen"
# When a call that the screen stopped proves right, later calls may have this multiple of its error.
_MARGIN = 2
_MAX_WIDENING = 8  # An error budget never grows to more than this multiple of the reference's.


@dataclass(frozen=True)
class _Borrowed:
    """The largest sensitivity and allowance that each value had, by the output's path."""

    sensitivity: dict[str, Array]
    allowance: dict[str, Array]


def store(reference: Reference, answers: Sequence[Mapping[str, ReferenceOutput]]) -> None:
    """Store what the screen borrows from these answers. Outputs of another shape than the first are left out."""
    borrowed = _Borrowed({}, {})

    def keep_largest(largest: dict[str, Array], path: str, values: Array) -> None:
        if (so_far := largest.get(path, values)).shape == values.shape:
            largest[path] = np.array(np.fmax(so_far, values), np.float32, order="C")

    with np.errstate(over="ignore"):
        for answer in answers:
            for path, output in answer.items():
                if output.sensitivity is not None:
                    # A place that is masked here may hold an ordinary value for another input.
                    is_masked = output.values <= MAX_ADDITIVE_FILL
                    keep_largest(borrowed.sensitivity, path, np.where(is_masked, 0, output.sensitivity))
                if output.allowance is not None:
                    keep_largest(borrowed.allowance, path, np.broadcast_to(output.allowance, output.values.shape))
    for sensitivity in borrowed.sensitivity.values():
        if sensitivity.any() and not sensitivity.all():
            fill_from_neighbours(sensitivity, sensitivity == 0)
    reference.save_extra(_FILE, borrowed)


def _fitted(borrowed: Array | None, shape: tuple[int, ...]) -> Array | None:
    """Return the borrowed values in this shape, with their largest along each axis that has another length."""
    if borrowed is None or borrowed.ndim != len(shape) or not borrowed.size:
        return None
    differing = tuple(axis for axis, length in enumerate(shape) if borrowed.shape[axis] != length)
    return np.broadcast_to(borrowed.max(differing, keepdims=True) if differing else borrowed, shape)


class Screen:
    """Passes the calls that are within each output's error budget of eager.

    `ceiling` is the most that `widen` may raise an error budget to. `widening` holds the factor by which it has raised
    each output's error budget.
    """

    def __init__(self, reference: Reference, ceiling: float) -> None:
        self._reference = reference
        self._budgets = reference.shared_budgets()
        self._ceiling = ceiling
        self.widening: dict[str, float] = {}

    @cached_property
    def _borrowed(self) -> _Borrowed:
        return self._reference.load_extra(_FILE, _Borrowed)

    def _budget(self, path: str) -> float:
        # The outputs of a detector's NMS have other paths than the dense outputs that the reference holds.
        return self._budgets.get(path, max([FLOOR, *self._budgets.values()]))

    def _error(self, path: str, expected: Array, got: Array) -> float:
        """Return an output's error, which is infinite for a difference in its shape, in its type or in an integer."""
        if got.shape != expected.shape or (got.dtype.kind == "f") != (expected.dtype.kind == "f"):
            return math.inf
        if np.array_equal(got, expected):
            return 0.0
        if expected.dtype.kind != "f":
            return math.inf
        reference = ReferenceOutput(
            expected.astype(np.float64),
            sensitivity=_fitted(self._borrowed.sensitivity.get(path), expected.shape),
            allowance=_fitted(self._borrowed.allowance.get(path), expected.shape),
        )
        return float(distances(reference, got).max())

    def excesses(self, expected: judge.Outputs, got: judge.Outputs) -> dict[str, float]:
        """Return the error of each output that is beyond its error budget. The call passes if there is none."""
        errors = dict.fromkeys(got.keys() ^ expected.keys(), math.inf)
        errors |= {path: self._error(path, expected[path], got[path]) for path in expected if path in got}
        return {
            path: error for path, error in errors.items() if error > self._budget(path) * self.widening.get(path, 1)
        }

    def widen(self, excesses: Mapping[str, float]) -> None:
        """Let errors like these pass from now on, since the call that had them has proved right."""
        for path, error in excesses.items():
            budget = self._budget(path)
            most = min(_MAX_WIDENING * budget, self._ceiling)
            if error <= most:  # A larger error comes from a tie or from one hard input, and says nothing about others.
                self.widening[path] = min(_MARGIN * error, most) / budget
