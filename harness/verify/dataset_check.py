"""Check that the user's examples and labels fit the model, before anything is built."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.backends import needs
from harness.core import digest
from harness.core.errors import BadInput, first_few
from harness.core.job import Job
from harness.core.model_spec import WITH_EXAMPLE
from harness.core.tensors import trees
from harness.core.tensors.thresholds import COCO_BOXES, WEAK_SCORE, Evaluation, with_thresholds
from harness.core.workload import Workload
from harness.data import label_tables, labels, tables
from harness.data.data_files import DataFiles
from harness.data.labels import Labels
from harness.models import dataset, inputs, loading, script
from harness.models.axes import Names
from harness.models.dataset import Dataset, Loader
from harness.models.readers import Source, Tensors, Texts
from harness.verify import accuracy, task_choice

_MOST_SAMPLED = 16  # calls that show how a detector counts its classes, and how low its scores go


def _class_name(workload: Workload, label: int) -> str:
    names = workload.names or ()
    return (
        names[label].partition(",")[0] if 0 <= label < len(names) and names[label] != str(label) else f"class {label}"
    )


def _number(label: str) -> float | None:
    with suppress(ValueError):
        return number if math.isfinite(number := float(label)) else None
    return None


def _plain_label(label: str) -> str:
    """A spreadsheet or pandas may write the class 1 as 1.0."""
    number = _number(label)
    return str(int(number)) if number is not None and number.is_integer() else label


class DatasetCheck:
    """Stores the job's `Dataset`, and adds what the user should be told to `remarks` and `warnings`."""

    def __init__(self, job: Job, files: DataFiles, remarks: list[str]) -> None:
        self.job, self._files, self.remarks = job, files, remarks
        self.warnings: list[str] = []
        self._labels_path = Path(job.spec.labels) if job.spec.labels else None
        self._labels = None
        if (path := self._labels_path) and files.pictures and path.suffix.lower() not in tables.SUFFIXES:
            self._labels = labels.read(path, files.pictures)  # before the model, which may take long to load
        if others := [name for name in files.other_files if files.folder / name != self._labels_path]:
            known = "JPEG, PNG or WebP picture" if files.pictures else f"file of {files.kind}"
            self.warnings.append(f"skipped what is no {known}: {first_few(others)}.")

    def _split(self, source: Source) -> Dataset:
        """Every second example calibrates int8, and so do its copies. The rest, with the first, are held out."""
        distinct = list(dict.fromkeys(self._hashes.values()))
        calibrating = set(distinct[1::2] or distinct)
        return Dataset(
            source=source,
            names=list(self._hashes),
            calibration=[name for name, content in self._hashes.items() if content in calibrating],
            held_out=[name for name, content in self._hashes.items() if content not in calibrating],
        )

    def digest(self) -> str:
        """A hash of the examples and their labels."""
        return digest.of(self._hashes, self.job.dataset_file.read_text())

    def _require_known_preprocessing(self, workload: Workload) -> None:
        if self._files.kind != "pictures" or workload.preprocess is not None:
            return
        if self._labels_path:
            raise BadInput(
                "its preprocessing is not known, so a figure for --labels would mislead; "
                "return a Workload with a preprocess function from a FILE.py"
            )
        self.remarks.append("Its preprocessing is not known, so pictures were stretched to fit, as RGB from 0 to 1.")

    def with_examples(self, workload: Workload, axes: Names) -> Workload:
        """The workload with the user's first examples as its own. All of them have then been read once."""
        files, names = self._files, inputs.input_names(workload)
        source = Source(kind=files.kind, files=files.files, is_one_file=files.is_one_file, inputs=names, axes=axes)
        self._reader = dataset.reader_of(self.job.spec, source, workload)
        self._require_known_preprocessing(workload)
        self._hashes = self._reader.scan(self.remarks)
        if not self._hashes:
            raise BadInput(f"{self.job.spec.data_path} holds no example")
        self._data = self._split(source)
        self._data.write(self.job)
        self._loader = Loader(self._reader, self._data.names, self._data.calibration, self._data.names)
        self._first = self._loader.groups(self._loader.names)[0]
        try:
            self._batch = self._reader.batch(self._first)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"its preprocess fails on {self._first[0]}: {script.blamed(error)}") from error
        positional, keywords = trees.with_tensors((workload.inputs, workload.kwargs), self._batch.tensors)
        return replace(workload, inputs=positional, kwargs=keywords)

    def describe(self, workload: Workload, output: Any, detector: bool) -> None:
        """Say what eager finds in the first example, which shows whether the weights and preprocessing are right."""
        seen = None
        if detector and self._files.pictures:
            found = Counter(
                next(accuracy.detections_in(workload, output, self._batch))["labels"].tolist()
            ).most_common()
            seen = first_few([f"{count} × {_class_name(workload, int(label))}" for label, count in found]) or "nothing"
        elif workload.names and (scores := task_choice.class_scores(output)) is not None:
            seen = _class_name(workload, int(scores[0].argmax()))
        if seen:
            self.remarks.append(
                f"In {self._first[0]}, the first of {len(self._hashes):,} {self._reader.noun}s, eager finds {seen}."
            )

    def _names(self, workload: Workload) -> Sequence[str] | None:
        """The class names. None if a library's loader only numbered the classes; a user's own numbers are names."""
        are_placeholders = self.job.spec.kind not in WITH_EXAMPLE and labels.are_only_numbers(workload.names or ())
        return None if are_placeholders else workload.names

    def _sample(self, workload: Workload, pictures: list[str]) -> Iterator[tuple[str, dict[str, torch.Tensor]]]:
        """The name and detections of some of these pictures, evenly spread."""
        groups = self._loader.groups(pictures)
        for names in groups[:: math.ceil(len(groups) / _MOST_SAMPLED)]:
            batch = self._reader.batch(names)
            tensors = [tensor.to(self.job.settings.device) for tensor in batch.tensors]
            positional, keywords = trees.with_tensors((workload.inputs, workload.kwargs), tensors)
            output = workload.module(*positional, **keywords)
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
        if lacking := needs.module("pycocotools", ["pycocotools"]):
            raise BadInput(f"mAP cannot be scored, since {lacking}")
        categories, rule = labels.categories_of_classes(given, self._names(workload), len(workload.names or ()))
        if not workload.names:
            self._require_ids(workload, given)
        evaluation = self._evaluation(workload, given)
        self.remarks.append(evaluation.remark(self.job.spec.end_to_end))
        replace(
            self._data,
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
        replace(self._data, truth={name: classes[folder] for name, folder in given.truth.items()}).write(self.job)
        return rule

    def _read_labels(self, path: Path) -> Labels:
        reader, is_the_data = self._reader, path.resolve() == Path(str(self.job.spec.data_path)).resolve()
        if path.suffix.lower() in tables.SUFFIXES and path.is_file():
            return label_tables.read(path, self._data.names, reader.texts if isinstance(reader, Texts) else None)
        if isinstance(reader, Tensors) and is_the_data and not any("/" in name for name in self._files.files):
            return Labels(path, reader.labels(), noun="label")
        if not path.is_dir():
            raise BadInput(
                f"--labels {path} must be a CSV or JSONL file, or the folder of examples with one for each class"
            )
        return labels.from_folders(path, self._files.folder, self._data.names)

    def _match_values(self, given: Labels, output: Any) -> None:
        """Store the true values of a regression."""
        if math.prod((first := trees.tensors(output)[0]).shape[1:]) != 1:
            raise BadInput(f"labels give one value for each example, and its first output is {list(first.shape)}")
        if wrong := next((label for label in given.truth.values() if _number(label) is None), None):
            raise BadInput(f"the label {wrong!r} in {given.file} is no number; write it with a point, as in 1.5")
        replace(self._data, truth={name: _number(label) for name, label in given.truth.items()}).write(self.job)

    def _match(self, workload: Workload, output: Any, given: Labels, task: str | None) -> str | None:
        """Store the labels, and return the rule by which they were matched to the model's classes, if it has any."""
        if given.boxes:
            if task != "detection":
                raise BadInput(
                    f"{given.file} holds boxes, and this model gives none; a classifier takes a folder per class"
                )
            return self._match_boxes(workload, given)
        if given.noun == "label":
            given = replace(given, truth={name: _plain_label(label) for name, label in given.truth.items()})
        if task == "classification":
            return self._match_folders(workload, given, trees.tensors(output)[0].shape[1])
        if task == "regression":
            self._match_values(given, output)
        elif task == "embedding":
            replace(self._data, truth={name: label.casefold() for name, label in given.truth.items()}).write(self.job)
        else:
            has = "a folder per class" if given.noun == "folder" else "a label for each example"
            raise BadInput(
                f"{given.file} has {has}, and this is no classifier; a detector takes COCO's JSON, "
                "and --task may say that it is for embedding or regression"
            )
        return None

    def match_labels(self, workload: Workload, output: Any, task: str | None) -> None:
        if self._labels_path is None:
            return
        given, nouns = self._labels or self._read_labels(self._labels_path), f"{self._reader.noun}s"
        rule = self._match(workload, output, given, task)
        self.remarks.append(
            f"{len(given.truth):,} {nouns} have labels" + (f", matched to its classes by {rule}." if rule else ".")
        )
        if unlabelled := [name for name in self._hashes if name not in given.truth]:
            self.warnings.append(f"{nouns} without labels are left out of the figure: {first_few(unlabelled)}.")
        if given.empty:
            self.warnings.append(f"annotations with no box, or one of no area, are left out: {given.empty:,}.")
        if given.absent:
            place = "file" if self._files.is_one_file else "folder"
            self.warnings.append(
                f"labelled {nouns} that are not in the {place} are left out: {first_few(given.absent)}."
            )
