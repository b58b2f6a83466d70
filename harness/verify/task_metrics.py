"""The comparator for outputs that are too coarse to compare value by value: it checks that the task is still done.

For a new task, add a `TaskMetric` to `_TASKS`, and make `task_of` recognise its models.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.core.verdict import Verdict
from harness.core.workload import Workload
from harness.models.image_loader import ImageLoader, example_of
from harness.models.job import Job
from harness.verify import accuracy, boxes, detections, end_to_end, judge
from harness.verify.comparators import Call, Comparator, Outputs, RunModel, box_counts, verdict_of
from harness.verify.reference import reference_calls
from harness.verify.reference.stored import Reference
from harness.verify.tensors import CEILING, as_reference, limits_for

_LABELLED_BUDGET = 0.01  # how far the accuracy on the user's labels may fall
_EAGER_MULTIPLE, _LOOSEST = 2, 0.5  # of the share that eager itself changes; the largest budget that proves anything
_MOST_EVALUATED, _MOST_CALIBRATED = 256, 64  # pictures
_NO_TASK = (
    "No task is known for this model: give a classifier's Workload its names, or a detector's its postprocess; "
    "or give --tolerance, which judges the values."
)

Predict = Callable[[Outputs], list[Any]]  # a call's outputs to one prediction for each picture


class Disagreement(NamedTuple):
    """The share of predictions that differ, of `compared`. `box_faults` is for a detector."""

    share: float
    compared: int
    box_faults: Counter[str] | None = None


@dataclass(frozen=True, kw_only=True)
class TaskMetric:
    """How the predictions of one kind of model are compared with the float model's."""

    noun: str  # what the row's reason calls the predictions
    budget: float  # the share of them that may differ
    predict: Callable[[Job], Predict]  # from a backend's outputs
    predict_dense: Callable[[Job], Predict]  # from eager's, which never have NMS inside
    disagreement: Callable[[Sequence[Any], Sequence[Any]], Disagreement]
    other_outputs: Callable[[Job, Reference], list[str]]  # the paths of those that no prediction depends on


def _top_1(outputs: Outputs) -> list[int]:
    return [int(label) for label in next(iter(outputs.values())).argmax(axis=1)]


def _class_disagreement(wanted: Sequence[int], got: Sequence[int]) -> Disagreement:
    return Disagreement(sum(one != other for one, other in zip(wanted, got, strict=True)) / len(wanted), len(wanted))


def _box_disagreement(wanted: Sequence[boxes.Detections], got: Sequence[boxes.Detections]) -> Disagreement:
    faults = Counter(fault.kind for pair in zip(wanted, got, strict=True) for fault in boxes.drift(*pair).faults)
    compared, found = (sum(len(one["scores"]) for one in side) for side in (wanted, got))
    return Disagreement((faults["missing"] + faults["extra"]) / max(compared + found, 1), compared, faults)


def _outputs_without_boxes(job: Job, reference: Reference) -> list[str]:
    """The paths of the outputs that can be changed without changing any box."""
    if job.spec.end_to_end:
        return []
    paths, detect = reference.paths[0], end_to_end.ReferenceDetector(job)

    def matters(values: Outputs, path: str) -> bool:
        try:
            pictures = zip(detect(values), detect(dict(values) | {path: -1 - values[path]}), strict=True)
        except detections.POSTPROCESS_ERRORS:
            return True
        return not all(np.array_equal(before[key], after[key]) for before, after in pictures for key in before)

    for index in range(len(reference.descriptions)):
        values = {path: wanted.values for path, wanted in reference.answer(index).items()}
        paths = [path for path in paths if not matters(values, path)]
    return paths


_TASKS = {
    "classification": TaskMetric(
        noun="top-1 answers",
        budget=0.05,
        predict=lambda job: _top_1,
        predict_dense=lambda job: _top_1,
        disagreement=_class_disagreement,
        other_outputs=lambda job, reference: reference.paths[0][1:],
    ),
    "detection": TaskMetric(
        noun="boxes",
        budget=0.10,
        predict=detections.Detector,
        predict_dense=end_to_end.ReferenceDetector,
        disagreement=_box_disagreement,
        other_outputs=_outputs_without_boxes,
    ),
}


