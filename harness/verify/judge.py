"""A backend's outputs, held against the reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from harness.verify.tensors import CEILING, Array, Expected, gap

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class Finding:
    """How one output of one call compares."""

    error: float
    budget: float
    detail: str

    @property
    def wrong(self) -> bool:
        return self.error > self.budget

    @property
    def closeness(self) -> float:
        """How near to failing: 1 is the limit."""
        return self.error / self.budget if self.budget else math.inf if self.error else -1.0

    def reason(self, occasion: str) -> str:
        measured = self.budget and math.isfinite(self.error)
        figures = f" (error {self.error:.1e}, allowed {self.budget:.1e})" if measured else ""
        return f"{occasion}, {self.detail}{figures}."


def worst(expected: Mapping[str, Expected], budgets: Mapping[str, float], got: Outputs) -> Finding:
    """The output that is nearest to failing, or furthest beyond it."""
    if got.keys() != expected.keys():
        return Finding(math.inf, 0.0, f"it returned {_names(got)} where the reference has {_names(expected)}")
    gaps = {path: gap(expected[path], got[path]) for path in expected}
    findings = [Finding(found.error, budgets[path], f"{path} {found.detail}") for path, found in gaps.items()]
    return max(findings, key=lambda finding: finding.closeness, default=Finding(0.0, 0.0, "there is no output"))


def _names(outputs: Mapping[str, object]) -> str:
    paths = list(outputs)
    return ", ".join(paths[:4]) + (f" and {len(paths) - 4} more" if len(paths) > 4 else "") or "no numbers"


def budgets_for(trials: Sequence[tuple[Mapping[str, Expected], Outputs]]) -> dict[str, float]:
    """Each output's budget, from eager's worst error on it. Infinite where eager and the reference cannot agree."""
    budgets: dict[str, float] = {}
    for expected, eager in trials:
        for path, wanted in expected.items():
            error = gap(wanted, eager[path]).error if path in eager else math.inf
            budget = math.inf if wanted.exact and error else wanted.budget(error)
            budgets[path] = max(budgets.get(path, 0.0), budget)
    return budgets


def too_loose(budgets: Mapping[str, float]) -> str | None:
    """The first output whose budget would let real faults pass."""
    return next((path for path, budget in budgets.items() if budget > CEILING), None)


def depends_on_input(references: Sequence[Mapping[str, Expected]], budgets: Mapping[str, float]) -> bool:
    """Whether giving the first input's answer to some other input would be caught."""
    stale = {path: wanted.values for path, wanted in references[0].items()}
    return any(worst(other, budgets, stale).wrong for other in references[1:])
