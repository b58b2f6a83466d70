"""Turn a backend's outputs into a verdict. This module chooses the rule, and holds the default: compare every value.

For a new rule, subclass `Comparator`, list the class in `Program.comparators`, and say in `choose` when it applies.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from harness.core.job import Job
from harness.core.notes import Note
from harness.core.verdict import BOX_FAULTS, BoxCounts, Status, Verdict
from harness.verify import detections, judge
from harness.verify.reference.stored import Reference
from harness.verify.tasks.task import RunModel, Task
from harness.verify.tensors import Array, limits_for

BY_VALUES, BY_TASK = "values", "task"  # the names of the rules
STATE_ADVANCED = "Compiling ran the model, which keeps state, so its calls are out of step with the reference."

Outputs = Mapping[str, Array]


class Call(NamedTuple):
    """A backend's outputs for the reference's input at index `input`. `description` begins the row's reason."""

    description: Note
    input: int
    outputs: Outputs


def choose(job: Job, reference: Reference, tolerance: float | None) -> str:
    """Return the name of the rule by which the job's outputs are judged.

    Values are compared in fp32, and wherever their error budgets are tight enough to catch a fault. Otherwise the task
    is judged, if there is a task. int8 is judged by values only with a `tolerance` and without a task.
    """
    precision = job.judged_precision
    if precision == "fp32":
        return BY_VALUES
    if precision == "int8":
        return BY_TASK if tolerance is None or job.program.task else BY_VALUES
    limits = limits_for(precision, job.settings.device)
    too_loose = tolerance is None and any(judge.too_loose(budgets, limits) for budgets in reference.budgets)
    return BY_TASK if too_loose and job.program.task else BY_VALUES


def by_values(folder: Path) -> bool:
    """Return whether outputs are compared value by value with the reference in this folder."""
    return Reference.read(folder).comparator == BY_VALUES


def verdict_of(
    status: Status, reason: str | Note | None, error: float, budget: float, notes: Sequence[str] = ()
) -> Verdict:
    """Return a verdict with these fields. An error or an error budget that is not finite is stored as None."""
    verdict = Verdict(
        status=status,
        reason=None,
        error=float(error) if math.isfinite(error) else None,
        error_budget=float(budget) if math.isfinite(budget) else None,
        notes=list(map(Note, notes)),
    )
    verdict.set_reason(reason)
    return verdict


def wrong_on(call: Call, diff: judge.OutputDiff) -> Verdict:
    """Return a `wrong` verdict whose reason describes this call's difference from the reference."""
    verdict = verdict_of("wrong", diff.reason(call.description), diff.error, diff.budget)
    return replace(verdict, wrong_input=call.input)


def box_counts(compared: int, counts: Counter[str]) -> BoxCounts:
    return BoxCounts(compared=compared, **{fault: counts[fault] for fault in BOX_FAULTS})


class Comparator:
    """Compares every value of every output with the reference, and a detector's boxes as well.

    A subclass overrides `prepare`, `compare`, `judge` and `conclude`, as far as it needs to.
    """

    def __init__(self, job: Job, reference: Reference, task: type[Task]) -> None:
        self.job = job
        self.reference = reference
        self.task = task
        self.state_advanced = False  # whether compiling has run a model that keeps state
        self.runs_eager = False  # whether the backend is eager itself

    def prepare(self, tolerance: float | None, int8_budget: float | None) -> None:
        """Store whatever else the rule needs with `Reference.save_extra`. This runs once, as the reference is built."""

    def paths(self, index: int) -> list[str]:
        """Return the paths of the outputs for this input, in order."""
        return self.reference.judged_paths(index)

    def remember(self, call: Call) -> None:
        """Record a call on a test input, if the rule compares later calls with earlier calls."""

    def compare(self, call: Call) -> judge.OutputDiff:
        """Return how far this call's outputs are from the right answer."""
        return judge.worst(self.reference.answer(call.input), self.reference.budgets[call.input], call.outputs)

    def judge(self, calls: Sequence[Call]) -> Verdict:
        """Return the verdict on these calls alone. The check after timing uses this method too."""
        verdict = self._judge_values(calls)
        self._add_boxes(calls, verdict)
        return verdict

    def conclude(self, calls: Sequence[Call], run: RunModel) -> Verdict:
        """Return the verdict on the reference's inputs. A rule that needs further inputs runs them with `run`."""
        return self.judge(calls)

    def recheck(self, run: RunModel) -> Verdict | None:
        """After timing, return a fault in anything that the outputs do not show, or None."""
        return None

    def doubt_about_reference(self, call: Call) -> str | None:
        """Return why a call that differs from the reference may still be right, or None if the reference stands."""
        return None

    def _judge_values(self, calls: Sequence[Call]) -> Verdict:
        diffs = [self.compare(call) for call in calls]
        pairs = list(zip(diffs, calls, strict=True))
        diff, call = next((pair for pair in pairs if pair[0].wrong), max(pairs, key=lambda pair: pair[0].closeness))
        status: Status = "unverified"
        reason: str | Note | None = self.reference.unverified_reason
        # The search for ties does not try every way of breaking them. So a difference that it did not explain counts
        # only if it shows on the example, or if fewer than two calls are free of it.
        counts = Counter(path for call_diff in diffs for path in call_diff.unexplained)
        unexplained = [*sorted(diffs[0].unexplained), *(path for path in counts if len(calls) - counts[path] < 2)]
        if diff.wrong and self.state_advanced:
            reason = STATE_ADVANCED
        elif diff.wrong:
            status, reason = "wrong", diff.reason(call.description)
            if doubt := self.doubt_about_reference(call):
                status, reason = "unverified", Note.join([reason, doubt])
        elif not reason and unexplained:
            reason = f"{unexplained[0]} depends on ties or thresholds, but differs by more than they explain."
        elif not reason:
            status = "ok"
        excused = sum(call_diff.excused for call_diff in diffs)
        notes = [f"{excused} values differ only by a tie or a threshold, which is allowed."] if excused else []
        verdict = verdict_of(status, reason, diff.error, diff.budget, notes)
        return replace(verdict, wrong_input=call.input if status == "wrong" else None)

    def _add_boxes(self, calls: Sequence[Call], verdict: Verdict) -> None:
        budgets = [budget for input_budgets in self.reference.budgets for budget in input_budgets.values()]
        if not self.job.program.is_detector or self.state_advanced or math.inf in budgets:
            return
        comparison = detections.compare(self.job, self.reference, [(call.input, call.outputs) for call in calls])
        verdict.boxes = box_counts(comparison.compared, comparison.counts)
        verdict.postprocess_ms = comparison.postprocess_ms
        if comparison.first_faults:
            if verdict.status == "wrong":  # The outputs before NMS differ too, and that reason comes first.
                verdict.set_reason(Note(str(verdict.reason), verdict.public_reason) + f" {comparison.sentence()}")
            else:
                verdict.status = "wrong"
                verdict.wrong_input = comparison.first_faults[0]
                verdict.set_reason(comparison.sentence())
        elif not comparison.compared and verdict.status != "wrong":
            verdict.notes.append(
                Note("Nothing was detected, so no boxes were compared; the outputs before NMS decided.")
            )
        verdict.drawing = detections.drawing(self.job, self.reference, comparison, wrong=verdict.status == "wrong")
        if self.job.judged_precision != "fp32" and not comparison.first_faults:
            verdict.boxes = box_counts(comparison.compared, comparison.drift)
        elif comparison.excused:
            verdict.notes.append(Note(f"{comparison.excused} boxes differ only by a threshold, which is allowed."))
