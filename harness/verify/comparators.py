"""The rules that turn a backend's outputs into a verdict, and the default one, which compares every value.

For a new rule, subclass `Comparator`, list the class in `Program.comparators`, and say in `choose` when it applies.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from harness.core.job import Job
from harness.core.notes import Note
from harness.core.verdict import BOX_FAULTS, Accuracy, BoxCounts, Status, Verdict
from harness.verify import detections, judge
from harness.verify.reference.stored import Reference
from harness.verify.tasks.task import Task
from harness.verify.tensors import Array, limits_for

BY_VALUES, BY_TASK = "values", "task"  # the names of the rules
STATE_ADVANCED = "Compiling ran the model, which keeps state, so its calls are out of step with the reference."

Outputs = Mapping[str, Array]
RunModel = Callable[[list[torch.Tensor]], Outputs]


class Call(NamedTuple):
    """What the backend returned for the reference's input number `input`. `description` begins the row's reason."""

    description: Note
    input: int
    outputs: Outputs


def choose(job: Job, reference: Reference, tolerance: float | None) -> str:
    """Return the name of the rule by which the job's outputs are judged.

    Values are compared in fp32, and wherever their error budgets are tight enough to catch a fault. Otherwise the task
    is judged, if the model has one. int8 is judged by values only with a `tolerance` and without a task.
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
    """Whether outputs are compared value by value with the reference in this folder."""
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
    """Return the verdict that this call is wrong by this difference."""
    verdict = verdict_of("wrong", diff.reason(call.description), diff.error, diff.budget)
    return replace(verdict, wrong_input=call.input)


def box_counts(compared: int, counts: Counter[str]) -> BoxCounts:
    return BoxCounts(compared=compared, **{kind: counts[kind] for kind in BOX_FAULTS})


class Comparator:
    """Compares every value of every output with the reference, and a detector's boxes as well.

    A subclass overrides `prepare`, `compare`, `judge` and `conclude`, as far as it needs to.
    """

    def __init__(self, job: Job, reference: Reference, task: type[Task]) -> None:
        self.job = job
        self.reference = reference
        self.task = task
        self.state_advanced = False  # whether compiling has run a model that keeps state

    def prepare(self, tolerance: float | None, int8_budget: float | None) -> None:
        """Called once, when the reference is built, to store more with `Reference.save_extra`."""

    def paths(self, index: int) -> list[str]:
        """The paths of the outputs for this input, in order."""
        return self.reference.judged_paths(index)

    def remember(self, call: Call) -> None:
        """Called with each call on a reference input, other than repeats."""

    def compare(self, call: Call) -> judge.OutputDiff:
        """How far one call is from right."""
        return judge.worst(self.reference.answer(call.input), self.reference.budgets[call.input], call.outputs)

    def judge(self, calls: Sequence[Call]) -> Verdict:
        """The verdict on these calls alone. It is also used after timing."""
        verdict = self._judge_values(calls)
        self._add_boxes(calls, verdict)
        return verdict

    def conclude(self, calls: Sequence[Call], run: RunModel) -> Verdict:
        """The verdict of verification, with the accuracy. `run` runs the backend on any further inputs."""
        verdict = self.judge(calls)
        verdict.accuracy = self.measure_accuracy(run, wrong=verdict.status == "wrong")
        return verdict

    def measure_accuracy(self, run: RunModel, wrong: bool) -> Accuracy | None:
        """None if the user gave no labels."""
        if not self.job.spec.labels:
            return None
        try:
            return self.task.measure_accuracy(self.job, run)
        except Exception:
            if wrong:  # its outputs may not even fit the post-processing
                return None
            raise

    def doubt_about_reference(self, call: Call) -> str | None:
        """Return why a call that differs from the reference may still be right, or None if the reference stands."""
        return None

    def _judge_values(self, calls: Sequence[Call]) -> Verdict:
        diffs = [self.compare(call) for call in calls]
        pairs = list(zip(diffs, calls, strict=True))
        diff, call = next((pair for pair in pairs if pair[0].wrong), max(pairs, key=lambda pair: pair[0].closeness))
        status: Status = "unverified"
        reason: str | Note | None = self.reference.unverified_reason
        # A difference that no tie explains is put up with unless it is on the example, or on all calls but one.
        counts = Counter(path for one in diffs for path in one.unexplained)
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
        excused = sum(one.excused for one in diffs)
        notes = [f"{excused} values differ only by a tie or a threshold, which is allowed."] if excused else []
        verdict = verdict_of(status, reason, diff.error, diff.budget, notes)
        return replace(verdict, wrong_input=call.input if status == "wrong" else None)

    def _add_boxes(self, calls: Sequence[Call], verdict: Verdict) -> None:
        budgets = [budget for limits in self.reference.budgets for budget in limits.values()]
        if not self.job.program.is_detector or self.state_advanced or math.inf in budgets:
            return
        found = detections.compare(self.job, self.reference, [(call.input, call.outputs) for call in calls])
        verdict.boxes, verdict.postprocess_ms = box_counts(found.compared, found.counts), found.postprocess_ms
        if found.first_faults:
            if verdict.status == "wrong":  # The outputs before NMS differ too, and that reason comes first.
                verdict.set_reason(Note(str(verdict.reason), verdict.public_reason) + f" {found.sentence()}")
            else:
                verdict.status = "wrong"
                verdict.wrong_input = found.first_faults[0]
                verdict.set_reason(found.sentence())
        elif not found.compared and verdict.status != "wrong":
            verdict.notes.append(
                Note("Nothing was detected, so no boxes were compared; the outputs before NMS decided.")
            )
        verdict.drawing = detections.drawing(self.job, self.reference, found, wrong=verdict.status == "wrong")
        if self.job.judged_precision != "fp32" and not found.first_faults:
            verdict.boxes = box_counts(found.compared, found.drift)
        elif found.excused:
            verdict.notes.append(Note(f"{found.excused} boxes differ only by a threshold, which is allowed."))
