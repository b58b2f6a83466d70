"""A model's accuracy on the user's labelled pictures."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from harness.core.tensors import detections, trees
from harness.core.tensors.thresholds import with_thresholds
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data import pictures
from harness.models.image_loader import Batch, ImageLoader, ImageSet
from harness.models.job import Job
from harness.verify import arrays
from harness.verify.tensors import Array


def class_scores(output: Any) -> torch.Tensor | None:
    """The output's first tensor, if that holds floats of shape (pictures, classes)."""
    first = next(iter(trees.tensors(output)), None)
    return first if first is not None and first.ndim == 2 and first.shape[1] > 1 and first.is_floating_point() else None


def detections_in(workload: Workload, output: Any, batch: Batch) -> Iterator[dict[str, torch.Tensor]]:
    """Each picture's detections, in its own pixels."""
    found = (workload.postprocess or detections.as_found)(output)
    return map(pictures.mapped_back, found, batch.frames, batch.sizes)


def _coco_boxes(found: dict[str, torch.Tensor], categories: dict[str, int]) -> list[dict[str, Any]]:
    rows = zip(*(found[key].tolist() for key in ("boxes", "scores", "labels")), strict=True)
    return [
        {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "category_id": categories[str(int(label))]}
        for (x1, y1, x2, y2), score, label in rows
        if str(int(label)) in categories
    ]


def measure(job: Job, run: Callable[[list[torch.Tensor]], Mapping[str, Array]]) -> Accuracy | None:
    """Top-1 accuracy or mAP of the model that `run` calls. None if no evaluated picture has a label."""
    workload, layout, images = job.fresh_workload(), job.layout(), ImageSet.read(job)
    loader, labelled = ImageLoader.open(job, workload), images.truth or {}
    if not (truth := {name: labelled[name] for name in loader.evaluated if name in labelled}):
        return None
    batches = ((names, loader.batch(names)) for names in loader.groups(list(truth)))
    calls = ((names, batch, arrays.into_layout(layout, run(batch.tensors))) for names, batch in batches)
    if images.evaluation is None:
        right = 0
        for names, _, output in calls:
            chosen = trees.tensors(output)[0].argmax(dim=1).tolist()
            right += sum(truth[name] == label for name, label in zip(names, chosen, strict=False))
        return Accuracy(metric="top-1", value=right / len(truth), pictures=len(truth))
    from harness.data.coco_map import MeanPrecision

    assert images.categories is not None and images.all_categories is not None
    workload = with_thresholds(workload, images.evaluation.changes(job.spec.end_to_end))
    precision = MeanPrecision(images.all_categories)
    for names, batch, output in calls:
        for name, found in zip(names, detections_in(workload, output, batch), strict=True):
            precision.add(truth[name], _coco_boxes(found, images.categories))
    return Accuracy(metric=images.evaluation.metric(job.spec.end_to_end), value=precision.value(), pictures=len(truth))