def task_of(job: Job, reference: Reference) -> str | None:
    """A key of `_TASKS`. A model is a classifier if it has labels, or a name for each of its first output's scores."""
    if job.detector_file.exists():
        return "detection"
    if accuracy.class_scores(job.plain().layout()) is None:
        return None
    first, names = next(iter(reference.answer(0).values())).values, job.plain().fresh_workload().names
    return "classification" if job.spec.labels or first.shape[1:] == (len(names or ()),) else None


def _batches(loader: ImageLoader, names: Sequence[str], most: int) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Up to `most` pictures, evenly spaced over `names`. Each batch comes with the number of pictures in it."""
    for group in loader.groups(names[:: math.ceil(len(names) / most)]):
        yield len(group), loader.batch(group).tensors


def calibration(job: Job, workload: Workload) -> Iterator[list[torch.Tensor]]:
    """The inputs that calibrate int8: the user's pictures, or else the example."""
    if not job.dataset_file.exists():
        return iter([example_of(workload)])
    loader = ImageLoader.open(job, workload)
    return (tensors for _, tensors in _batches(loader, loader.calibration, _MOST_CALIBRATED))


def _predictions(job: Job, reference: Reference, run: RunModel, predict: Predict) -> list[Any]:
    """One for each of the user's pictures, or without any, for each picture in the reference's inputs."""
    if job.dataset_file.exists() and (loader := ImageLoader.open(job, job.plain().fresh_workload())).evaluated:
        batches = _batches(loader, loader.evaluated, _MOST_EVALUATED)
        return [one for count, tensors in batches for one in predict(run(tensors))[:count]]
    return [one for index in range(len(reference.descriptions)) for one in predict(run(reference.inputs(index)))]


def _eager(job: Job) -> RunModel:
    return partial(reference_calls.run_model, job, job.fresh_workload())


def float_accuracy(job: Job) -> float | None:
    """Eager's accuracy in fp32. It stays end to end if the job is, so that the thresholds are the same."""
    in_fp32 = replace(job, settings=job.plain().settings)
    found = accuracy.measure(in_fp32, _eager(in_fp32))
    return found.value if found else None


@dataclass
class _StoredTask:
    """What is worked out once, with the reference. Only the user's options are set if the model has no known task."""

    tolerance: float | None
    int8_budget: float | None
    predictions: list[Any] = field(default_factory=list)  # the float model's
    other_outputs: list[str] = field(default_factory=list)
    eager_share: float = 0.0  # of predictions that eager itself changes at this precision
    float_accuracy: float | None = None


