"""Match COCO's annotations to a detector's classes, and score its mean average precision (mAP) against them."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch

from harness.backends import needs
from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.model_spec import ORIGINS_WITH_EXAMPLE
from harness.core.tensors import trees
from harness.core.tensors.detections import as_found
from harness.core.tensors.thresholds import COCO_BOXES, WEAK_SCORE, Evaluation, with_thresholds
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data import imaging
from harness.data.labels import Labels, categories_of_classes
from harness.models import loading
from harness.models.dataset import Dataset
from harness.models.readers.reader import Batch
from harness.verify import arrays
from harness.verify.judge import Outputs
from harness.verify.tasks.classification import class_names
from harness.verify.tasks.scorer import Scorer
from harness.verify.tasks.task import (
    MatchedLabels,
    ModelWithExamples,
)

_MAX_SAMPLED_CALLS = 16  # the most calls that are made to see how a detector numbers its classes, or how low it scores
_BLOCKS = 10  # The images are split into this many blocks, whose mAPs give the interval of a change in mAP.

Detections = dict[str, torch.Tensor]


def detections_in(workload: Workload, output: Any, batch: Batch) -> Iterator[Detections]:
    """Post-process an output into each image's detections, in the pixels of the original image."""
    detections = (workload.postprocess or as_found)(output)
    return map(imaging.mapped_back, detections, batch.frames, batch.sizes)


def _sample(model: ModelWithExamples, workload: Workload, images: list[str]) -> Iterator[tuple[str, Detections]]:
    """Run the workload on an evenly spread sample of these images, and yield the name and detections of each."""
    groups = model.loader.groups(images)
    for names in groups[:: math.ceil(len(groups) / _MAX_SAMPLED_CALLS)]:
        batch = model.loader.reader.batch(names)
        tensors = [tensor.to(model.job.settings.device) for tensor in batch.tensors]
        positional, keywords = trees.with_tensors((workload.inputs, workload.kwargs), tensors)
        output = workload.module(*positional, **keywords)
        yield from zip(names, detections_in(workload, output, batch), strict=True)


def _lacks_weak_boxes(model: ModelWithExamples, workload: Workload, labels: Labels) -> bool:
    """Return whether the detector drops the boxes with low scores, which a paper's mAP includes.

    The result is False if every sampled image already has COCO's limit of boxes, since further boxes hardly count.
    """
    counts = []
    for _, detections in _sample(model, workload, list(labels.truth)):
        if (detections["scores"] < WEAK_SCORE).any():
            return False
        counts.append(len(detections["scores"]))
    return min(counts) < COCO_BOXES


def _evaluation(model: ModelWithExamples, labels: Labels, fixed_thresholds: bool) -> Evaluation:
    """Return the thresholds at which mAP is scored.

    A user's own module may drop boxes before its postprocess is called, so its scores are inspected too.
    """
    spec = model.job.spec
    evaluation = loading.evaluation_of(spec, model.workload, fixed_thresholds)
    if spec.origin not in ORIGINS_WITH_EXAMPLE or evaluation.metric(fixed_thresholds) != "mAP":
        return evaluation
    lowered = with_thresholds(model.workload, evaluation.changes(fixed_thresholds))
    return replace(evaluation, lacks_weak_boxes=_lacks_weak_boxes(model, lowered, labels))


def _require_category_ids(model: ModelWithExamples, labels: Labels) -> None:
    """Raise `BadInput` if a detector without class names seems to count its classes from 0.

    Such a detector's labels are taken as COCO's category ids, but they might be positions in the list of categories.
    Both readings are tried on a sample of the images. The better reading puts more of the boxes' total score
    on categories that are annotated in their image.
    """
    used = labels.used
    id_by_order = dict(enumerate(number for number in sorted(labels.categories) if number or 0 in used))
    if all(label == number for label, number in id_by_order.items()):
        return
    score_as_ids = score_by_order = 0.0
    annotated = [name for name in labels.truth if labels.truth[name]]
    for name, detections in _sample(model, model.workload, annotated):
        present = {box["category_id"] for box in labels.truth[name]}
        for label, score in zip(detections["labels"].tolist(), detections["scores"].tolist(), strict=True):
            score_as_ids += score * (label in present)
            score_by_order += score * (id_by_order.get(label) in present)
    if score_by_order > score_as_ids:
        raise BadInput(
            f"it has no names, and its labels seem to count from 0, unlike the category ids in {labels.file}; "
            "give its Workload the classes' `names`, in order"
        )


def match(labels: Labels, model: ModelWithExamples, fixed_thresholds: bool) -> MatchedLabels:
    """Match COCO's categories to the detector's classes.

    `fixed_thresholds` says that the detector's thresholds are compiled in, so that scoring cannot lower them.
    """
    workload = model.workload
    if lacking := needs.module("pycocotools", ["pycocotools"]):
        raise BadInput(f"mAP cannot be scored, since {lacking}")
    categories, rule = categories_of_classes(labels, class_names(model.job.spec, workload), len(workload.names or ()))
    if not workload.names:
        _require_category_ids(model, labels)
    evaluation = _evaluation(model, labels, fixed_thresholds)
    dataset = replace(
        model.dataset,
        truth=labels.truth,
        categories={str(label): number for label, number in categories.items()},
        all_categories=list(labels.categories),
        evaluation=evaluation,
    )
    return MatchedLabels(dataset, rule, evaluation.remark(fixed_thresholds))


def _coco_boxes(detections: Detections, categories: dict[str, int]) -> list[dict[str, Any]]:
    """Return an image's detections in COCO's format. A box whose class has no category is left out."""
    rows = zip(*(detections[key].tolist() for key in ("boxes", "scores", "labels")), strict=True)
    return [
        {"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "category_id": categories[str(int(label))]}
        for (x1, y1, x2, y2), score, label in rows
        if str(int(label)) in categories
    ]


class MeanAveragePrecision(Scorer):
    """Scores outputs that are nested like `layout`, and that the workload's postprocess turns into boxes."""

    def __init__(
        self, job: Job, workload: Workload, truth: Mapping[str, Any], layout: Any, fixed_thresholds: bool
    ) -> None:
        self._dataset = Dataset.read(job)
        assert self._dataset.evaluation is not None
        super().__init__(job, with_thresholds(workload, self._dataset.evaluation.changes(fixed_thresholds)), truth)
        self._layout = layout
        self._metric = self._dataset.evaluation.metric(fixed_thresholds)

    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        images = detections_in(self.workload, arrays.into_layout(self._layout, outputs), batch)
        return ({key: image[key].clone() for key in ("boxes", "scores", "labels")} for image in images)

    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy:
        from harness.data.coco_map import MeanPrecision  # It needs pycocotools, which other runs may lack.

        assert self._dataset.categories is not None and self._dataset.all_categories is not None
        precision = MeanPrecision(self._dataset.all_categories)
        for detections, annotations in zip(answers, labels, strict=True):
            precision.add(annotations, _coco_boxes(detections, self._dataset.categories))
        value, parts = precision.values(_BLOCKS)
        return Accuracy(metric=self._metric, value=value, examples=len(answers), parts=parts)
