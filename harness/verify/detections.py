"""Compare a detector's boxes with the reference's over all inputs, and choose an image for the report to draw."""

import base64
import io
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from PIL import Image

from harness.core.clock import Clock
from harness.core.job import Job
from harness.core.tensors.detections import as_found
from harness.core.verdict import BOX_FAULTS, BoxDrawing, BoxFault, Detection
from harness.core.workload import Workload
from harness.models.restoring import fresh_workload, read_layout
from harness.verify import arrays, boxes
from harness.verify.reference.stored import Reference
from harness.verify.tensors import Array, with_wrong_values_corrected

# The longest side of the stored image, and the most boxes that are drawn on it, for a wrong row and for any other row.
_WRONG_SIDE_PX = 800
_CORRECT_SIDE_PX = 400
_MAX_DRAWN_FAULTS = 600
_MAX_DRAWN_CORRECT = 12
# The exceptions that post-processing raises when the outputs have the wrong structure or shape.
POSTPROCESS_ERRORS = (KeyError, IndexError, ValueError, RuntimeError, TypeError)


@dataclass
class BoxTotals:
    """The results of comparing boxes, summed over all inputs.

    `counts` holds the number of faults of each type. `drift` counts every difference, whether excused or not, since the
    error budget of a reduced precision excuses many.

    `first_faults` and `first_boxes` each begin with the index of an input and the position of an image in its batch.
    `first_faults` is for the first image with a fault, and ends with its faults. `first_boxes` is for the first image
    in which the reference has a box, and ends with the reference's and the backend's detections.
    """

    compared: int = 0
    excused: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    drift: Counter[str] = field(default_factory=Counter)
    first_faults: tuple[int, int, list[BoxFault]] | None = None
    first_boxes: tuple[int, int, boxes.Detections, boxes.Detections] | None = None
    postprocess_ms: float | None = None

    def add(self, diff: boxes.BoxDiff, index: int, position: int) -> None:
        self.compared += diff.compared
        self.excused += diff.excused
        self.counts.update(fault.kind for fault in diff.faults)
        if diff.faults and self.first_faults is None:
            self.first_faults = index, position, diff.faults

    def keep_first_boxes(self, expected: boxes.Detections, got: boxes.Detections, index: int, position: int) -> None:
        """Keep this image's detections for the drawing, if it is the first image in which the reference has a box."""
        if self.first_boxes is None and len(expected["scores"]):
            self.first_boxes = index, position, expected, got

    def sentence(self) -> str:
        """Return the text for a wrong row's reason, which counts the faults and describes the first fault."""
        assert self.first_faults is not None
        counts = ", ".join(f"{self.counts[kind]} {kind}" for kind in BOX_FAULTS if self.counts[kind])
        return f"Of {self.compared} boxes over all inputs: {counts}. For example, {self.first_faults[2][0]}."


class Detector:
    """A callable that post-processes a model's outputs into each image's detections, and records how long it takes."""

    def __init__(self, workload: Workload, layout: Any) -> None:
        self._postprocess = workload.postprocess or as_found
        self._layout = layout
        self.durations_s: list[float] = []

    def __call__(self, values: Mapping[str, Array]) -> list[dict[str, Array]]:
        output = arrays.into_layout(self._layout, values)
        started = Clock.seconds()
        detections = arrays.to_detections(self._postprocess(output))
        self.durations_s.append(Clock.seconds() - started)
        return detections


def compare(job: Job, reference: Reference, outputs: Sequence[tuple[int, Mapping[str, Array]]]) -> BoxTotals:
    """Compare the boxes from a backend's dense outputs with the reference's boxes, and return the totals.

    `outputs` holds a pair for each call: the index of the input, and what the backend returned.
    """
    total = BoxTotals()
    detect = Detector(fresh_workload(job), read_layout(job.layout_file))
    for index, got in outputs:
        answer = reference.answer(index)
        budgets = reference.budgets[index]
        expected_detections = detect({path: expected.values for path, expected in answer.items()})
        try:
            allowed = {path: with_wrong_values_corrected(answer[path], got[path], budgets[path]) for path in answer}
            per_image = list(zip(expected_detections, detect(got), detect(allowed), strict=True))
        except POSTPROCESS_ERRORS:
            continue  # the comparison of tensors already reports outputs that cannot be post-processed
        for position, (expected_boxes, got_boxes, allowed_boxes) in enumerate(per_image):
            total.add(boxes.compare_dense(expected_boxes, got_boxes, allowed_boxes), index, position)
            total.keep_first_boxes(expected_boxes, got_boxes, index, position)
            if job.judged_precision != "fp32":
                total.drift.update(fault.kind for fault in boxes.drift(expected_boxes, got_boxes).faults)
    total.postprocess_ms = 1e3 * statistics.median(detect.durations_s)
    return total


def _input_image(tensors: Sequence[torch.Tensor], position: int) -> Image.Image | None:
    """Return the input image at this position in the batch, or None if there is no such image.

    The image is grey and at full contrast, since the order and the scale of its channels are unknown.
    """
    images = [image for tensor in tensors if tensor.ndim in (3, 4) for image in tensor.reshape(-1, *tensor.shape[-3:])]
    if position >= len(images):
        return None
    pixels = images[position].float().nan_to_num(0, 0, 0)
    grey = pixels.mean(-1 if pixels.shape[-1] <= 4 < pixels.shape[0] else 0)
    return Image.fromarray((255 * (grey - grey.min()) / (grey.max() - grey.min() + 1e-30)).byte().numpy())


def _background(reference: Reference, index: int, position: int, longest_side: int) -> BoxDrawing:
    """Return a drawing that holds a thumbnail of an input image, and no boxes yet."""
    size = jpeg = None
    if image := _input_image(reference.inputs(index), position):
        size = image.size
        image.thumbnail((longest_side, longest_side))
        image.save(file := io.BytesIO(), "JPEG", quality=70)
        jpeg = base64.b64encode(file.getvalue()).decode()
    description = reference.descriptions[index]
    return BoxDrawing(
        input=description.text, public_input=description.public, picture=position, size=size, jpeg=jpeg, faults=[]
    )


def _top_detections(detections: boxes.Detections) -> list[Detection]:
    """Return the highest-scoring detections whose corners and score are finite."""
    columns = detections["boxes"].reshape(-1, 4).tolist(), detections["labels"].ravel(), detections["scores"].ravel()
    all_boxes = [Detection(corners, int(label), float(score)) for corners, label, score in zip(*columns, strict=True)]
    finite = [box for box in all_boxes if np.isfinite([*box.corners, box.score]).all()]
    return sorted(finite, key=lambda box: -box.score)[:_MAX_DRAWN_CORRECT]


def drawing(job: Job, reference: Reference, total: BoxTotals, wrong: bool) -> BoxDrawing | None:
    """Return what the report draws for this row, or None if there is nothing to draw.

    A wrong row shows the first image that has faults. Any other row shows its highest-scoring boxes, but only on a
    synthetic input, so that the user's own images are not stored without need.
    """
    if wrong and total.first_faults:
        index, position, faults = total.first_faults
        drawable = [fault for fault in faults if np.isfinite([*(fault.wanted or ()), *(fault.got or ())]).all()]
        return replace(_background(reference, index, position, _WRONG_SIDE_PX), faults=drawable[:_MAX_DRAWN_FAULTS])
    if wrong or not total.first_boxes or not job.spec.has_synthetic_inputs:
        return None
    index, position, expected, got = total.first_boxes
    background = _background(reference, index, position, _CORRECT_SIDE_PX)
    return replace(background, wanted=_top_detections(expected), got=_top_detections(got))
