"""The examiner for outputs too coarse to be held to a budget value by value: it asks whether the task is still done."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from harness.core.workload import Workload
from harness.verify import boxes, judge
from harness.verify.tensors import CEILING, Expected
from harness.worker import detections, end_to_end, fresh, marking, trials
from harness.worker.examiner import Answer, Call, Examiner, Outputs, Verdict, box_counts, verdict_of
from harness.worker.gallery import Gallery, example_of
from harness.worker.job import Job
from harness.worker.reference import Reference

# The share of answers that may differ from the float model's, and the fall in a labelled metric that is put up with.
BUDGETS = {"top-1": 0.05, "boxes": 0.10, "labels": 0.01}
_EAGER_MULTIPLE, _LOOSEST = 2, 0.5
_MOST_JUDGED, _MOST_CALIBRATED = 256, 64  # pictures
_MADE_UP = 8  # calls to calibrate on, without pictures


class Disagreement(NamedTuple):
    share: float
    compared: int
    faults: Counter[str]


def task_of(job: Job) -> str | None:
    if job.detector_file.exists():
        return "boxes"
    return None if marking.class_scores(job.plain().layout()) is None else "top-1"


def _album(job: Job, workload: Workload, most: int, step: int = 1) -> Iterator[tuple[int, list[torch.Tensor]]]:
    """Calls on pictures from all over the folder, each with the number of pictures in it."""
    gallery = Gallery.open(job, workload)
    names = gallery.names[::step]
    for group in gallery.groups(names[:: math.ceil(len(names) / most)]):
        yield len(group), gallery.batch(group).tensors


def calibration(job: Job, workload: Workload) -> Iterator[list[torch.Tensor]]:
    """Every other picture, so that the rest are new to the graph when it is judged."""
    if job.album_file.exists():
        return (tensors for _, tensors in _album(job, workload, _MOST_CALIBRATED, step=2))
    example = example_of(workload)
    return itertools.chain(
        [example], (tensors for _, tensors in itertools.islice(fresh.within_range(example), _MADE_UP - 1))
    )


def _answers(job: Job, reference: Reference, answer: Answer, read: Callable[[Outputs], list[Any]]) -> list[Any]:
    """One for each picture."""
    if job.album_file.exists():
        calls = _album(job, job.plain().fresh_workload(), _MOST_JUDGED)
        return [one for count, tensors in calls for one in read(answer(tensors))[:count]]
    return [one for index in range(len(reference.occasions)) for one in read(answer(reference.inputs(index)))]


def _top_1(outputs: Outputs) -> list[int]:
    return [int(label) for label in next(iter(outputs.values())).argmax(axis=1)]


def _disagreement(task: str, wanted: Sequence[Any], got: Sequence[Any]) -> Disagreement:
    pairs = list(zip(wanted, got, strict=True))
    if task == "top-1":
        return Disagreement(sum(one != other for one, other in pairs) / len(pairs), len(pairs), Counter())
    faults = Counter(fault.kind for pair in pairs for fault in boxes.drift(*pair).faults)
    compared, found = (sum(len(one["scores"]) for one in side) for side in (wanted, got))
    return Disagreement((faults["missing"] + faults["extra"]) / max(compared + found, 1), compared, faults)


def _eager(job: Job) -> Answer:
    return partial(trials.call, job, job.fresh_workload())


class ByTask(Examiner):
    """For int8, and for a reduced precision whose values are hidden by NMS or too far off even in eager."""

    def __init__(self, job: Job, reference: Reference) -> None:
        super().__init__(job, reference)
        self._seen: dict[int, Outputs] = {}

    @staticmethod
    def prepare(job: Job, reference: Reference, budget: float | None) -> None:
        task = task_of(job)
        kept: dict[str, Any] = {"task": task, "budget": budget, "own": 0.0, "metric": None}
        if task:
            read = end_to_end.Wanted(job) if task == "boxes" else _top_1
            kept["wanted"] = _answers(job, reference, _eager(job.plain()), read)
            if job.settings.precision != "int8":
                kept["own"] = _disagreement(
                    task, kept["wanted"], _answers(job, reference, _eager(job.dense()), read)
                ).share
            elif job.spec.labels:
                kept["metric"] = marking.mark(job.plain(), _eager(job.plain()))["metric_value"]
        reference.keep("task", kept)

    def remember(self, call: Call) -> None:
        self._seen.setdefault(call.input, call.outputs)

    def compare(self, call: Call) -> judge.Finding:
        """Against its own first answer to that input, so that a runtime which changes its mind is noticed."""
        first = self._seen[call.input]
        expected = {path: Expected(values) for path, values in first.items()}
        found = judge.worst(expected, dict.fromkeys(first, CEILING), call.outputs)
        return judge.Finding(found.error, found.budget, found.detail.replace("the reference has", "it first gave"))

    def judge(self, calls: Sequence[Call]) -> Verdict:
        finding, call = max(((self.compare(call), call) for call in calls), key=lambda pair: pair[0].closeness)
        if finding.wrong and not self.reference.stateful:
            return verdict_of("wrong", finding.reason(call.occasion), finding.error, finding.budget)
        return verdict_of("ok", None, math.nan, math.nan)

    def _doubt(self, kept: dict[str, Any], found: Disagreement) -> str | None:
        if self.reference.stateful or math.inf in self.reference.budgets[0].values():
            return "Its answers change from call to call, so they cannot be judged by the task."
        if not found.compared:
            return "The float model detects nothing, and empty lists prove nothing; lower --score, or give --images."
        if kept["task"] == "top-1" and len(set(kept["wanted"])) < 2:
            return "The float model names one class for every input, so agreement proves nothing; give --images."
        if _EAGER_MULTIPLE * kept["own"] > _LOOSEST:
            return f"Eager itself changes {kept['own']:.0%} of its answers, so agreement would prove little."
        return None

    def conclude(self, calls: Sequence[Call], answer: Answer) -> Verdict:
        kept = self.reference.kept("task")
        if (steady := self.judge(calls))["row"]["status"] == "wrong":
            return steady
        if not (task := kept["task"]):
            reason = "int8 is judged by top-1 or by boxes, and this model gives neither; --tolerance judges its values."
            return verdict_of("unverified", reason, math.nan, math.nan)
        read = detections.Detector(self.job) if task == "boxes" else _top_1
        found = _disagreement(task, kept["wanted"], _answers(self.job, self.reference, answer, read))
        marks, doubt = self.mark(answer, wrong=False), self._doubt(kept, found)
        things = "boxes" if task == "boxes" else "top-1 answers"
        said = (
            f"It is judged by the task: against the float model's {found.compared:,} {things}, {found.share:.1%} differ"
        )
        error, budget = found.share, max(BUDGETS[task], _EAGER_MULTIPLE * kept["own"])
        if kept["metric"]:  # of zero, it could not fall
            error, budget, doubt = max(kept["metric"] - marks["metric_value"], 0.0), BUDGETS["labels"], None
            said += f", and {marks['metric']} goes from {kept['metric']:.2%} to {marks['metric_value']:.2%}"
        budget = budget if kept["budget"] is None else kept["budget"]
        allowed = f"a fall of {100 * budget:.3g} point{'s' * (budget != 0.01)}" if kept["metric"] else f"{budget:.1%}"
        said += f"; {allowed} is allowed" + " (--int8-budget)" * (self.job.settings.precision == "int8") + "."
        if doubt and (not found.compared or error <= budget or self.reference.stateful):
            verdict = verdict_of("unverified", doubt, error, budget, [said] * bool(found.compared))
        else:
            verdict = (
                verdict_of("wrong", said, error, budget)
                if error > budget
                else verdict_of("ok", None, error, budget, [said])
            )
        verdict["row"] |= marks | (box_counts(found.compared, found.faults) if task == "boxes" else {})
        return verdict
