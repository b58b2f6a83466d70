"""Thresholds and non-maximum suppression (NMS) that run inside a model, with outputs of a fixed size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.core.tensors import detections

ABSENT = -1.0  # the score that marks a box as dropped, or as padding

Fixed = tuple[Tensor, Tensor, Tensor, Tensor]  # each image's count of boxes, and its padded boxes, scores and classes


@torch.library.custom_op("torchderby::survivors", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def survivors(boxes: Tensor, scores: Tensor, score: float, iou: float, limit: int) -> Tensor:
    """Return `scores`, of shape (images, classes, rows), with `ABSENT` for each box that is dropped.

    A box is kept if it scores above `score`, survives NMS, and is among its image's best `limit` boxes. This is a
    single operator with an output of known size, so it causes no graph break, and is exported as ONNX's
    NonMaxSuppression. It waits for the device, so its tag keeps it out of CUDA graphs.
    """
    kept = scores.new_full(scores.shape, ABSENT)
    for corners, image_scores, image_kept in zip(boxes, scores, kept, strict=True):
        labels, rows = (image_scores > score).nonzero(as_tuple=True)
        best = detections.nms_by_class(corners[rows], image_scores[labels, rows], labels, iou)[:limit]
        image_kept[labels[best], rows[best]] = image_scores[labels[best], rows[best]]
    return kept


survivors.register_fake(lambda boxes, scores, *_: scores.new_empty(scores.shape))


def _picked(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.gather(1, rows[..., None].expand(-1, -1, 4))


def _top(scores: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """Return the highest `limit` scores and their indices. If there are too few, pad with `ABSENT` and index 0."""
    best, indices = torch.nn.functional.pad(scores, (0, limit), value=ABSENT).topk(limit)
    return best, torch.where(best > ABSENT, indices, 0)


def _counted(boxes: Tensor, scores: Tensor, labels: Tensor) -> Fixed:
    """Return each image's count of real boxes, and then the boxes, scores and labels with their padding set to zero."""
    real = scores > ABSENT
    zeroed = torch.where(real[..., None], boxes, 0), torch.where(real, scores, 0), torch.where(real, labels, 0).int()
    return real.sum(dim=1).int(), *zeroed


def suppressed(boxes: Tensor, scores: Tensor, score: float, iou: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """Apply the threshold and NMS, and return the boxes, scores and labels of each image's best `limit` survivors.

    `boxes` has the shape (images, rows, 4), and `scores` has the shape (images, rows, classes).
    """
    classes = scores.shape[2]
    best, indices = _top(survivors(boxes, scores.mT.contiguous(), score, iou, limit).mT.flatten(1), limit)
    return _picked(boxes, indices // classes), best, indices % classes


def packed(boxes: Tensor, scores: Tensor, labels: Tensor, limit: int) -> Fixed:
    """Return the fixed-size output, which holds the best `limit` boxes of each image, padded with zeros."""
    best, indices = _top(scores, limit)
    return _counted(_picked(boxes, indices), best, labels.gather(1, indices))


def best_of(scores: Tensor, most: int) -> Tensor:
    """Return the scores with `ABSENT` in place of all but the highest `most` along the last axis."""
    least = torch.nn.functional.pad(scores, (0, most), value=ABSENT).topk(most).values[..., -1:]
    return torch.where(scores >= least, scores, ABSENT)


def best_by_level(scores: Tensor, counts: Sequence[int], most: int) -> Tensor:
    """Return the scores with `ABSENT` in place of all but the highest `most` of each feature level.

    `counts` holds the number of rows in each level.
    """
    levels = scores.split_with_sizes(counts, dim=1)
    return torch.cat([best_of(level.flatten(1), most).view_as(level) for level in levels], dim=1)
