"""FCOS's thresholds and NMS for a whole batch, in a form that compilers take."""

from collections.abc import Mapping

import torch
from torch import Tensor

from harness.data import fixed
from suites._fcos.steps import CANDIDATES_PER_LEVEL, cells_per_level


def _best_of(level: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(level.flatten(1), (0, CANDIDATES_PER_LEVEL), value=fixed.ABSENT)
    return torch.where(level >= padded.topk(CANDIDATES_PER_LEVEL).values[:, -1, None, None], level, fixed.ABSENT)


def select(output: Mapping[str, Tensor], pictures: Tensor, score: float, iou: float, max_boxes: int) -> fixed.Fixed:
    levels = output["scores"].split_with_sizes(cells_per_level(*pictures.shape[2:]), dim=1)
    candidates = torch.cat([_best_of(level) for level in levels], dim=1)
    boxes, scores, labels = fixed.suppressed(output["boxes"], candidates, score, iou, max_boxes)
    boxes = boxes.clamp(min=0).minimum(output["size"].flip(0).repeat(2).to(boxes.dtype))
    visible = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    return fixed.packed(boxes, torch.where(visible, scores, fixed.ABSENT), labels, max_boxes)
