"""Segmentation: the prediction is a mask that gives the class of each pixel."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.verify import estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.task import (
    Disagreement,
    Pairs,
    Task,
    first_output,
)

# A class with a smaller share of all pixels is judged on its own. A few stray pixels would otherwise decide the mean.
_MIN_CLASS_SHARE = 0.001
_ONE_CLASS = "The float model's masks hold only one class, so agreement proves nothing; give inputs with objects."


class Segmentation(Task):
    noun = "masks"
    class_noun = "pixels"
    min_class_units = 10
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
        return list(masks.astype(np.uint8 if masks.max() < 256 else np.int16))

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return 1 minus the mean, over the classes, of the IoU between the backend's masks and the float model's."""
        by_class = defaultdict(list)
        float_classes = set()
        count = pixels = 0
        for expected, actual in pairs:
            length = max(int(expected.max()), int(actual.max())) + 1
            expected_areas, actual_areas, intersections = (
                np.bincount(mask.ravel(), minlength=length) for mask in (expected, actual, expected[expected == actual])
            )
            unions = expected_areas + actual_areas - intersections
            for label in np.flatnonzero(unions).tolist():
                by_class[label].append((int(unions[label] - intersections[label]), int(unions[label])))
            float_classes.update(np.flatnonzero(expected_areas).tolist())
            count += 1
            pixels += expected.size
        areas = {label: np.transpose(examples) for label, examples in by_class.items()}
        min_area = min(_MIN_CLASS_SHARE * pixels, max(unions.sum() for _, unions in areas.values()))
        losses = [
            estimates.share(differing, unions, presence=len(unions) / count)
            for differing, unions in areas.values()
            if unions.sum() >= min_area
        ]
        error = estimates.combined(statistics.fmean, losses)
        text = f"the mean IoU over {len(losses)} class{'es' if len(losses) > 1 else ''} is {1 - error.value:.3f}"
        return Disagreement(error, count, text, by_class, weakness=_ONE_CLASS if len(float_classes) < 2 else None)

    def allowance_text(self, error_budget: float) -> str:
        return f"a fall to {1 - error_budget:.3g}"
