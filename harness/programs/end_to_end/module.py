"""Put a detector's thresholds and NMS inside its module, which then has four outputs of a fixed size."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from harness.core.job import Job
from harness.core.tensors import detections, trees
from harness.core.tensors.fixed_size_nms import ABSENT, Fixed, best_by_level, best_of, packed, suppressed
from harness.core.tensors.thresholds import thresholds_of
from harness.core.workload import Workload
from harness.models.restoring import fresh_workload
from suites import catalog

OUTPUT_NAMES = ("count", "boxes", "scores", "classes")
_MOST_BOXES = 300  # the boxes in each image's output, if neither the user nor the detector sets a limit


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
    """Do the post-processing of `detections.from_dense` for a whole batch at once, with a fixed-size result."""
    boxes, scores = output["boxes"].clamp(min=0), output["scores"]
    if levels:
        scores = best_by_level(scores, levels, candidates)
    else:
        scores = torch.nn.functional.pad(best_of(scores[..., 1:].mT, candidates).mT, (1, 0), value=ABSENT)
    return packed(
        *suppressed(boxes.minimum(boxes.new_tensor(size[::-1] * 2)), scores, score, iou, max_boxes), max_boxes
    )


def _padded(output: Any, _: Tensor, postprocess: Callable[..., Sequence[Mapping[str, Tensor]]], limit: int) -> Fixed:
    """Run any detector's own post-processing, and pad each image's result to `limit` boxes."""
    images = []
    for detected in postprocess(output):
        boxes, scores, labels = detected["boxes"], detected["scores"], detected["labels"]
        # Append a blank box, so that index 0 is valid even if nothing was detected.
        blank = boxes.new_zeros(1, 4), scores.new_full([1], ABSENT), labels.new_zeros(1)
        batched = [torch.cat(parts)[None] for parts in zip((boxes, scores, labels), blank, strict=True)]
        images.append(packed(batched[0], batched[1], batched[2], limit))
    count, boxes, scores, labels = map(torch.cat, zip(*images, strict=True))
    return count, boxes, scores, labels


class EndToEnd(torch.nn.Module):
    """Runs a detector, and then `select`, which gets the detector's output and the first input tensor."""

    torchderby_wraps = "detector"
    torchderby_output_names = OUTPUT_NAMES

    def __init__(self, detector: torch.nn.Module, select: Callable[[Any, Tensor], Fixed]) -> None:
        super().__init__()
        self.detector, self.select = detector, select

    def forward(self, *inputs: Any, **kwargs: Any) -> Fixed:
        return self.select(self.detector(*inputs, **kwargs), trees.tensors((inputs, kwargs))[0])


def limit_of(workload: Workload, max_boxes: int | None) -> int:
    """Return how many boxes each image has in the fixed-size output. `max_boxes` is the user's limit, if any."""
    return int(max_boxes or thresholds_of(workload).get("max_boxes") or _MOST_BOXES)


def with_nms(workload: Workload, limit: int, batched: Callable[..., Fixed] | None) -> Workload:
    """Return the workload with its post-processing inside the module.

    `batched(output, images, score, iou, max_boxes)`, if given, does the post-processing for a whole batch at once.
    """
    postprocess = workload.postprocess or detections.as_found
    if batched:
        select = partial(batched, **thresholds_of(workload))
    elif isinstance(postprocess, partial) and postprocess.func is detections.from_dense:
        select = partial(_from_dense, **postprocess.keywords)
    else:
        select = partial(_padded, postprocess=postprocess, limit=limit)
    return replace(workload, module=EndToEnd(workload.module, select).eval(), postprocess=detections.from_fixed)


def workload_of(job: Job) -> Workload:
    """Return a new copy of the job's workload, with its post-processing inside the module."""
    spec = job.spec
    workload = fresh_workload(job)
    batched = catalog.batched_selection(spec.target) if spec.origin == "builtin" else None
    return with_nms(workload, limit_of(workload, spec.max_boxes), batched)


def layout_file(job: Job) -> Path:
    """Return the file that holds the layout of the four outputs. `Job.layout_file` has that of the dense outputs."""
    return job.folder / "fixed-layout.pt"
