"""Check that the user's pictures and labels fit the model, before anything is built."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from harness.core import digest
from harness.core.errors import BadInput, first_few
from harness.core.model_spec import WITH_EXAMPLE
from harness.core.tensors import trees
from harness.core.tensors.thresholds import COCO_BOXES, WEAK_SCORE, Evaluation, with_thresholds
from harness.core.workload import Workload
from harness.data import image_folder, labels
from harness.data.labels import Labels
from harness.models import image_loader, loading, script
from harness.models.image_loader import ImageLoader, ImageSet
from harness.models.job import Job
from harness.verify import accuracy

_MOST_SAMPLED = 16  # calls that show how a detector counts its classes, and how low its scores go


def _class_name(workload: Workload, label: int) -> str:
    names = workload.names or ()
    return (
        names[label].partition(",")[0] if 0 <= label < len(names) and names[label] != str(label) else f"class {label}"
    )


@dataclass
class DatasetCheck:
    """Stores the job's `ImageSet`, and adds what the user should be told to `remarks` and `warnings`."""

    job: Job
    remarks: list[str]
    warnings: list[str] = field(default_factory=list)
    labelled_calls: int = 0

    def __post_init__(self) -> None:
        spec = self.job.spec
        self._folder = image_folder.read(Path(str(spec.images)))
        self._labels = labels.read(Path(spec.labels), self._folder) if spec.labels else None
        files = ((name, (self._folder.folder / name).read_bytes()) for name in self._folder.sizes)
        self._hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files}
        self._images = self._split()
        self._images.write(self.job)
        if others := [name for name in self._folder.other_files if str(self._folder.folder / name) != spec.labels]:
            self.warnings.append(f"skipped what is no JPEG, PNG or WebP picture: {first_few(others)}.")

    def _split(self) -> ImageSet:
        """Every second picture calibrates int8, and so do its copies. The rest, with the first, are held out."""
        distinct = list(dict.fromkeys(self._hashes.values()))
        calibrating = set(distinct[1::2] or distinct)
        return ImageSet(
            pictures=list(self._hashes),
            calibration=[name for name, content in self._hashes.items() if content in calibrating],
            held_out=[name for name, content in self._hashes.items() if content not in calibrating],
        )

    def digest(self) -> str:
        """A hash of the pictures and their labels."""
        return digest.of(self._hashes, self.job.dataset_file.read_text())

    def with_pictures(self, workload: Workload) -> Workload:
        """The workload with the first pictures as its example."""
        remedy = "return a Workload with a preprocess function from a FILE.py"
        if image_loader.preprocess_of(workload) is None:
            raise BadInput(f"its first input is no batch or list of RGB pictures; for --images, {remedy}")
        if workload.preprocess is None and self._labels:
            raise BadInput(f"its preprocessing is not known, so a figure for --labels would mislead; {remedy}")
        if workload.preprocess is None:
            self.remarks.append(
                "Its preprocessing is not known, so pictures were stretched to fit, as RGB from 0 to 1."
            )
        self._loader = ImageLoader.open(self.job, workload)
        self._first = self._loader.groups(self._loader.names)[0]
        try:
            self._batch = self._loader.batch(self._first)
        except Exception as error:
            raise BadInput(f"its preprocess fails on {self._first[0]}: {script.blamed(error)}") from error
        inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), self._batch.tensors)
        return replace(workload, inputs=inputs, kwargs=kwargs)

    def describe(self, workload: Workload, output: Any, detector: bool) -> None:
        """Say what eager finds in the first picture, which shows whether the weights and preprocessing are right."""
        seen = None
        if detector:
            found = Counter(
                next(accuracy.detections_in(workload, output, self._batch))["labels"].tolist()
            ).most_common()
            seen = first_few([f"{count} × {_class_name(workload, int(label))}" for label, count in found]) or "nothing"
        elif workload.names and (scores := accuracy.class_scores(output)) is not None:
            seen = _class_name(workload, int(scores[0].argmax()))
        if seen:
            self.remarks.append(
                f"In {self._first[0]}, the first of {len(self._folder.sizes):,} pictures, eager finds {seen}."
            )

    def _names(self, workload: Workload) -> Sequence[str] | None:
        """The class names. None if a library's loader only numbered the classes; a user's own numbers are names."""
        are_placeholders = self.job.spec.kind not in WITH_EXAMPLE and labels.are_only_numbers(workload.names or ())
        return None if are_placeholders else workload.names

    def _sample(self, workload: Workload, pictures: list[str]) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        """The name and detections of some of these pictures, evenly spread."""
        groups = self._loader.groups(pictures)
        for names in groups[:: math.ceil(len(groups) / _MOST_SAMPLED)]:
            batch = self._loader.batch(names)
            tensors = [tensor.to(self.job.settings.device) for tensor in batch.tensors]
            inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), tensors)
            output = workload.module(*inputs, **kwargs)
            yield from zip(names, accuracy.detections_in(workload, output, batch), strict=True)

    def _lacks_weak_boxes(self, workload: Workload, given: Labels) -> bool:
        """They are not missed if every picture has COCO's limit of boxes, since they would then hardly count."""
        counts = []
        for _, found in self._sample(workload, list(given.truth)):
            if (found["scores"] < WEAK_SCORE).any():
                return False
            counts.append(len(found["scores"]))
        return min(counts) < COCO_BOXES

    def _evaluation(self, workload: Workload, given: Labels) -> Evaluation:
        """How mAP is scored. A user's module may drop boxes before its postprocess, so its scores are looked at."""
        spec = self.job.spec
        evaluation = loading.evaluation_of(spec, workload)
        if spec.kind not in WITH_EXAMPLE or evaluation.metric(spec.end_to_end) != "mAP":
            return evaluation
        lowered = with_thresholds(workload, evaluation.changes(spec.end_to_end))
        return replace(evaluation, lacks_weak_boxes=self._lacks_weak_boxes(lowered, given))

    def _require_ids(self, workload: Workload, given: Labels) -> None:
        """Raise if a detector without names seems to count its labels from 0, since they are taken as category ids."""
        used = given.used
        ordered = dict(enumerate(number for number in sorted(given.categories) if number or 0 in used))
        if all(label == number for label, number in ordered.items()):
            return
        by_id = by_order = 0.0
        for name, found in self._sample(workload, [name for name in given.truth if given.truth[name]]):
            present = {box["category_id"] for box in given.truth[name]}
            for label, score in zip(found["labels"].tolist(), found["scores"].tolist(), strict=True):
                by_id += score * (label in present)
                by_order += score * (ordered.get(label) in present)
        if by_order > by_id:
            raise BadInput(
                f"it has no names, and its labels seem to count from 0, unlike the category ids in {given.file}; "
                "give its Workload the classes' `names`, in order"
            )

    def _match_boxes(self, workload: Workload, given: Labels) -> str:
        """Store a detector's labels, and return the rule by which they were matched to its classes."""
        categories, rule = labels.categories_of_classes(given, self._names(workload), len(workload.names or ()))
        if not workload.names:
            self._require_ids(workload, given)
        evaluation = self._evaluation(workload, given)
        self.remarks.append(evaluation.remark(self.job.spec.end_to_end))
        replace(
            self._images,
            truth=given.truth,
            categories={str(label): number for label, number in categories.items()},
            all_categories=list(given.categories),
            evaluation=evaluation,
        ).write(self.job)
        return rule

    def _match_folders(self, workload: Workload, given: Labels, count: int) -> str:
        """Store a classifier's labels, and return the rule by which they were matched to its classes."""
        if workload.names and len(workload.names) != count:
            raise BadInput(f"it has {len(workload.names)} names for {count} scores; give one for each score, in order")
        classes, rule = labels.classes_of_folders(given, self._names(workload), count)
        replace(self._images, truth={name: classes[folder] for name, folder in given.truth.items()}).write(self.job)
        return rule

    def match_labels(self, workload: Workload, output: Any, detector: bool) -> None:
        if (given := self._labels) is None:
            return
        if given.boxes:
            if not detector:
                raise BadInput(
                    f"{given.file} holds boxes, and this model gives none; a classifier takes a folder per class"
                )
            rule = self._match_boxes(workload, given)
        else:
            if detector or (scores := accuracy.class_scores(output)) is None:
                raise BadInput(
                    f"{given.file} has a folder per class, and this is no classifier; a detector takes COCO's JSON"
                )
            rule = self._match_folders(workload, given, scores.shape[1])
        self.labelled_calls = len(self._loader.groups(list(given.truth)))
        self.remarks.append(f"{len(given.truth):,} pictures have labels, matched to its classes by {rule}.")
        if unlabelled := [name for name in self._folder.sizes if name not in given.truth]:
            self.warnings.append(f"pictures without labels are left out of the figure: {first_few(unlabelled)}.")
        if given.empty:
            self.warnings.append(f"annotations with no box, or one of no area, are left out: {given.empty:,}.")
        if given.absent:
            self.warnings.append(
                f"labelled pictures that are not in the folder are left out: {first_few(given.absent)}."
            )
