"""Check that the user's examples and labels fit the model, before anything is built."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from harness.core import digest
from harness.core.backend import Shapes
from harness.core.errors import BadInput, first_few
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models import dataset, inputs, script, split
from harness.models.axes import Names
from harness.models.dataset import Dataset, Loader
from harness.models.readers import reader
from harness.models.readers.data_files import DataFiles
from harness.models.readers.reader import Source
from harness.verify.tasks.classification import class_scores
from harness.verify.tasks.detection_labels import detections_in
from harness.verify.tasks.task import ModelWithExamples, Task


def _class_name(workload: Workload, label: int) -> str:
    names = workload.names or ()
    has_name = 0 <= label < len(names) and names[label] != str(label)
    return names[label].partition(",")[0] if has_name else f"class {label}"


class DatasetCheck:
    """Stores the job's `Dataset`, and adds what the user should be told to `remarks` and `warnings`.

    Create the check before loading the model. Then call `with_examples`, run the model, and call `describe` and
    `match_labels` with the model's output.
    """

    def __init__(self, job: Job, files: DataFiles, remarks: list[str]) -> None:
        self._job = job
        self._files = files
        self.remarks = remarks
        self.warnings: list[Note] = []
        self.shapes: tuple[Shapes, ...] = ()  # the value of `ModelInfo.data_shapes`
        reader_class = reader.class_of(files.modality)
        self._labels_path = Path(job.spec.labels) if job.spec.labels else None
        self._labels = reader_class.labels_before_loading(self._labels_path, files) if self._labels_path else None
        if skipped := [name for name in files.other_files if files.folder / name != self._labels_path]:
            self._warn_of(f"skipped each file that is not a {reader_class.file_noun}", skipped)

    def _warn_of(self, text: str, names: Sequence[str]) -> None:
        """Add a warning that ends with the names of some of the user's examples, which are not to be published."""
        self.warnings.append(Note(f"{text}: {first_few(names)}.", redacted=f"{text}."))

    @property
    def count(self) -> int:
        """Return the number of examples that the user gave."""
        return len(self._hashes)

    def digest(self) -> str:
        """Return a hash of the examples and their labels."""
        return digest.of(self._hashes, self._job.dataset_file.read_text())

    def with_examples(self, workload: Workload, axes: Names) -> Workload:
        """Read every example once, and return the workload with the user's first examples as its inputs."""
        files = self._files
        input_names = inputs.input_names(workload)
        source = Source(
            modality=files.modality, files=files.files, is_one_file=files.is_one_file, inputs=input_names, axes=axes
        )
        self._reader = dataset.reader_of(self._job.spec, source, workload)
        if self._labels_path and self._reader.is_guessing(workload):
            raise BadInput(
                "its preprocessing is not known, so a figure for --labels would mislead; "
                "return a Workload with a preprocess function from a FILE.py"
            )
        self._hashes = self._reader.scan(self.remarks)
        if not self._hashes:
            raise BadInput(f"{self._job.spec.data_path} holds no example")
        self._dataset = Dataset(source, list(self._hashes), *split.for_int8(self._hashes, {}))
        self._dataset.write(self._job)
        names = self._dataset.names
        self._loader = Loader(self._reader, names, self._dataset.calibration, evaluated=names)
        self._first_names = self._loader.groups(names)[0]
        try:
            self._first_batch = self._reader.batch(self._first_names)
        except BadInput:
            raise
        except Exception as error:
            raise BadInput(f"its preprocess fails on {self._first_names[0]}: {script.describe_error(error)}") from error
        torch.save(inputs.example_of(workload), self._job.own_example_file)
        positional, keywords = trees.with_tensors((workload.inputs, workload.kwargs), self._first_batch.tensors)
        return replace(workload, inputs=positional, kwargs=keywords)

    def describe(self, workload: Workload, output: Any, is_detector: bool) -> None:
        """Add a remark on what eager finds in the first example, which can reveal wrong weights or preprocessing."""
        findings = None
        if is_detector and self._first_batch.frames:
            counts = Counter(next(detections_in(workload, output, self._first_batch))["labels"].tolist())
            listed = [f"{count} × {_class_name(workload, int(label))}" for label, count in counts.most_common()]
            findings = first_few(listed) or "nothing"
        elif workload.names and (scores := class_scores(output)) is not None:
            findings = _class_name(workload, int(scores[0].argmax()))
        if findings:
            total = f"{len(self._hashes):,} {self._reader.noun}s"
            self.remarks.append(f"In {self._first_names[0]}, the first of {total}, eager finds {findings}.")

    def match_labels(self, workload: Workload, output: Any, task: type[Task]) -> None:
        """Have the task translate the user's labels, if there are any, and store them with the dataset."""
        if (path := self._labels_path) is None:
            return
        is_the_data = path.resolve() == Path(str(self._job.spec.data_path)).resolve()
        labels = self._labels or self._reader.labels(path, self._dataset.names, is_the_data)
        model = ModelWithExamples(
            job=self._job, workload=workload, output=output, dataset=self._dataset, loader=self._loader
        )
        matched = task.match_labels(labels, model)
        hashes = {name: self._hashes[name] for name in matched.dataset.names}
        calibration, held_out = split.for_int8(hashes, matched.dataset.truth or {})
        replace(matched.dataset, calibration=calibration, held_out=held_out).write(self._job)

        nouns = f"{self._reader.noun}s"
        rule = f", matched to its classes by {matched.rule}" if matched.rule else ""
        self.remarks += filter(None, [matched.remark, f"{len(labels.truth):,} {nouns} have labels{rule}."])
        if unlabelled := [name for name in self._hashes if name not in labels.truth]:
            self._warn_of(f"{nouns} without labels are left out of the figure", unlabelled)
        if labels.empty:
            self.warnings.append(Note(f"annotations with no box, or an empty box, are left out: {labels.empty:,}."))
        if labels.absent:
            place = "file" if self._files.is_one_file else "folder"
            self._warn_of(f"labelled {nouns} that are not in the {place} are left out", labels.absent)
