"""Read and set a detector's thresholds, choose the thresholds at which its mAP is scored, and name that metric."""

import inspect
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from harness.core.workload import Workload

LOW_SCORE = 0.001  # a score threshold that is low enough to compare the mAP with any paper's
COCO_BOXES = 100  # the number of boxes per image that COCO's mAP counts
# Papers use a score threshold of 0.05 or less, at which a detector returns some boxes that score below this value.
WEAK_SCORE = 0.1

THRESHOLD_NAMES = ("score", "iou", "max_boxes")  # the thresholds that command-line flags can set
Thresholds = dict[str, Any]  # keyword arguments of a postprocess function

_FORMATS = {"score": "score {:g}", "iou": "NMS {:g}", "max_boxes": "{:g} boxes"}


def thresholds_of(workload: Workload) -> Thresholds:
    """Return the thresholds that the workload's postprocess has as parameters, with their defaults."""
    if workload.postprocess is None:
        return {}
    parameters = inspect.signature(workload.postprocess).parameters
    thresholds = (parameters[name] for name in THRESHOLD_NAMES if name in parameters)
    return {parameter.name: parameter.default for parameter in thresholds if parameter.default is not parameter.empty}


def with_thresholds(workload: Workload, thresholds: Thresholds) -> Workload:
    """Return the workload with these thresholds bound to its postprocess. Without a postprocess, it is unchanged."""
    if workload.postprocess is None or not thresholds:
        return workload
    return replace(workload, postprocess=partial(workload.postprocess, **thresholds))


def _describe(thresholds: Thresholds) -> str:
    return ", ".join(
        template.format(thresholds[name]) for name, template in _FORMATS.items() if thresholds.get(name) is not None
    )


@dataclass(frozen=True)
class Evaluation:
    """The thresholds that decide how a detector's mAP is scored."""

    timed: Thresholds  # the thresholds of verification and timing, as far as they are known
    given: Thresholds  # the subset of `timed` that the user set
    published: Thresholds | None  # the changes that give the mAP of papers, or None if the score cannot be lowered
    # Whether no box scored below `WEAK_SCORE` even with those changes, as when the module applies its own threshold.
    lacks_weak_boxes: bool = False

    @property
    def _score_is_unknown(self) -> bool:
        return self.lacks_weak_boxes or (self.published is None and "score" not in self.given)

    def changes(self, end_to_end: bool) -> Thresholds:
        """Return the thresholds to change for scoring.

        Thresholds that the user set are kept. An end-to-end model has its thresholds built in, so none can change.
        """
        return {name: value for name, value in (self.published or {}).items() if not (end_to_end or name in self.given)}

    def _differences(self, end_to_end: bool) -> Thresholds:
        """Return the thresholds in use that keep the mAP from being comparable with a paper's."""
        published = self.published or {}
        used = self.timed | self.changes(end_to_end)
        agrees = {
            "score": lambda value: value <= max(published.get("score", 0), LOW_SCORE),
            "iou": lambda value: value == published.get("iou"),
            "max_boxes": lambda value: value >= published.get("max_boxes", COCO_BOXES),
        }
        compared = {name: used[name] for name in agrees if name in used and name in published | self.given}
        return {name: value for name, value in compared.items() if not agrees[name](value)}

    def metric(self, end_to_end: bool) -> str:
        """Return the metric's name. It is plain "mAP" only if the metric is scored as papers score it."""
        if self._score_is_unknown:
            return "mAP at the model's own threshold"
        departures = self._differences(end_to_end)
        return f"mAP at {_describe(departures)}" if departures else "mAP"

    def remark(self, end_to_end: bool) -> str:
        """Return a sentence for the report that says how the metric is scored."""
        metric = self.metric(end_to_end)
        changes = self.changes(end_to_end)
        if metric == "mAP":
            used = _describe(self.timed | changes)
            timed = _describe(self.timed)
            sentence = (
                f"mAP is scored as papers score it, at {used or 'the thresholds that the model is evaluated with'}"
            )
            return f"{sentence}; verification and timing use {timed}." if timed and timed != used else f"{sentence}."
        if self.lacks_weak_boxes:
            cause = (
                f"the model keeps no box that scores below {WEAK_SCORE:g}, even with its postprocess's `score` lowered"
            )
        elif self._score_is_unknown:
            cause = "that threshold cannot be lowered unless the postprocess has a `score` parameter"
        elif self._differences(False) == self._differences(end_to_end):
            cause = "that setting was asked for"
        else:
            cause = "--end-to-end builds the thresholds into the model"
        return f"The figure is {metric}, since {cause}. It cannot be compared with a paper's mAP."
