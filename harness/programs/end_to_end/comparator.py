"""The comparator for a detector with NMS inside, whose dense outputs cannot be seen."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from harness.core.notes import Note
from harness.core.verdict import Status, Verdict
from harness.core.workload import Workload
from harness.programs.end_to_end import module
from harness.programs.end_to_end.task import EndToEndDetection
from harness.verify import boxes, detections, judge
from harness.verify.comparators import STATE_ADVANCED, Call, Comparator, Outputs, box_counts, verdict_of
from harness.verify.task_metrics import TaskComparator
from harness.verify.tensors import Array, ReferenceOutput

# A choice that rounding can tip goes the other way in a quarter of the draws at least, and mostly in half.
_DRAWS = 16

Pictures = list[dict[str, Array]]  # the boxes, scores and labels of each


@dataclass(frozen=True)
class _StoredBoxes:
    """The right boxes for one input, and those from each perturbation of its dense outputs."""

    wanted: Pictures
    draws: list[Pictures]
    limit: int


def _allowed_error(wanted: ReferenceOutput, budget: float) -> Array:
    """How far each value may be off, in its own units."""
    error: Array = wanted.scale * (budget if math.isfinite(budget) else 0)
    return error if wanted.allowance is None else error + wanted.allowance


def perturbed(values: Outputs, allowed: Outputs, generator: np.random.Generator) -> Iterator[Outputs]:
    """Copies of `values` in which each is moved up or down by all that is `allowed`.

    In the first two, all move the same way. With random signs alone, the two factors of one score in hundreds would
    move in opposite directions every time.
    """
    yield from (dict(values) | {path: values[path] + sign * size for path, size in allowed.items()} for sign in (-1, 1))
    for _ in range(_DRAWS // 2):
        moves = {path: generator.choice((-1, 1), size.shape) * size for path, size in allowed.items()}
        yield from (
            dict(values) | {path: values[path] + sign * move for path, move in moves.items()} for sign in (-1, 1)
        )


class _FixedOutputs(Comparator):
    """A comparator for the four fixed-size outputs, which are not those that the reference has."""

    def paths(self, index: int) -> list[str]:
        return [f"output[{place}]" for place in range(len(module.OUTPUT_NAMES))]


class EndToEndTaskComparator(_FixedOutputs, TaskComparator):
    """Judges a reduced precision by the task."""

    def float_workload(self) -> Workload:
        return module.workload_of(self.job.in_fp32())


class EndToEndComparator(_FixedOutputs):
    """Accepts the boxes that dense outputs within their budget could lead to."""

    def prepare(self, tolerance: float | None, int8_budget: float | None) -> None:
        job, reference = self.job, self.reference
        task = EndToEndDetection(job, reference)
        detect = task.detect_for_reference
        generator = np.random.default_rng(0)
        for index, budgets in enumerate(reference.budgets):
            answer = reference.answer(index)
            values = {path: one.values for path, one in answer.items()}
            allowed = {path: _allowed_error(one, budgets[path]) for path, one in answer.items() if not one.exact}
            draws = list(map(detect, perturbed(values, allowed, generator)))
            reference.save_extra(f"boxes{index}", _StoredBoxes(detect(values), draws, task.box_limit))

    @cached_property
    def _detect(self) -> detections.Detector:
        return EndToEndDetection(self.job, self.reference).detect

    def _box_diffs(self, call: Call) -> list[boxes.BoxDiff] | str:
        """One for each picture, or else what is wrong with the form of the outputs."""
        stored = self.reference.load_extra(f"boxes{call.input}", _StoredBoxes)
        count, limit = len(stored.wanted), stored.limit
        wanted, got = [(count,), (count, limit, 4), (count, limit), (count, limit)], list(call.outputs.values())
        if [values.shape for values in got] != wanted:
            return f"its outputs have shapes {[values.shape for values in got]} where {wanted} are wanted"
        if not ((got[0] >= 0) & (got[0] <= limit)).all():
            return f"it counts {got[0].tolist()} boxes, where there is room for {limit}"
        pictures = zip(stored.wanted, zip(*stored.draws, strict=True), self._detect(call.outputs), strict=True)
        return [boxes.compare_end_to_end(*picture) for picture in pictures]

    def _summarise(self, call: Call, pictures: list[boxes.BoxDiff] | str) -> judge.OutputDiff:
        budget = max(self.reference.budgets[call.input].values())
        if math.isinf(budget):
            return judge.OutputDiff(0.0, budget, "")
        if isinstance(pictures, str):
            return judge.OutputDiff(math.inf, 0.0, pictures)
        if faults := [fault for one in pictures for fault in one.faults]:
            return judge.OutputDiff(math.inf, budget, str(faults[0]))
        error = budget * max(one.budget_share for one in pictures)
        return judge.OutputDiff(error, budget, "the score of a box is off")

    def compare(self, call: Call) -> judge.OutputDiff:
        return self._summarise(call, self._box_diffs(call))

    def judge(self, calls: Sequence[Call]) -> Verdict:
        total, diffs = detections.BoxTotals(), []
        for call in calls:
            pictures = self._box_diffs(call)
            diffs.append((self._summarise(call, pictures), call))
            if not isinstance(pictures, str):
                for place, picture in enumerate(pictures):
                    total.add(picture, call.input, place)
        diff, call = max(diffs, key=lambda pair: pair[0].closeness)
        status: Status = "unverified"
        reason: str | Note | None = self.reference.unverified_reason
        if diff.wrong and not self.state_advanced:
            status, reason = "wrong", total.sentence() if total.first_faults else diff.reason(call.description)
        elif diff.wrong:
            reason = STATE_ADVANCED
        elif not total.compared:
            reason = reason or "Nothing was detected, and empty lists prove nothing; lower --score, or give --images."
        elif not reason:
            status = "ok"
        verdict = verdict_of(status, reason, diff.error, diff.budget)
        if status == "wrong":
            verdict.wrong_input = total.first_faults[0] if total.first_faults else call.input
        if total.excused:
            verdict.notes.append(Note(f"{total.excused} boxes differ only by a threshold, which is allowed."))
        verdict.boxes = box_counts(total.compared, total.counts)
        if status == "ok":
            wanted = self.reference.load_extra(f"boxes{calls[0].input}", _StoredBoxes).wanted
            for place, pair in enumerate(zip(wanted, self._detect(calls[0].outputs), strict=True)):
                total.keep_first_boxes(*pair, calls[0].input, place)
        verdict.drawing = detections.drawing(self.job, self.reference, total, wrong=status == "wrong")
        return verdict
