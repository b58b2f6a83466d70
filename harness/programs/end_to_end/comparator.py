"""The comparators for a detector with NMS inside its module, whose dense outputs cannot be observed."""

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
from harness.verify.tasks.task import Task
from harness.verify.tensors import Array, ReferenceOutput

# The number of random perturbations. If rounding can change a decision, such as whether a box passes the threshold,
# then at least a quarter of the perturbations change it, and usually half.
_DRAWS = 16

Images = list[dict[str, Array]]  # the boxes, scores and labels of each image


@dataclass(frozen=True)
class _StoredBoxes:
    """The right boxes for an input, and the boxes that each perturbation of its dense outputs leads to."""

    wanted: Images
    draws: list[Images]
    limit: int  # the number of boxes that the output has room for in each image


def _allowed_error(expected: ReferenceOutput, error_budget: float) -> Array:
    """Return how far each value of the output may be from the reference, in the value's own units."""
    error: Array = expected.scale * (error_budget if math.isfinite(error_budget) else 0)
    return error if expected.allowance is None else error + expected.allowance


def perturbed(values: Outputs, allowed: Outputs, generator: np.random.Generator) -> Iterator[Outputs]:
    """Yield copies of `values` in which each value is moved up or down by its whole `allowed` error.

    In the first two copies, all values move the same way. Random signs alone are not enough: among hundreds of scores
    that are products of two values, some score's factors would move in opposite directions in every copy.
    """
    yield from (dict(values) | {path: values[path] + sign * size for path, size in allowed.items()} for sign in (-1, 1))
    for _ in range(_DRAWS // 2):
        moves = {path: generator.choice((-1, 1), size.shape) * size for path, size in allowed.items()}
        yield from (
            dict(values) | {path: values[path] + sign * move for path, move in moves.items()} for sign in (-1, 1)
        )


class _FixedOutputs(Comparator):
    """A comparator for the four fixed-size outputs, which differ from the dense outputs that the reference stores."""

    def paths(self, index: int) -> list[str]:
        return [f"output[{position}]" for position in range(len(module.OUTPUT_NAMES))]


class EndToEndTaskComparator(_FixedOutputs, TaskComparator):
    """Judges a reduced precision by the task."""

    def float_workload(self, task: Task) -> Workload:
        return module.workload_of(self.job.in_fp32())


class EndToEndComparator(_FixedOutputs):
    """Accepts any boxes that could result from dense outputs that are within their error budget."""

    def prepare(self, tolerance: float | None, int8_budget: float | None) -> None:
        """Store the right boxes for each input, and the boxes that its perturbed dense outputs lead to."""
        reference = self.reference
        task = EndToEndDetection(self.job, reference)
        detect = task.detect_for_reference
        generator = np.random.default_rng(0)
        for index, error_budgets in enumerate(reference.budgets):
            answer = reference.answer(index)
            values = {path: output.values for path, output in answer.items()}
            allowed = {
                path: _allowed_error(output, error_budgets[path]) for path, output in answer.items() if not output.exact
            }
            draws = list(map(detect, perturbed(values, allowed, generator)))
            reference.save_extra(f"boxes{index}", _StoredBoxes(detect(values), draws, task.box_limit))

    @cached_property
    def _detect(self) -> detections.Detector:
        return EndToEndDetection(self.job, self.reference).detect

    def _box_diffs(self, call: Call) -> list[boxes.BoxDiff] | str:
        """Compare the boxes of each image. If the outputs have the wrong form, return a message that says so."""
        stored = self.reference.load_extra(f"boxes{call.input}", _StoredBoxes)
        batch = len(stored.wanted)
        limit = stored.limit
        expected_shapes = [(batch,), (batch, limit, 4), (batch, limit), (batch, limit)]
        outputs = list(call.outputs.values())
        if [values.shape for values in outputs] != expected_shapes:
            return f"its outputs have shapes {[values.shape for values in outputs]}, but should have {expected_shapes}"
        if not ((outputs[0] >= 0) & (outputs[0] <= limit)).all():
            return f"it counts {outputs[0].tolist()} boxes, but its output has room for 0 to {limit}"
        images = zip(stored.wanted, zip(*stored.draws, strict=True), self._detect(call.outputs), strict=True)
        return [boxes.compare_end_to_end(*image) for image in images]

    def _summarise(self, call: Call, image_diffs: list[boxes.BoxDiff] | str) -> judge.OutputDiff:
        error_budget = max(self.reference.budgets[call.input].values())
        if math.isinf(error_budget):
            return judge.OutputDiff(0.0, error_budget, "")
        if isinstance(image_diffs, str):
            return judge.OutputDiff(math.inf, 0.0, image_diffs)
        if faults := [fault for diff in image_diffs for fault in diff.faults]:
            return judge.OutputDiff(math.inf, error_budget, str(faults[0]))
        error = error_budget * max(diff.budget_share for diff in image_diffs)
        return judge.OutputDiff(error, error_budget, "the score of a box is off")

    def compare(self, call: Call) -> judge.OutputDiff:
        return self._summarise(call, self._box_diffs(call))

    def judge(self, calls: Sequence[Call]) -> Verdict:
        total = detections.BoxTotals()
        diffs = []
        for call in calls:
            image_diffs = self._box_diffs(call)
            diffs.append((self._summarise(call, image_diffs), call))
            if not isinstance(image_diffs, str):
                for position, image_diff in enumerate(image_diffs):
                    total.add(image_diff, call.input, position)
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
            expected = self.reference.load_extra(f"boxes{calls[0].input}", _StoredBoxes).wanted
            for position, pair in enumerate(zip(expected, self._detect(calls[0].outputs), strict=True)):
                total.keep_first_boxes(*pair, calls[0].input, position)
        verdict.drawing = detections.drawing(self.job, self.reference, total, wrong=status == "wrong")
        return verdict
