"""A backend's outputs, held against the reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from harness.verify.tensors import FLOOR, FP32, Array, Expected, Limits, gap

Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class Finding:
    """How one call compares, by the output that is nearest to failing. The last two are over all its outputs."""

    error: float
    budget: float
    detail: str
    excused: int = 0
    unshown: frozenset[str] = frozenset()

    @property
    def wrong(self) -> bool:
        return self.error > self.budget

    @property
    def closeness(self) -> float:
        """How near to failing: 1 is the limit."""
        if math.isinf(self.budget):
            return -2.0
        return self.error / self.budget if self.budget else math.inf if self.error else -1.0

    def reason(self, occasion: str) -> str:
        if self.budget and math.isfinite(self.error):
            return f"{occasion}, {self.detail} (error {self.error:.1e}, allowed {self.budget:.1e})."
        return f"{occasion}, {self.detail} (no such difference is allowed)."


def worst(expected: Mapping[str, Expected], budgets: Mapping[str, float], got: Outputs) -> Finding:
    """The output that is nearest to failing, or furthest beyond it."""
    if got.keys() != expected.keys():
        anything_goes = all(map(math.isinf, budgets.values()))
        detail = f"it returned {_names(got)} where the reference has {_names(expected)}"
        return Finding(math.inf, math.inf if budgets and anything_goes else 0.0, detail)
    limits = {path: budgets.get(path, FLOOR) for path in expected}
    gaps = {path: gap(expected[path], got[path], limits[path]) for path in expected}
    findings = [Finding(found.error, limits[path], f"{path} {found.detail}") for path, found in gaps.items()]
    return replace(
        max(findings, key=lambda finding: finding.closeness, default=Finding(0.0, 0.0, "there is no output")),
        excused=sum(found.excused for found in gaps.values()),
        unshown=frozenset(path for path, found in gaps.items() if not found.shown),
    )


def _names(outputs: Mapping[str, object]) -> str:
    paths = list(outputs)
    return ", ".join(paths[:4]) + (f" and {len(paths) - 4} more" if len(paths) > 4 else "") or "no numbers"


def budgets_for(trials: Sequence[tuple[Mapping[str, Expected], Outputs]], limits: Limits = FP32) -> dict[str, float]:
    """Each output's budget, from eager's worst error on it. Infinite where eager and the reference cannot agree."""
    budgets: dict[str, float] = {}
    for expected, eager in trials:
        for path, wanted in expected.items():
            error = gap(wanted, eager[path]).error if path in eager else math.inf
            budget = math.inf if wanted.exact and error else wanted.budget(error, limits)
            budgets[path] = max(budgets.get(path, 0.0), budget)
    return budgets


def too_loose(budgets: Mapping[str, float], limits: Limits = FP32) -> str | None:
    """The first output whose budget would let real faults pass."""
    return next((path for path, budget in budgets.items() if budget > limits.ceiling), None)


def depends_on_input(references: Sequence[Mapping[str, Expected]], budgets: Sequence[Mapping[str, float]]) -> bool:
    """Whether giving the first input's answer to some other input would be noticed."""
    stale = {path: wanted.values for path, wanted in references[0].items()}
    findings = (worst(other, limits, stale) for other, limits in zip(references[1:], budgets[1:], strict=True))
    return any(finding.wrong or finding.unshown for finding in findings)
