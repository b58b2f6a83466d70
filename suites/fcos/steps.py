"""FCOS's thresholds and NMS.

A saved model gets a copy of this file, so the file may import only those of our modules that are copied too.
"""

from collections.abc import Mapping

from torch import Tensor

from harness.core.tensors import detections

STRIDES = (8, 16, 32, 64, 128)
PAD_TO = 32
CANDIDATES_PER_LEVEL = 1000


def cells_per_level(height: int, width: int) -> list[int]:
    """Return the number of cells in each pyramid level, for an input of this size before padding."""
    height, width = height + -height % PAD_TO, width + -width % PAD_TO
    return [((height + stride - 1) // stride) * ((width + stride - 1) // stride) for stride in STRIDES]


def postprocess(
    output: Mapping[str, Tensor], score: float = 0.2, iou: float = 0.6, max_boxes: int = 100
) -> list[dict[str, Tensor]]:
    """Return each image's `boxes`, `scores` and `labels`, after the score threshold, NMS and clipping to the image."""
    height, width = output["size"].tolist()
    counts = cells_per_level(height, width)
    results = []
    for dense_boxes, dense_scores in zip(output["boxes"], output["scores"], strict=True):
        boxes, scores, labels = detections.best_by_level(dense_boxes, dense_scores, counts, score, CANDIDATES_PER_LEVEL)
        kept = detections.suppress(boxes, scores, labels, iou, max_boxes)
        kept["boxes"] = kept["boxes"].clamp(min=0).minimum(boxes.new_tensor([width, height, width, height]))
        visible = (kept["boxes"][:, 2:] > kept["boxes"][:, :2]).all(dim=1)
        results.append({name: values[visible] for name, values in kept.items()})
    return results
