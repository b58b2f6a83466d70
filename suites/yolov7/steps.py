"""YOLOv7's letterbox, thresholds and NMS.

A saved model gets a copy of this file, so the file may import only those of our modules that are copied too.
"""

import torch
from PIL import Image
from torch import Tensor

from harness.core.tensors import detections
from harness.data import imaging

GREY = 114
_MAX_CANDIDATES = 30_000


def letterbox(image: Image.Image, size: imaging.Size) -> tuple[Tensor, imaging.Frame]:
    """Resize the image to fit `size`, and centre it on grey. Return the tensor, from 0 to 1, and the image's frame."""
    scale = min(size[0] / image.height, size[1] / image.width)
    width, height = (max(1, round(side * scale)) for side in image.size)
    values = imaging.resized(image, (height, width), antialias=False).round()
    canvas = imaging.placed(values, size, [GREY] * 3, (size[0] - height) // 2, (size[1] - width) // 2)
    # Upstream maps boxes back with the unrounded margins, so the frame uses those too.
    left, top = (size[1] - image.width * scale) / 2, (size[0] - image.height * scale) / 2
    return canvas / 255, (left, top, size[1] - left, size[0] - top)


def _detections(rows: Tensor, score: float, iou: float, max_boxes: int, every_class: bool) -> dict[str, Tensor]:
    rows = rows[rows[:, 4] > score]
    # A model with a single class never trains its class score, so the objectness alone is used.
    scores = rows[:, 5:] * rows[:, 4:5] if rows.shape[1] > 6 else rows[:, 4:5]
    centres, halves = rows[:, :2], rows[:, 2:4] / 2
    boxes = torch.cat([centres - halves, centres + halves], dim=1)
    if every_class:
        boxes, scores, labels = detections.best_by_level(boxes, scores, [len(rows)], score, _MAX_CANDIDATES)
    else:
        scores, labels = scores.max(dim=1)
        keep = scores.topk(min(int((scores > score).sum()), _MAX_CANDIDATES)).indices
        boxes, scores, labels = boxes[keep], scores[keep], labels[keep]
    return detections.suppress(boxes, scores, labels, iou, max_boxes)


def postprocess(
    output: Tensor, score: float = 0.25, iou: float = 0.45, max_boxes: int = 300, every_class: bool = False
) -> list[dict[str, Tensor]]:
    """Return each image's `boxes`, `scores` and `labels`, after the score threshold and NMS.

    With `every_class`, a box is a candidate for each class that scores above `score`, and not only for its best class.
    """
    return [_detections(rows, score, iou, max_boxes, every_class) for rows in output]
