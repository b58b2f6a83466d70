"""Compare all outputs of one call with the reference, and work out their budgets."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.core.notes import Note
from harness.verify.tensors import FLOOR, FP32, REFERENCE, Array, BudgetLimits, ReferenceOutput, tensor_diff

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class OutputDiff:
    """The error of the output of one call that is nearest to failing.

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
        """The error as a share of the budget. It is negative where that share has no meaning."""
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
    """The output that is nearest to failing, or furthest beyond it."""
    if got.keys() != expected.keys():
        anything_goes = all(map(math.isinf, budgets.values()))
        detail = f"it returned {_names(got)} where {source} has {_names(expected)}"
        return OutputDiff(math.inf, math.inf if budgets and anything_goes else 0.0, detail)
    limits = {path: budgets.get(path, FLOOR) for path in expected}
    by_path = {path: tensor_diff(expected[path], got[path], limits[path], source) for path in expected}
    diffs = [OutputDiff(found.error, limits[path], f"{path} {found.detail}") for path, found in by_path.items()]
    return replace(
        max(diffs, key=lambda diff: diff.closeness, default=OutputDiff(0.0, 0.0, "there is no output")),
        excused=sum(found.excused for found in by_path.values()),
        unexplained=frozenset(path for path, found in by_path.items() if not found.explained),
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
    """Each output's budget, from eager's worst error on it.

    Each pair holds the reference's outputs and eager's. The budget is infinite where the two cannot agree.
    """
    budgets: dict[str, float] = {}
    for expected, eager in pairs:
        for path, wanted in expected.items():
            error = tensor_diff(wanted, eager[path]).error if path in eager else math.inf
            budget = math.inf if wanted.exact and error else wanted.budget(error, limits)
            budgets[path] = max(budgets.get(path, 0.0), budget)
    return budgets


def too_loose(budgets: Mapping[str, float], limits: BudgetLimits = FP32) -> str | None:
    """The first output whose budget would let real faults pass."""
    return next((path for path, budget in budgets.items() if budget > limits.ceiling), None)


def depends_on_input(
    references: Sequence[Mapping[str, ReferenceOutput]], budgets: Sequence[Mapping[str, float]]
) -> bool:
    """Whether giving the first input's answer to some other input would be noticed."""
    stale = {path: wanted.values for path, wanted in references[0].items()}
    diffs = (worst(other, limits, stale) for other, limits in zip(references[1:], budgets[1:], strict=True))
    return any(diff.wrong or diff.unexplained for diff in diffs)
