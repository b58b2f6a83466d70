"""Judge a backend by its predictions for the model's task, where its outputs are too coarse to compare by value."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import torch

from harness.core.job import Job
from harness.core.notes import Note
from harness.core.verdict import Verdict
from harness.core.workload import Workload
from harness.models.dataset import Loader
from harness.models.inputs import example_of
from harness.models.restoring import fresh_workload
from harness.verify import judge
from harness.verify.comparators import Call, Comparator, Outputs, box_counts, verdict_of, wrong_on
from harness.verify.reference import reference_calls
from harness.verify.reference.stored import Reference
from harness.verify.tasks.task import RunModel, Task
from harness.verify.tensors import CEILING, as_reference, limits_for

_MAX_ACCURACY_FALL = 0.01  # how far the accuracy on the user's labels may fall
_EAGER_MULTIPLE = 2  # The error budget is at least this multiple of the share of predictions that eager itself changes.
_MAX_ERROR_BUDGET = 0.5  # If eager's own changes need a larger error budget than this, agreement proves too little.
_MAX_EVALUATED = 256  # the most examples on which predictions are compared
_MAX_CALIBRATED = 64  # the most examples that calibrate int8
_NO_TASK = (
    "No task is known for this model: say what matters with --task, or give --tolerance, which judges the values."
)

Predict = Callable[[Outputs, Sequence[torch.Tensor]], list[Any]]


def calibration(job: Job, workload: Workload) -> Iterator[list[torch.Tensor]]:
    """Return the inputs that calibrate int8: the user's examples, or else the model's own example."""
    if not job.program.has_dataset:
        return iter([example_of(workload)])
    loader = Loader.open(job, workload)
    return (tensors for _, tensors in loader.spread(loader.calibration, _MAX_CALIBRATED))


def _predictions(task: Task, run: RunModel, predict: Predict) -> list[Any]:
    """Return a prediction for each evaluated example of the user's, or else for each example in the test inputs."""
    predictions = []
    has_data = task.uses_all_examples and task.job.program.has_dataset
    if has_data and (loader := Loader.open(task.job, task.workload)).evaluated:
        for count, tensors in loader.spread(loader.evaluated, _MAX_EVALUATED):
            of_batch = predict(run(tensors), tensors)
            predictions += of_batch[:count] if count < loader.reader.capacity else of_batch
        return predictions
    for tensors in map(task.reference.inputs, range(len(task.reference.descriptions))):
        predictions += predict(run(tensors), tensors)
    return predictions


def _eager(job: Job) -> RunModel:
    return partial(reference_calls.run_model, job, fresh_workload(job))


def float_accuracy(job: Job, task: type[Task], workload: Workload) -> float | None:
    """Return the accuracy of this fp32 workload in eager, or None if the labels give no figure."""
    accuracy = task.measure_accuracy(job.in_fp32(), partial(reference_calls.run_model, job, workload))
    return accuracy.value if accuracy else None


@dataclass
class _StoredTask:
    """The values that are computed once and stored with the reference. Without a task, only the two options are set."""

    tolerance: float | None
    int8_budget: float | None
    predictions: list[Any] = field(default_factory=list)  # the float model's predictions
    other_outputs: list[str] = field(default_factory=list)  # the paths of the outputs that no prediction depends on
    eager_share: float = 0.0  # the share of predictions that eager itself changes at this precision
    float_accuracy: float | None = None


