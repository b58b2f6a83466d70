"""Judge a backend by its predictions for the model's task, where its outputs are too coarse to compare by value."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from harness.core.job import Job
from harness.core.notes import Note
from harness.core.verdict import Accuracy, Verdict
from harness.core.workload import Workload
from harness.models import split
from harness.models.dataset import Loader
from harness.models.inputs import example_of
from harness.models.restoring import configure_torch, fresh_workload
from harness.verify import estimates, judge, task_batches, task_intervals
from harness.verify.comparators import Call, Comparator, Outputs, box_counts, verdict_of, wrong_on
from harness.verify.reference import reference_calls
from harness.verify.reference.stored import Reference
from harness.verify.task_batches import Batches, FloatBatch
from harness.verify.task_intervals import Finding
from harness.verify.tasks.task import Disagreement, RunModel, Task
from harness.verify.tensors import CEILING, as_reference, limits_for

_MAX_ACCURACY_FALL = 0.01  # how far the accuracy on the user's labels may fall
_EAGER_MULTIPLE = 2  # The error budget is at least this multiple of the share of predictions that eager itself changes.
_MAX_ERROR_BUDGET = 0.5  # If eager's own changes need a larger error budget than this, agreement proves too little.
# With labels, a change of answer may be for the better, so a class is held to this share in place of the error budget.
_USUAL_SHARE_WITH_LABELS = 0.10
_NO_TASK = (
    "No task is known for this model: say what matters with --task, or give --tolerance, which judges the values."
)


def calibration(job: Job, workload: Workload) -> Iterator[list[torch.Tensor]]:
    """Return the inputs that calibrate int8: the user's examples, or else the model's own example."""
    if not job.program.has_dataset:
        return iter([example_of(workload)])
    loader = Loader.open(job, workload)
    return (tensors for _, tensors in loader.spread(loader.calibration, split.MAX_CALIBRATING))


def _run_eager(job: Job, workload: Workload, tensors: list[torch.Tensor]) -> Outputs:
    configure_torch(job.settings)  # Calls with and without TF32 may alternate.
    return reference_calls.run_model(job, workload, tensors)


@dataclass
class _StoredTask:
    """The values that are computed once and stored with the reference. Without a task, only the two options are set."""

    tolerance: float | None
    int8_budget: float | None
    other_outputs: list[str] = field(default_factory=list)  # the paths of the outputs that no prediction depends on
    eager_share: float = 0.0  # the share of predictions that eager itself changes at this precision
    eager_class_shares: dict[int, float] = field(default_factory=dict)  # the same for each class
    float_accuracy: dict[str, Any] | None = None  # the fields of an `Accuracy`, if labels decide
    examples: int = 0  # the number of examples that are judged, whether the user's or generated
    weight: float = 1.0  # what each of them counts for, which is less than 1 if some are copies of others
    fitting_share: float = 1.0  # the share of the user's examples that fit the job's sizes


class TaskComparator(Comparator):
    """Compares a backend's predictions with the float model's.

    This rule is for int8, and for a reduced precision whose values are hidden by NMS or are too far off even in eager.
    """

    def __init__(self, job: Job, reference: Reference, task: type[Task]) -> None:
        super().__init__(job, reference, task)
        self._first_outputs: dict[int, Outputs] = {}
        self._int8 = job.judged_precision == "int8"

    @cached_property
    def _stored(self) -> _StoredTask:
        return self.reference.load_extra("task", _StoredTask)

    def float_workload(self, task: Task) -> Workload:
        """Return the workload whose accuracy an int8 backend must keep, which is the backend's workload in fp32."""
        return task.workload

    def prepare(self, tolerance: float | None, int8_budget: float | None) -> None:
        stored = _StoredTask(tolerance, int8_budget if self._int8 else None)
        if self.job.program.task:
            task = self.task(self.job, self.reference)
            stored.other_outputs = task.other_outputs()
            if self._int8:
                self._prepare_int8(task, stored)
            else:
                self._prepare_half(task, stored)
        self.reference.save_extra("task", stored)

    def _float_batches(self, task: Task, batches: Batches, stored: _StoredTask) -> Iterator[FloatBatch]:
        """Run the float model once over all batches. Store its predictions, and yield each batch with its results."""
        writer = task_batches.Writer(self.reference)
        run = partial(_run_eager, self.job.in_fp32(), task.workload)
        for float_batch in batches.through_float_model(run):
            writer.add(float_batch.expected)
            stored.examples += len(float_batch.batch.names or float_batch.expected.predictions)
            yield float_batch
        writer.close()
        stored.weight, stored.fitting_share = batches.weight_and_fit()

    def _prepare_int8(self, task: Task, stored: _StoredTask) -> None:
        job = self.job.in_fp32()
        scorer = task.scorer(job, task.workload) if task.labels_decide_int8 else None
        scored = self.float_workload(task) if scorer else task.workload
        for (names, batch), outputs, _ in self._float_batches(task, Batches(task), stored):
            if scorer:
                if scored is not task.workload:
                    outputs = _run_eager(job, scored, batch.tensors)
                scorer.add(names, batch, outputs)
        if scorer and (accuracy := scorer.result()):
            stored.float_accuracy = asdict(accuracy)

    def _prepare_half(self, task: Task, stored: _StoredTask) -> None:
        batches = Batches(task)
        eager = fresh_workload(self.job)

        def pairs() -> Iterator[tuple[Any, Any]]:
            for batch, _, expected in self._float_batches(task, batches, stored):
                configure_torch(self.job.settings)
                predictions = task.predict_in_eager(eager, batch.batch.tensors)
                yield from zip(expected.predictions, batches.predictions(batch, predictions), strict=True)

        in_eager = task.disagreement(pairs(), task.error_budget)
        stored.eager_share = in_eager.error.value
        stored.eager_class_shares = task_intervals.class_shares(in_eager.by_class or {})

    def remember(self, call: Call) -> None:
        self._first_outputs.setdefault(call.input, call.outputs)

    def compare(self, call: Call) -> judge.OutputDiff:
        """Compare the call with the backend's own first outputs for that input, so that a later change is noticed."""
        first = as_reference(self._first_outputs[call.input], self.reference.answer(call.input))
        diff = judge.worst(first, dict.fromkeys(first, CEILING), call.outputs, source="its own first answer")
        return judge.OutputDiff(diff.error, diff.budget, diff.detail)

    def judge(self, calls: Sequence[Call]) -> Verdict:
        diff, call = max(((self.compare(call), call) for call in calls), key=lambda pair: pair[0].closeness)
        if diff.wrong and not self.reference.stateful:
            return wrong_on(call, diff)
        return verdict_of("ok", None, math.nan, math.nan)

    def conclude(self, calls: Sequence[Call], run: RunModel) -> Verdict:
        if (repeatable := self.judge(calls)).status == "wrong":
            return repeatable
        if not self.job.program.task:
            reason = Note.join([self.reference.input_problem, _NO_TASK])
            return verdict_of("unverified", reason, math.nan, math.nan)
        verdict = self._judge_task(self.task(self.job, self.reference), run)
        if verdict.status == "ok" and (on_other_outputs := self._judge_other_outputs(calls)):
            return replace(
                on_other_outputs,
                notes=verdict.notes,
                boxes=verdict.boxes,
                accuracy=verdict.accuracy,
                examples_compared=verdict.examples_compared,
            )
        return verdict

    def _unfit_reason(self, float_accuracy: Accuracy | None, budget: float) -> str | None:
        """Return why agreement on the task would prove too little on any number of examples, or None."""
        eager_share = self._stored.eager_share
        if self.reference.input_problem:
            return self.reference.input_problem
        if self.reference.stateful or math.inf in self.reference.budgets[0].values():
            return "The model's answers change from call to call, so they cannot be judged by the task."
        if float_accuracy and float_accuracy.as_score().value <= max(budget, _MAX_ACCURACY_FALL):
            figure = f"The float model's {float_accuracy.metric} is {float_accuracy.value:.2%}"
            return f"{figure}, so any answers would pass; check --labels."
        if _EAGER_MULTIPLE * eager_share > _MAX_ERROR_BUDGET:
            return f"Eager itself changes {eager_share:.0%} of its answers, so agreement would prove little."
        return None

    def _run_backend(
        self, task: Task, batches: Batches, run: RunModel, budget: float
    ) -> tuple[Disagreement, Accuracy | None]:
        """Run the backend once over all batches, and return its disagreement with the float model and its accuracy."""
        scorer = task.scorer(self.job, task.workload)

        def pairs() -> Iterator[tuple[Any, Any]]:
            for expected in task_batches.stored(self.reference):
                names, batch = restored = batches.restored(expected)
                outputs = task.own_outputs(task.workload, run, batch.tensors, run(batch.tensors))
                if scorer:
                    scorer.add(names, batch, outputs)
                predictions = batches.predictions(restored, task.predict(outputs, batch.tensors))
                yield from zip(expected.predictions, predictions, strict=True)

        disagreement = task.disagreement(pairs(), budget)
        return disagreement, scorer.result() if scorer else None

    def _judge_task(self, task: Task, run: RunModel) -> Verdict:
        """Judge int8 with labels by its fall in accuracy, and anything else by the share of predictions that differ."""
        stored = self._stored
        float_accuracy = Accuracy(**stored.float_accuracy) if stored.float_accuracy else None
        budget = _MAX_ACCURACY_FALL if float_accuracy else max(task.error_budget, _EAGER_MULTIPLE * stored.eager_share)
        if stored.int8_budget is not None:
            budget = stored.int8_budget
        batches = Batches(task)
        disagreement, accuracy = self._run_backend(task, batches, run, budget)

        compared = f"{disagreement.compared:,} {task.noun}{'' if batches.are_users else ' on generated inputs'}"
        summary = f"It is judged by the task: against the float model's {compared}, {disagreement.text}"
        error, allowed, usual_share = disagreement.error, task.allowance_text(budget), budget
        if float_accuracy:
            assert accuracy is not None
            error = estimates.fall(float_accuracy.as_score(), accuracy.as_score())
            summary += f", and {accuracy.metric} goes from {float_accuracy.value:.2%} to {accuracy.value:.2%}"
            change = "rise" if accuracy.is_error else "fall"
            allowed = f"a {change} of {100 * budget:.3g} point{'' if budget == 0.01 else 's'}"
            usual_share = max(budget, _USUAL_SHARE_WITH_LABELS)
        summary += f"; {allowed} is allowed{' (--int8-budget)' if self._int8 else ''}."

        lost_class = task_intervals.worst_class(
            disagreement.by_class or {}, usual_share, stored.eager_class_shares, task.min_class_units, stored.weight
        )
        judged = stored.weight * stored.examples
        # Eager may change an answer in any further example, so a backend is not wrong for a few that eager did not.
        max_budget = 0 if self._int8 else _EAGER_MULTIPLE * stored.eager_share + 1 / (judged + 1)
        findings = [Finding(error.weighted(stored.weight), budget, max_allowance=max_budget)]
        if lost_class:
            findings.append(Finding(lost_class.error, lost_class.allowance, f"Its error in class {lost_class.label}"))
            summary += f" {lost_class.sentence(task.class_noun)}"
        unfit = self._unfit_reason(float_accuracy, budget)
        verdict = self._decide(findings, disagreement, summary, unfit, judged)
        verdict.accuracy = accuracy
        verdict.examples_compared = stored.examples if batches.are_users else None
        if disagreement.box_faults is not None:
            verdict.boxes = box_counts(disagreement.compared, disagreement.box_faults)
        return verdict

    def _decide(
        self, findings: Sequence[Finding], disagreement: Disagreement, summary: str, unfit: str | None, judged: float
    ) -> Verdict:
        """Return the verdict that the intervals give. `judged` is the number of independent examples behind them."""
        unfit_inputs = self._int8 and self.reference.input_problem is not None
        can_be_wrong = not (disagreement.weakness or self.reference.stateful or unfit_inputs)
        beyond = [finding for finding in findings if finding.is_beyond]
        # The allowance of a half precision is twice eager's own error, so no sample is needed to put eager within it.
        is_within_by_definition = self.runs_eager and not self._int8
        undecided = [finding for finding in findings if not finding.is_within]
        if is_within_by_definition:
            undecided = [finding for finding in undecided if finding.error.value > finding.allowance]
        finding = (beyond or undecided or findings)[0]
        notes = [summary] if disagreement.compared else []
        if beyond and can_be_wrong:
            verdict = verdict_of("wrong", summary, finding.error.value, finding.allowance)
        else:
            reason: str | Note | None = unfit or disagreement.weakness or disagreement.doubt
            needed = None
            if undecided and not beyond and not unfit and disagreement.compared:
                needed = finding.examples_needed(self.job, judged, self._stored.fitting_share)
                if needed or not disagreement.weakness:
                    reason = Note.join([disagreement.weakness, finding.undecided_reason(self.job, needed)])
            verdict = verdict_of(
                "unverified" if reason else "ok", reason, finding.error.value, finding.allowance, notes
            )
            verdict.examples_needed = needed
        if verdict.error is not None and not (is_within_by_definition and verdict.status == "ok"):
            verdict.error_low, verdict.error_high = finding.error.bounds(1)
        return verdict

    def _judge_other_outputs(self, calls: Sequence[Call]) -> Verdict | None:
        """Compare by value the outputs that the task does not use. Return None if they are all right."""
        has_tolerance = self._stored.tolerance is not None
        ceiling = limits_for(self.job.judged_precision, self.job.settings.device).ceiling
        verdict = None
        for call in calls:
            answer = self.reference.answer(call.input)
            budgets = self.reference.budgets[call.input]
            for path in (path for path in self._stored.other_outputs if path in answer):
                got = {path: call.outputs[path]} if path in call.outputs else {}
                diff = judge.worst({path: answer[path]}, {path: budgets[path]}, got)
                if diff.wrong and (has_tolerance or not self._int8):
                    return wrong_on(call, diff)
                if verdict is None and (diff.wrong or (budgets[path] > ceiling and not has_tolerance)):
                    reason = f"The task does not judge {path}; judge it with --tolerance, or drop it with --outputs."
                    verdict = verdict_of("unverified", reason, math.nan, math.nan)
                if verdict is None and path in self.reference.weak_outputs:
                    reason = f"{path} hardly depends on the input, so agreement proves little; drop it with --outputs."
                    verdict = verdict_of("unverified", reason, math.nan, math.nan)
        return verdict
