"""Detection: the prediction is an image's boxes, with their scores and classes."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.tensors.detections import as_found
from harness.core.workload import Workload
from harness.data.labels import Labels
from harness.models.readers.images import Images
from harness.models.readers.reader import Reader
from harness.models.restoring import read_layout
from harness.verify import boxes, detections, estimates
from harness.verify.judge import Outputs
from harness.verify.tasks import detection_labels, unread_outputs
from harness.verify.tasks.scorer import Scorer
from harness.verify.tasks.task import (
    Disagreement,
    MatchedLabels,
    ModelWithExamples,
    Pairs,
    SavedAnswer,
    Task,
)
from harness.verify.tensors import Array

_NO_BOXES = "The float model detects nothing, and empty lists prove nothing; lower --score, or give --images."
_SAVED_ANSWER = """\
detected = imaging.mapped_back(postprocess(output)[0], frames[0], image.size)
rows = zip(detected["boxes"].tolist(), detected["scores"].tolist(), detected["labels"].long().tolist())
return {"detections": [{**labelled(label), "score": score, "box": box} for box, score, label in rows]}"""


class Detection(Task):
    noun = "boxes"
    class_noun = "boxes"
    error_budget = 0.10
    labels_decide_int8 = True
    has_fixed_thresholds = False  # whether the thresholds are compiled in, so that scoring mAP cannot lower them

    @classmethod
    def check_output(cls, job: Job, workload: Workload, output: Any, batch: int | None) -> None:
        if not job.program.is_detector:
            raise BadInput(
                "for the task detection it must give boxes; return a Workload with a postprocess from a FILE.py"
            )

    @classmethod
    def outputs_read(cls, job: Job, workload: Workload, output: Any) -> list[str]:
        return unread_outputs.read_by_postprocess(workload, output)

    @classmethod
    def postprocessing(cls, job: Job, workload: Workload) -> tuple[Workload, Any]:
        """Return the workload whose postprocess turns a backend's outputs into boxes, and those outputs' layout."""
        return workload, read_layout(job.layout_file)

    @cached_property
    def box_limit(self) -> int | None:
        """Return the most boxes that a backend can give for one image, or None if there is no limit."""
        return None

    @cached_property
    def detect(self) -> detections.Detector:
        """Return the function that turns a backend's outputs into each image's boxes."""
        return detections.Detector(*self.postprocessing(self.job, self.workload))

    @cached_property
    def _reference_detector(self) -> detections.Detector:
        return detections.Detector(self.workload, read_layout(self.job.layout_file))

    def detect_for_reference(self, outputs: Outputs) -> list[dict[str, Array]]:
        """Return each image's best boxes, in order of score, from the outputs of the user's own module."""
        images = self._reference_detector(outputs)
        orders = (np.argsort(-image["scores"], kind="stable")[: self.box_limit] for image in images)
        return [
            {key: values[order] for key, values in image.items()} for image, order in zip(images, orders, strict=True)
        ]

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self.detect(outputs)

    def predict_for_reference(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self.detect_for_reference(outputs)

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return the share of all boxes, the float model's and the backend's, that have no match or have moved."""
        faults: Counter[str] = Counter()
        by_class = defaultdict(list)
        by_image = []
        expected_count = 0
        for expected, actual in pairs:
            totals = Counter(int(label) for side in (expected, actual) for label in side["labels"].ravel())
            lost: defaultdict[int | None, float] = defaultdict(float)
            for fault in boxes.drift(expected, actual).faults:
                faults[fault.kind] += 1
                lost[fault.wanted_label if fault.wanted else fault.got_label] += boxes.boxes_lost(fault)
            for label, total in totals.items():
                by_class[label].append((lost[label], total))
            by_image.append((sum(lost.values()), totals.total()))
            expected_count += len(expected["scores"])
        error = estimates.share(*np.transpose(by_image))
        text = f"{error.value:.1%} are lost, extra or moved"
        return Disagreement(
            error, expected_count, text, by_class, faults, weakness=None if expected_count else _NO_BOXES
        )

    def _affects_boxes(self, outputs: Outputs, path: str) -> bool:
        """Return whether changing the output at this path changes any box."""
        detect = self.detect_for_reference
        try:
            images = zip(detect(outputs), detect(dict(outputs) | {path: -1 - outputs[path]}), strict=True)
        except detections.POSTPROCESS_ERRORS:
            return True
        return not all(np.array_equal(before[key], after[key]) for before, after in images for key in before)

    def other_outputs(self) -> list[str]:
        """Return the paths of the outputs that change no box on any of the reference's inputs."""
        paths = self.reference.paths[0]
        for index in range(len(self.reference.descriptions)):
            outputs = {path: output.values for path, output in self.reference.answer(index).items()}
            paths = [path for path in paths if not self._affects_boxes(outputs, path)]
        return paths

    @classmethod
    def match_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        if not labels.boxes:
            return super().match_labels(labels, model)
        return detection_labels.match(labels, model, cls.has_fixed_thresholds)

    @classmethod
    def scorer_of(cls, job: Job, workload: Workload, truth: Mapping[str, Any]) -> Scorer:
        workload, layout = cls.postprocessing(job, workload)
        return detection_labels.MeanAveragePrecision(job, workload, truth, layout, cls.has_fixed_thresholds)

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        if reader is not Images:
            return super().saved_answer(workload, reader)
        return SavedAnswer(_SAVED_ANSWER, steps={"postprocess": workload.postprocess or as_found}, needs_output=True)
