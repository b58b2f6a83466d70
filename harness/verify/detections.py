"""Compare a detector's boxes with the reference's over all inputs, and choose a picture for the report to draw."""

import base64
import io
import statistics
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from PIL import Image

from harness.core.tensors.detections import as_found
from harness.core.verdict import BOX_FAULTS, BoxDrawing, BoxFault, Detection
from harness.models.job import Job
from harness.verify import arrays, boxes
from harness.verify.reference.stored import Reference
from harness.verify.tensors import Array, nearest_allowed

_FAULTY_SIDE, _CORRECT_SIDE = 800, 400  # the most pixels of the stored picture
_MOST_FAULTS, _MOST_CORRECT = 600, 12  # boxes that are drawn
# What outputs of the wrong form raise in post-processing.
POSTPROCESS_ERRORS = (KeyError, IndexError, ValueError, RuntimeError, TypeError)


@dataclass
class BoxTotals:
    """Counts of boxes over all inputs.

    `first_faults` holds the index of an input, the place of a picture in its batch, and that picture's faults.
    `first_found` has the same for the first picture with any box, and the reference's and the backend's boxes in it.
    `drift` counts every difference, excused or not, since the budget of a reduced precision excuses much.
    """

    compared: int = 0
    excused: int = 0
    counts: Counter[str] = field(default_factory=Counter)
    drift: Counter[str] = field(default_factory=Counter)
    first_faults: tuple[int, int, list[BoxFault]] | None = None
    first_found: tuple[int, int, boxes.Detections, boxes.Detections] | None = None
    postprocess_ms: float | None = None

    def add(self, diff: boxes.BoxDiff, index: int, place: int) -> None:
        self.compared += diff.compared
        self.excused += diff.excused
        self.counts.update(fault.kind for fault in diff.faults)
        if diff.faults and self.first_faults is None:
            self.first_faults = index, place, diff.faults

    def add_found(self, wanted: boxes.Detections, got: boxes.Detections, index: int, place: int) -> None:
        if self.first_found is None and len(wanted["scores"]):
            self.first_found = index, place, wanted, got

    def sentence(self) -> str:
        assert self.first_faults is not None
        counts = ", ".join(f"{self.counts[kind]} {kind}" for kind in BOX_FAULTS if self.counts[kind])
        return f"Of {self.compared} boxes over all inputs: {counts}. For one, {self.first_faults[2][0]}."


class Detector:
    """Post-processes a call's outputs into each picture's boxes, and records how long that takes."""

    def __init__(self, job: Job) -> None:
        self._postprocess, self._layout = job.fresh_workload().postprocess or as_found, job.layout()
        self.durations_s: list[float] = []

    def __call__(self, values: Mapping[str, Array]) -> list[dict[str, Array]]:
        output = arrays.into_layout(self._layout, values)
        started = time.perf_counter()
        found = arrays.to_detections(self._postprocess(output))
        self.durations_s.append(time.perf_counter() - started)
        return found


def compare(job: Job, reference: Reference, outputs: Sequence[tuple[int, Mapping[str, Array]]]) -> BoxTotals:
    """`outputs` has the index of each call's input, and what the backend returned."""
    total, detect = BoxTotals(), Detector(job)
    for index, got in outputs:
        answer, budgets = reference.answer(index), reference.budgets[index]
        wanted = detect({path: expected.values for path, expected in answer.items()})
        try:
            allowed = {path: nearest_allowed(answer[path], got[path], budgets[path]) for path in answer}
            pictures = list(zip(wanted, detect(got), detect(allowed), strict=True))
        except POSTPROCESS_ERRORS:
            continue  # outputs that do not even fit the post-processing are wrong already
        for place, picture in enumerate(pictures):
            total.add(boxes.compare_dense(*picture), index, place)
            total.add_found(picture[0], picture[1], index, place)
            if job.judged_precision != "fp32":
                total.drift.update(fault.kind for fault in boxes.drift(*picture[:2]).faults)
    total.postprocess_ms = 1e3 * statistics.median(detect.durations_s)
    return total


def _picture(tensors: Sequence[torch.Tensor], place: int) -> Image.Image | None:
    """An input picture, in grey and at full contrast, since the order and the scale of its channels are unknown."""
    pictures = [one for tensor in tensors if tensor.ndim in (3, 4) for one in tensor.reshape(-1, *tensor.shape[-3:])]
    if place >= len(pictures):
        return None
    picture = pictures[place].float().nan_to_num(0, 0, 0)
    grey = picture.mean(-1 if picture.shape[-1] <= 4 < picture.shape[0] else 0)
    return Image.fromarray((255 * (grey - grey.min()) / (grey.max() - grey.min() + 1e-30)).byte().numpy())


def _background(reference: Reference, index: int, place: int, longest_side: int) -> BoxDrawing:
    size = jpeg = None
    if picture := _picture(reference.inputs(index), place):
        size = picture.size
        picture.thumbnail((longest_side, longest_side))
        picture.save(file := io.BytesIO(), "JPEG", quality=70)
        jpeg = base64.b64encode(file.getvalue()).decode()
    return BoxDrawing(input=reference.descriptions[index], picture=place, size=size, jpeg=jpeg, faults=[])


def _best(found: boxes.Detections) -> list[Detection]:
    columns = found["boxes"].reshape(-1, 4).tolist(), found["labels"].ravel(), found["scores"].ravel()
    every = [Detection(corners, int(label), float(score)) for corners, label, score in zip(*columns, strict=True)]
    finite = [one for one in every if np.isfinite([*one.corners, one.score]).all()]
    return sorted(finite, key=lambda one: -one.score)[:_MOST_CORRECT]


def drawing(job: Job, reference: Reference, total: BoxTotals, wrong: bool) -> BoxDrawing | None:
    """What the report draws: a wrong row's first faults, or another's best boxes if the picture is not the user's."""
    if wrong and total.first_faults:
        index, place, faults = total.first_faults
        drawable = [fault for fault in faults if np.isfinite([*(fault.wanted or ()), *(fault.got or ())]).all()]
        return replace(_background(reference, index, place, _FAULTY_SIDE), faults=drawable[:_MOST_FAULTS])
    if wrong or not total.first_found or not job.spec.has_synthetic_inputs:
        return None
    index, place, wanted, got = total.first_found
    return replace(_background(reference, index, place, _CORRECT_SIDE), wanted=_best(wanted), got=_best(got))