class TaskComparator(Comparator):
    """For int8, and for a reduced precision whose values are hidden by NMS or too far off even in eager."""

    def __init__(self, job: Job, reference: Reference) -> None:
        super().__init__(job, reference)
        self._first_outputs: dict[int, Outputs] = {}
        self._stored = reference.load_extra("task", _StoredTask)
        self._int8 = job.settings.precision == "int8"

    @staticmethod
    def prepare(job: Job, reference: Reference, tolerance: float | None, int8_budget: float | None) -> None:
        int8 = job.settings.precision == "int8"
        stored = _StoredTask(tolerance, int8_budget if int8 else None)
        if reference.task:
            task = _TASKS[reference.task]
            predict = task.predict_dense(job)
            stored.predictions = _predictions(job, reference, _eager(job.plain()), predict)
            stored.other_outputs = task.other_outputs(job, reference)
            if not int8:
                reduced = _predictions(job, reference, _eager(job.dense()), predict)
                stored.eager_share = task.disagreement(stored.predictions, reduced).share
            elif job.spec.labels:
                stored.float_accuracy = float_accuracy(job)
        reference.save_extra("task", stored)

    def remember(self, call: Call) -> None:
        self._first_outputs.setdefault(call.input, call.outputs)

    def compare(self, call: Call) -> judge.OutputDiff:
        """Compares with the backend's own first outputs for that input, so that a later change is noticed."""
        first = as_reference(self._first_outputs[call.input], self.reference.answer(call.input))
        diff = judge.worst(first, dict.fromkeys(first, CEILING), call.outputs)
        return judge.OutputDiff(diff.error, diff.budget, diff.detail.replace("the reference has", "it first gave"))

    def judge(self, calls: Sequence[Call]) -> Verdict:
        diff, call = max(((self.compare(call), call) for call in calls), key=lambda pair: pair[0].closeness)
        if diff.wrong and not self.reference.stateful:
            return verdict_of("wrong", diff.reason(call.description), diff.error, diff.budget)
        return verdict_of("ok", None, math.nan, math.nan)

    def conclude(self, calls: Sequence[Call], run: RunModel) -> Verdict:
        if (repeatable := self.judge(calls)).status == "wrong":
            return repeatable
        if not self.reference.task:
            reason = " ".join(filter(None, [self.reference.input_problem, _NO_TASK]))
            return verdict_of("unverified", reason, math.nan, math.nan)
        verdict = self._judge_task(_TASKS[self.reference.task], run)
        if verdict.status == "ok" and (others := self._judge_other_outputs(calls)):
            return replace(others, notes=verdict.notes, boxes=verdict.boxes, accuracy=verdict.accuracy)
        return verdict

    def _unverified_reason(self, found: Disagreement, budget: float) -> str | None:
        """Why agreement on the task would prove too little, if so."""
        stored = self._stored
        if self.reference.stateful or math.inf in self.reference.budgets[0].values():
            return "Its answers change from call to call, so they cannot be judged by the task."
        if not found.compared:
            return "The float model detects nothing, and empty lists prove nothing; lower --score, or give --images."
        if stored.float_accuracy is not None and stored.float_accuracy <= max(budget, _LABELLED_BUDGET):
            scores = f"The float model scores only {stored.float_accuracy:.2%}"
            return f"{scores}, so any answers would pass; check --labels."
        if self.reference.task == "classification" and len(set(stored.predictions)) < 2:
            return "The float model names one class for every input, so agreement proves nothing; give --images."
        if _EAGER_MULTIPLE * stored.eager_share > _LOOSEST:
            return f"Eager itself changes {stored.eager_share:.0%} of its answers, so agreement would prove little."
        return None

    def _judge_task(self, task: TaskMetric, run: RunModel) -> Verdict:
        """By the fall in accuracy if int8 has labels, and otherwise by the share of predictions that differ."""
        stored, reference = self._stored, self.reference
        found = task.disagreement(stored.predictions, _predictions(self.job, reference, run, task.predict(self.job)))
        measured = self.measure_accuracy(run, wrong=False)
        summary = f"It is judged by the task: against the float model's {found.compared:,} {task.noun}, "
        summary += f"{found.share:.1%} differ"
        if stored.float_accuracy is None:
            error, budget = found.share, max(task.budget, _EAGER_MULTIPLE * stored.eager_share)
        else:
            assert measured is not None
            error, budget = max(stored.float_accuracy - measured.value, 0.0), _LABELLED_BUDGET
            summary += f", and {measured.metric} goes from {stored.float_accuracy:.2%} to {measured.value:.2%}"
        if stored.int8_budget is not None:
            budget = stored.int8_budget
        allowed = f"{budget:.1%}"
        if stored.float_accuracy is not None:
            allowed = f"a fall of {100 * budget:.3g} point{'' if budget == 0.01 else 's'}"
        summary += f"; {allowed} is allowed{' (--int8-budget)' if self._int8 else ''}."

        unfit_inputs = self._int8 and reference.input_problem is not None
        if error > budget and found.compared and not (reference.stateful or unfit_inputs):
            verdict = verdict_of("wrong", summary, error, budget)
        else:
            reason = reference.input_problem or self._unverified_reason(found, budget)
            notes = [summary] if found.compared else []
            verdict = verdict_of("unverified" if reason else "ok", reason, error, budget, notes)
        verdict.accuracy = measured
        if found.box_faults is not None:
            verdict.boxes = box_counts(found.compared, found.box_faults)
        return verdict

    def _judge_other_outputs(self, calls: Sequence[Call]) -> Verdict | None:
        """Compares by value the outputs that the task does not use. None if they are right."""
        has_tolerance = self._stored.tolerance is not None
        ceiling = limits_for(self.job.settings.precision, self.job.settings.device).ceiling
        verdict = None
        for call in calls:
            answer, budgets = self.reference.answer(call.input), self.reference.budgets[call.input]
            for path in self._stored.other_outputs:
                got = {path: call.outputs[path]} if path in call.outputs else {}
                diff = judge.worst({path: answer[path]}, {path: budgets[path]}, got)
                if diff.wrong and (has_tolerance or not self._int8):
                    return verdict_of("wrong", diff.reason(call.description), diff.error, diff.budget)
                if verdict is None and (diff.wrong or (budgets[path] > ceiling and not has_tolerance)):
                    reason = f"The task does not judge {path}; give --tolerance, which judges its values."
                    verdict = verdict_of("unverified", reason, math.nan, math.nan)
        return verdict
