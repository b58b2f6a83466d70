"""A model's accuracy on the user's labelled examples."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from harness.core.job import Job
from harness.core.tensors import detections
from harness.core.tensors.thresholds import with_thresholds
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data import pictures, texts
from harness.models import inputs
from harness.models.dataset import Dataset, Loader
from harness.models.readers import Batch
from harness.models.restoring import fresh_workload, layout_file, read_layout
from harness.verify import arrays
from harness.verify.tensors import Array

Calls = Iterator[tuple[Sequence[str], Batch, Mapping[str, Array]]]
_BLOCKS = 10  # of pictures, whose mAPs give the interval of a change
_CHUNK = 1024  # embeddings that are compared with all others at a time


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


def _mean_precision(job: Job, workload: Workload, data: Dataset, truth: Mapping[str, Any], calls: Calls) -> Accuracy:
    from harness.data.coco_map import MeanPrecision

    assert data.categories is not None and data.all_categories is not None and data.evaluation is not None
    workload, layout = (
        with_thresholds(workload, data.evaluation.changes(job.spec.end_to_end)),
        read_layout(layout_file(job)),
    )
    precision = MeanPrecision(data.all_categories)
    for names, batch, outputs in calls:
        for name, found in zip(names, detections_in(workload, arrays.into_layout(layout, outputs), batch), strict=True):
            precision.add(truth[name], _coco_boxes(found, data.categories))
    value, parts = precision.values(_BLOCKS)
    return Accuracy(metric=data.evaluation.metric(job.spec.end_to_end), value=value, pictures=len(truth), parts=parts)


def embed(workload: Workload, output: Array, tensors: Sequence[torch.Tensor]) -> Array:
    """Of unit length. The input with "mask" in its name says which tokens are padding."""
    masks = (one for name, one in zip(inputs.input_names(workload), tensors, strict=True) if "mask" in name.lower())
    return texts.embeddings(output.astype(np.float64), next(map(arrays.to_array, masks), None), workload.pooling, True)


def nearest_neighbours(vectors: Array) -> Array:
    """The place of the most similar other vector, for each of these of unit length."""
    found = []
    for start in range(0, len(vectors), _CHUNK):
        similarities = np.nan_to_num(vectors[start : start + _CHUNK] @ vectors.T)
        np.fill_diagonal(similarities[:, start:], -np.inf)
        found.append(similarities.argmax(1))
    return np.concatenate(found)


def _scores(task: str | None, answers: Array, labels: Array) -> tuple[str, Array]:
    """The metric's name, and each example's share of it. Their mean is its value."""
    if task == "embedding":
        return "nearest-neighbour accuracy", labels[nearest_neighbours(answers)] == labels
    if task == "regression":
        return "R²", 1 - np.square(answers.ravel() - labels) / labels.var()
    return "top-1", answers.argmax(1) == labels


def measure(job: Job, run: Callable[[list[torch.Tensor]], Mapping[str, Array]]) -> Accuracy | None:
    """That of the model that `run` calls. None if the evaluated examples have too few labels for a figure."""
    workload, data, task = fresh_workload(job), Dataset.read(job), job.program.task
    loader, labelled = Loader.open(job, workload), data.truth or {}
    if not (truth := {name: labelled[name] for name in loader.evaluated if name in labelled}):
        return None
    batches = ((names, loader.reader.batch(names)) for names in loader.groups(list(truth)))
    calls = ((names, batch, run(batch.tensors)) for names, batch in batches)
    if data.evaluation is not None:
        return _mean_precision(job, workload, data, truth, calls)
    if task != "classification" and len(set(truth.values())) < 2:
        return None
    answers = []
    for names, batch, outputs in calls:
        first = next(iter(outputs.values()))
        answers.append((embed(workload, first, batch.tensors) if task == "embedding" else first)[: len(names)])
    metric, scores = _scores(task, np.concatenate(answers), np.array(list(truth.values())))
    if not np.isfinite(scores).all():
        return None
    return Accuracy(metric=metric, value=float(scores.mean()), pictures=len(truth), parts=scores.astype(float).tolist())