class TaskComparator(Comparator):
    """Compares a backend's predictions with the float model's.

    This rule is for int8, and for a reduced precision whose values are hidden by NMS or are too far off even in eager.
    """

    def __init__(self, job: Job, reference: Reference, task: type[Task]) -> None:
        super().__init__(job, reference, task)
        self._first_outputs: dict[int, Outputs] = {}
        self._int8 = job.settings.precision == "int8"

    @cached_property
    def _stored(self) -> _StoredTask:
        return self.reference.load_extra("task", _StoredTask)

    def float_workload(self) -> Workload:
        """Return the workload whose accuracy an int8 backend must keep, which is the backend's workload in fp32."""
        return fresh_workload(self.job.in_fp32())

    def prepare(self, tolerance: float | None, int8_budget: float | None) -> None:
        job = self.job
        stored = _StoredTask(tolerance, int8_budget if self._int8 else None)
        if job.program.task:
            task = self.task(job, self.reference)
            stored.predictions = _predictions(task, _eager(job.in_fp32()), task.predict_for_reference)
            stored.other_outputs = task.other_outputs()
            if not self._int8:
                reduced = _predictions(task, _eager(job), task.predict_for_reference)
                stored.eager_share = task.disagreement(stored.predictions, reduced).share
            elif job.spec.labels and task.labels_decide_int8:
                stored.float_accuracy = float_accuracy(job, self.task, self.float_workload())
        self.reference.save_extra("task", stored)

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
            return replace(on_other_outputs, notes=verdict.notes, boxes=verdict.boxes, accuracy=verdict.accuracy)
        return verdict

    def _unverified_reason(self, doubt: str | None, budget: float) -> str | None:
        """Return why agreement on the task would prove too little, or None."""
        stored = self._stored
        if self.reference.stateful or math.inf in self.reference.budgets[0].values():
            return "The model's answers change from call to call, so they cannot be judged by the task."
        if stored.float_accuracy is not None and stored.float_accuracy <= max(budget, _MAX_ACCURACY_FALL):
            scores = f"The float model scores only {stored.float_accuracy:.2%}"
            return f"{scores}, so any answers would pass; check --labels."
        if doubt:
            return doubt
        if _EAGER_MULTIPLE * stored.eager_share > _MAX_ERROR_BUDGET:
            return f"Eager itself changes {stored.eager_share:.0%} of its answers, so agreement would prove little."
        return None

    def _judge_task(self, task: Task, run: RunModel) -> Verdict:
        """Judge int8 with labels by its fall in accuracy, and anything else by the share of predictions that differ."""
        stored = self._stored
        reference = self.reference
        disagreement = task.disagreement(stored.predictions, _predictions(task, run, task.predict))
        accuracy = self.measure_accuracy(run, wrong=False)
        compared = f"{disagreement.compared:,} {task.noun}"
        summary = f"It is judged by the task: against the float model's {compared}, {disagreement.text}"
        if stored.float_accuracy is None:
            error = disagreement.share
            budget = max(task.error_budget, _EAGER_MULTIPLE * stored.eager_share)
        else:
            assert accuracy is not None
            error = max(stored.float_accuracy - accuracy.value, 0.0)
            budget = _MAX_ACCURACY_FALL
            summary += f", and {accuracy.metric} goes from {stored.float_accuracy:.2%} to {accuracy.value:.2%}"
        if stored.int8_budget is not None:
            budget = stored.int8_budget
        allowed = task.allowance_text(budget)
        if stored.float_accuracy is not None:
            allowed = f"a fall of {100 * budget:.3g} point{'' if budget == 0.01 else 's'}"
        summary += f"; {allowed} is allowed{' (--int8-budget)' if self._int8 else ''}."

        unfit_inputs = self._int8 and reference.input_problem is not None
        weakness = task.weakness(stored.predictions)
        if error > budget and not (weakness or reference.stateful or unfit_inputs):
            verdict = verdict_of("wrong", summary, error, budget)
        else:
            reason = reference.input_problem or self._unverified_reason(weakness or disagreement.doubt, budget)
            notes = [summary] if disagreement.compared else []
            verdict = verdict_of("unverified" if reason else "ok", reason, error, budget, notes)
        verdict.accuracy = accuracy
        if disagreement.box_faults is not None:
            verdict.boxes = box_counts(disagreement.compared, disagreement.box_faults)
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
                    reason = f"The task does not judge {path}; give --tolerance, which judges its values."
                    verdict = verdict_of("unverified", reason, math.nan, math.nan)
        return verdict
