"""Compare all outputs of one call with the reference, and compute their error budgets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.notes import Note
from harness.verify.tensors import FLOOR, FP32, REFERENCE, Array, BudgetLimits, ReferenceOutput, tensor_diff

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class OutputDiff:
    """The result of comparing one call. `error`, `budget` and `detail` describe the output that is nearest to failing.

    `excused` counts the values, in all outputs, that differ but depend on a tie or a threshold. `unexplained` has the
    paths of the outputs in which no way of breaking the ties gave such a value.
    """

    error: float
    budget: float
    detail: str
    excused: int = 0
    unexplained: frozenset[str] = frozenset()

    @property
    def wrong(self) -> bool:
        return self.error > self.budget

    @property
    def closeness(self) -> float:
        """Return the error as a share of the error budget, by which outputs are ranked.

        An exact match with an error budget of zero gives -1, and an infinite error budget gives -2. So both rank below
        every output whose share is defined.
        """
        if math.isinf(self.budget):
            return -2.0
        if self.budget:
            return self.error / self.budget
        return math.inf if self.error else -1.0

    def reason(self, description: Note) -> Note:
        """Return the row's reason. `description` names the input, as in "On the example"."""
        if self.budget and math.isfinite(self.error):
            return description + f", {self.detail} (error {self.error:.1e}, allowed {self.budget:.1e})."
        return description + f", {self.detail} (no such difference is allowed)."


def worst(
    expected: Mapping[str, ReferenceOutput], budgets: Mapping[str, float], got: Outputs, source: str = REFERENCE
) -> OutputDiff:
    """Compare every output, and return the result for the output whose error is the largest share of its error budget.

    `source` is what the result's `detail` calls the origin of the expected values.
    """
    if got.keys() != expected.keys():
        nothing_is_judged = all(map(math.isinf, budgets.values()))
        detail = f"it returned {_names(got)} where {source} has {_names(expected)}"
        return OutputDiff(math.inf, math.inf if budgets and nothing_is_judged else 0.0, detail)
    budget_by_path = {path: budgets.get(path, FLOOR) for path in expected}
    by_path = {path: tensor_diff(expected[path], got[path], budget_by_path[path], source) for path in expected}
    diffs = [OutputDiff(diff.error, budget_by_path[path], f"{path} {diff.detail}") for path, diff in by_path.items()]
    return replace(
        max(diffs, key=lambda diff: diff.closeness, default=OutputDiff(0.0, 0.0, "there is no output")),
        excused=sum(diff.excused for diff in by_path.values()),
        unexplained=frozenset(path for path, diff in by_path.items() if not diff.explained),
    )


def identical(first: Outputs, second: Outputs) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(first[path], second[path]) for path in first)


def _names(outputs: Mapping[str, object]) -> str:
    paths = list(outputs)
    if len(paths) > 4:
        return f"{', '.join(paths[:4])} and {len(paths) - 4} more"
    return ", ".join(paths) or "no numbers"


def budgets_for(
    pairs: Sequence[tuple[Mapping[str, ReferenceOutput], Outputs]], limits: BudgetLimits = FP32
) -> dict[str, float]:
    """Return each output's error budget, which follows from eager's worst error on that output.

    Each pair holds the reference's outputs and eager's. The error budget is infinite if eager lacks the output, if the
    two cannot be compared value by value, or if they differ in an integer.
    """
    budgets: dict[str, float] = {}
    for answer, eager in pairs:
        for path, expected in answer.items():
            error = tensor_diff(expected, eager[path]).error if path in eager else math.inf
            budget = math.inf if expected.exact and error else expected.budget(error, limits)
            budgets[path] = max(budgets.get(path, 0.0), budget)
    return budgets


def too_loose(budgets: Mapping[str, float], limits: BudgetLimits = FP32) -> str | None:
    """Return the path of the first output whose error budget would let real faults pass, or None."""
    return next((path for path, budget in budgets.items() if budget > limits.ceiling), None)
