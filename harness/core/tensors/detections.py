"""Post-processing for detectors: grids, score thresholds and non-maximum suppression (NMS).

A saved model's folder gets a copy of this file, so the file must not import anything from torchderby.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor


def cells(features: Tensor) -> Tensor:
    """Return the column and the row of each cell of a feature map, in a tensor of shape (rows, columns, 2).

    The grid is computed on every call, so that an exported graph is not tied to one image size.
    """
    rows, columns = (torch.arange(count, device=features.device).to(features.dtype) for count in features.shape[2:])
    return torch.stack(torch.meshgrid(columns, rows, indexing="xy"), dim=-1)


def _best(boxes: Tensor, scores: Tensor, score: float, most: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the boxes, scores and labels of the `most` best (box, class) pairs that score above `score`."""
    rows, labels = (scores > score).nonzero(as_tuple=True)
    best, order = scores[rows, labels].topk(torch.sym_min(rows.shape[0], most))
    return boxes[rows[order]], best, labels[order]


def best_by_level(boxes: Tensor, scores: Tensor, counts: Sequence[int], score: float, most: int) -> list[Tensor]:
    """Return the boxes, scores and labels of the `most` best candidates above `score` in each level of the pyramid.

    `counts` holds the number of rows that each level has in `boxes` and `scores`.
    """
    levels = zip(boxes.split_with_sizes(counts), scores.split_with_sizes(counts), strict=True)
    return [torch.cat(parts) for parts in zip(*(_best(*level, score, most) for level in levels), strict=True)]


def nms_by_class(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float) -> Tensor:
    """Return the indices of the boxes that survive NMS within each class, best first."""
    # Importing torchvision takes seconds, which a worker that only times the network need not spend.
    from torchvision.ops import batched_nms, nms

    if torch.compiler.is_exporting():  # batched_nms branches on the number of boxes, and ONNX's NMS has no float64
        span = 2 * torch.cat([boxes.flatten(), boxes.new_zeros(1)]).abs().max() + 1
        return torch.as_tensor(nms(boxes + span * labels[:, None], scores, iou))

    # batched_nms offsets each class by a multiple of the largest coordinate. That separates the classes only if no
    # coordinate is negative. In float64, the offset does not round the overlaps.
    moved = boxes.double() - boxes.min() if len(boxes) else boxes.double()
    kept: Tensor = batched_nms(moved, scores.to(torch.float64), labels, iou)
    return kept


def suppress(boxes: Tensor, scores: Tensor, labels: Tensor, iou: float, limit: int) -> dict[str, Tensor]:
    """Apply NMS within each class, and return the boxes, scores and labels of the `limit` best survivors."""
    keep = nms_by_class(boxes, scores, labels, iou)[:limit]
    return {"boxes": boxes[keep], "scores": scores[keep], "labels": labels[keep]}


Found = dict[str, Tensor]  # the boxes, scores and labels of one image


def as_found(output: Sequence[Mapping[str, Tensor]]) -> list[Found]:
    """Return each image's detections, for a model that applies thresholds and NMS itself."""
    return [{key: detections[key] for key in ("boxes", "scores", "labels")} for detections in output]


def from_fixed(output: Sequence[Tensor]) -> list[Found]:
    """Return each image's detections, for a model that returns a count with padded boxes, scores and classes."""
    return [
        {"boxes": corners[:count], "scores": scores[:count], "labels": labels[:count].long()}
        for count, corners, scores, labels in zip(*output, strict=True)
    ]


def _best_by_class(corners: Tensor, scores: Tensor, score: float, most: int) -> list[Tensor]:
    """Return the boxes, scores and labels of the `most` best candidates above `score` in each class."""
    best, rows = scores[:, 1:].topk(min(most, len(scores)), dim=0)  # the first class is the background
    kept = best > score
    return [corners[rows[kept]], best[kept], kept.nonzero()[:, 1] + 1]


def from_dense(
    output: Mapping[str, Tensor],
    size: tuple[int, int],
    levels: Sequence[int] | None,
    candidates: int,
    score: float,
    iou: float,
    max_boxes: int,
) -> list[Found]:
    """Return each image's detections, for a model that returns a box and class scores for every anchor.

    Boxes are clipped to `size`, which is the image's height and width. `levels` holds the number of anchors in each
    level of the pyramid, and the best `candidates` of each level go into NMS. If `levels` is None, the best
    `candidates` of each class go into NMS instead.
    """
    per_image = []
    for corners, scores in zip(output["boxes"], output["scores"], strict=True):
        corners = corners.clamp(min=0).minimum(torch.tensor(size[::-1] * 2, device=corners.device))
        if levels:
            best = best_by_level(corners, scores, levels, score, candidates)
        else:
            best = _best_by_class(corners, scores, score, candidates)
        per_image.append(suppress(best[0], best[1], best[2], iou, max_boxes))
    return per_image
