"""Thresholds and NMS inside the model, with outputs of a fixed size: count, boxes, scores and classes."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.core.tensors import detections, trees
from harness.core.tensors.thresholds import thresholds_of
from harness.core.workload import Workload

ABSENT = -1.0  # the score of what is no candidate
_MOST_BOXES = 300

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


def _best_of(scores: Tensor, most: int) -> Tensor:
    """With `ABSENT` for all but the `most` best along the last axis."""
    least = torch.nn.functional.pad(scores, (0, most), value=ABSENT).topk(most).values[..., -1:]
    return torch.where(scores >= least, scores, ABSENT)


def best_by_level(scores: Tensor, counts: Sequence[int], most: int) -> Tensor:
    """The scores, with `ABSENT` for all but the `most` best of each level. `counts` are the levels' rows."""
    levels = scores.split_with_sizes(counts, dim=1)
    return torch.cat([_best_of(level.flatten(1), most).view_as(level) for level in levels], dim=1)


def _from_dense(
    output: Mapping[str, Tensor],
    _: Tensor,
    size: tuple[int, int],
    levels: Sequence[int] | None,
    candidates: int,
    score: float,
    iou: float,
    max_boxes: int,
) -> Fixed:
    """What `detections.from_dense` does, for a whole batch."""
    boxes, scores = output["boxes"].clamp(min=0), output["scores"]
    if levels:
        scores = best_by_level(scores, levels, candidates)
    else:
        scores = torch.nn.functional.pad(_best_of(scores[..., 1:].mT, candidates).mT, (1, 0), value=ABSENT)
    return packed(
        *suppressed(boxes.minimum(boxes.new_tensor(size[::-1] * 2)), scores, score, iou, max_boxes), max_boxes
    )


def _padded(output: Any, _: Tensor, postprocess: Callable[..., Sequence[Mapping[str, Tensor]]], limit: int) -> Fixed:
    """Run any detector's own post-processing, and pad each picture's result to `limit` boxes."""
    pictures = []
    for found in postprocess(output):
        boxes, scores, labels = found["boxes"], found["scores"], found["labels"]
        blank = boxes.new_zeros(1, 4), scores.new_full([1], ABSENT), labels.new_zeros(1)  # so that there is a last one
        whole = [torch.cat(parts)[None] for parts in zip((boxes, scores, labels), blank, strict=True)]
        pictures.append(packed(whole[0], whole[1], whole[2], limit))
    count, boxes, scores, labels = map(torch.cat, zip(*pictures, strict=True))
    return count, boxes, scores, labels


class EndToEnd(torch.nn.Module):
    torchderby_wraps = "detector"

    def __init__(self, detector: torch.nn.Module, select: Callable[[Any, Tensor], Fixed]) -> None:
        super().__init__()
        self.detector, self.select = detector, select

    def forward(self, *inputs: Any, **kwargs: Any) -> Fixed:
        return self.select(self.detector(*inputs, **kwargs), trees.tensors((inputs, kwargs))[0])


def limit_of(workload: Workload, asked: int | None) -> int:
    """How many boxes a picture has in the fixed-size output."""
    return int(asked or thresholds_of(workload).get("max_boxes") or _MOST_BOXES)


def end_to_end(workload: Workload, limit: int, batched: Callable[..., Fixed] | None) -> Workload:
    """The workload with its post-processing inside the module.

    `batched(output, pictures, score, iou, max_boxes)`, if given, does the post-processing for a whole batch at once.
    """
    postprocess = workload.postprocess or detections.as_found
    if batched:
        select = partial(batched, **thresholds_of(workload))
    elif isinstance(postprocess, partial) and postprocess.func is detections.from_dense:
        select = partial(_from_dense, **postprocess.keywords)
    else:
        select = partial(_padded, postprocess=postprocess, limit=limit)
    return replace(workload, module=EndToEnd(workload.module, select).eval(), postprocess=detections.from_fixed)
