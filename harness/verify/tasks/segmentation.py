"""Segmentation: the prediction is a mask that gives the class of each pixel."""

from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.verify.judge import Outputs
from harness.verify.tasks.task import (
    Disagreement,
    Predictions,
    Task,
    first_output,
)
from harness.verify.tensors import Array

_MIN_CLASS_SHARE = 0.001  # A class with a smaller share of all pixels is left out, since its IoU is a matter of chance.


def _areas(masks: Sequence[Array]) -> Counter[int]:
    """Count the pixels of each class in these masks."""
    areas: Counter[int] = Counter()
    for mask in masks:
        areas.update(dict(enumerate(np.bincount(mask.ravel()).tolist())))
    return areas


class Segmentation(Task):
    noun = "masks"
    output_ranks = (3, 4)
    output_form = "scores of (examples, classes, height, width), or of (examples, height, width)"

    @cached_property
    def _threshold(self) -> float:
        """Return the threshold for an output with one channel: 0.5 if it holds probabilities, and 0 for logits."""
        values = next(iter(self.reference.answer(0).values())).values
        return 0.5 if values.min() >= 0 and values.max() <= 1 else 0.0

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        scores = first_output(outputs)
        masks = scores.argmax(1) if scores.ndim == 4 and scores.shape[1] > 1 else scores > self._threshold
        return list(masks.astype(np.int16))

    def disagreement(self, expected: Predictions, actual: Predictions) -> Disagreement:
        """Return 1 minus the mean, over the classes, of the IoU between the backend's masks and the float model's."""
        expected_areas = _areas(expected)
        intersections = _areas([left[left == right] for left, right in zip(expected, actual, strict=True)])
        unions = {label: area - intersections[label] for label, area in (expected_areas + _areas(actual)).items()}
        min_area = _MIN_CLASS_SHARE * expected_areas.total()
        ious = [intersections[label] / union for label, union in unions.items() if union >= min_area]
        mean = float(np.mean(ious))
        return Disagreement(1 - mean, len(expected), f"the mean IoU over {len(ious)} classes is {mean:.3f}")

    def allowance_text(self, error_budget: float) -> str:
        return f"a fall to {1 - error_budget:.3g}"

    def weakness(self, expected: Predictions) -> str | None:
        areas = _areas(expected)
        if sum(area >= _MIN_CLASS_SHARE * areas.total() for area in areas.values()) > 1:
            return None
        return "The float model's masks hold only one class, so agreement proves nothing; give inputs with objects."
