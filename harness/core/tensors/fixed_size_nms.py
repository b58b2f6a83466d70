"""Thresholds and NMS inside the model, with outputs of a fixed size: count, boxes, scores and classes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.core.tensors import detections

ABSENT = -1.0  # the score of what is no candidate

Fixed = tuple[Tensor, Tensor, Tensor, Tensor]


@torch.library.custom_op("torchderby::survivors", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def survivors(boxes: Tensor, scores: Tensor, score: float, iou: float, limit: int) -> Tensor:
    """`scores` (pictures, classes, rows), with `ABSENT` for what NMS drops. The best `limit` of each picture are kept.

    As one operator with an output of known size, it breaks no graph, and becomes ONNX's NonMaxSuppression. It waits
    for the device, so its tag keeps it out of CUDA graphs.
    """
    kept = scores.new_full(scores.shape, ABSENT)
    for corners, own, result in zip(boxes, scores, kept, strict=True):
        labels, rows = (own > score).nonzero(as_tuple=True)
        best = detections.nms_by_class(corners[rows], own[labels, rows], labels, iou)[:limit]
        result[labels[best], rows[best]] = own[labels[best], rows[best]]
    return kept


survivors.register_fake(lambda boxes, scores, *_: scores.new_empty(scores.shape))


def _picked(boxes: Tensor, rows: Tensor) -> Tensor:
    return boxes.gather(1, rows[..., None].expand(-1, -1, 4))


def _top(scores: Tensor, limit: int) -> tuple[Tensor, Tensor]:
    """The best `limit` scores and their indices. Missing ones are `ABSENT`, with the index 0."""
    best, places = torch.nn.functional.pad(scores, (0, limit), value=ABSENT).topk(limit)
    return best, torch.where(best > ABSENT, places, 0)


def _counted(boxes: Tensor, scores: Tensor, labels: Tensor) -> Fixed:
    """Adds each picture's count of real boxes, and zeroes the rest."""
    real = scores > ABSENT
    zeroed = torch.where(real[..., None], boxes, 0), torch.where(real, scores, 0), torch.where(real, labels, 0).int()
    return real.sum(dim=1).int(), *zeroed


def suppressed(boxes: Tensor, scores: Tensor, score: float, iou: float, limit: int) -> tuple[Tensor, Tensor, Tensor]:
    """`boxes` (pictures, rows, 4) and `scores` (pictures, rows, classes) to the best that survive, with labels."""
    classes = scores.shape[2]
    best, places = _top(survivors(boxes, scores.mT.contiguous(), score, iou, limit).mT.flatten(1), limit)
    return _picked(boxes, places // classes), best, places % classes


def packed(boxes: Tensor, scores: Tensor, labels: Tensor, limit: int) -> Fixed:
    """The fixed-size output: the best `limit` boxes of each picture, then zeros."""
    best, places = _top(scores, limit)
    return _counted(_picked(boxes, places), best, labels.gather(1, places))


def best_of(scores: Tensor, most: int) -> Tensor:
    """With `ABSENT` for all but the `most` best along the last axis."""
    least = torch.nn.functional.pad(scores, (0, most), value=ABSENT).topk(most).values[..., -1:]
    return torch.where(scores >= least, scores, ABSENT)


def best_by_level(scores: Tensor, counts: Sequence[int], most: int) -> Tensor:
    """The scores, with `ABSENT` for all but the `most` best of each level. `counts` are the levels' rows."""
    levels = scores.split_with_sizes(counts, dim=1)
    return torch.cat([best_of(level.flatten(1), most).view_as(level) for level in levels], dim=1)
