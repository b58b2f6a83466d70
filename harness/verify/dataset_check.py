"""Check that the user's examples and labels fit the model, before anything is built."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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
from harness.models import dataset, inputs, script, snapshot
from harness.models.axes import Names
from harness.models.dataset import Dataset, Loader
from harness.models.readers import reader
from harness.models.readers.data_files import DataFiles
from harness.models.readers.reader import Fit, Source
from harness.models.readers.sequences import SequenceReader, shapes_of
from harness.verify import fitting, length_probe
from harness.verify.fitting import Fitting
from harness.verify.tasks.classification import class_scores
from harness.verify.tasks.detection_labels import detections_in
from harness.verify.tasks.task import ModelWithExamples, Task


def _class_name(workload: Workload, label: int) -> str:
    names = workload.names or ()
    has_name = 0 <= label < len(names) and names[label] != str(label)
    return names[label].partition(",")[0] if has_name else f"class {label}"


@contextmanager
def _reporting_preprocess(example: str) -> Iterator[None]:
    """Turn an error in the model's own preprocessing of this example into `BadInput`."""
    try:
        yield
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"its preprocess fails on {example}: {script.describe_error(error)}") from error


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

    def _scan(self, source: Source, workload: Workload) -> list[str]:
        """Open the reader for this source, and read every example. Return the reader's remarks."""
        self._reader = dataset.reader_of(self._job, source, snapshot.with_copied_steps(workload))
        if self._labels_path and self._reader.is_guessing(workload):
            raise BadInput(
                "its preprocessing is not known, so a figure for --labels would mislead; "
                "return a Workload with a preprocess function from a FILE.py"
            )
        remarks: list[str] = []
        self._hashes = self._reader.scan(remarks)
        if not self._hashes:
            raise BadInput(f"{self._job.spec.data_path} holds no example")
        return remarks

    def _fit(self, source: Source, workload: Workload) -> Fitting:
        """Read every example, and return the shapes at which the examples run."""
        remarks = self._scan(source, workload)
        reader = self._reader
        example = fitting.at_batch(shapes_of(inputs.example_of(workload)), source, 1)
        fitted = Fitting(dict.fromkeys(self._hashes, example))
        if isinstance(reader, SequenceReader) and (own := reader.shapes(list(self._hashes))) != fitted.shapes:
            with length_probe.probing(self._job.in_fp32(), workload, source.axes) as probe:
                if reader.can_fix_length(workload) and probe.has_fixed_length():
                    fitted.fit = Fit(is_fixed=True)
                    fitted.remarks = [f"Its length is fixed at {probe.length:,}, so shorter {reader.noun}s are padded."]
                    remarks = self._scan(replace(source, fit=fitted.fit), workload)
                else:
                    fitted = fitting.find(self._job.spec, reader, probe, own, example)
        self.remarks += [*fitted.remarks, *remarks]
        for reason, names in fitted.left_out.items():
            self._warn_of(f"{len(names):,} of {self.count:,} {reader.noun}s are left out, since {reason}", names)
        return fitted

    def with_examples(self, workload: Workload, axes: Names) -> Workload:
        """Read every example, and return the workload with a batch of the user's examples as its inputs."""
        files = self._files
        input_names = inputs.input_names(workload)
        source = Source(
            modality=files.modality, files=files.files, is_one_file=files.is_one_file, inputs=input_names, axes=axes
        )
        torch.save(inputs.example_of(workload), self._job.own_example_file)
        with _reporting_preprocess("one of the examples"):
            fitted = self._fit(source, workload)
        source = self._reader.source = replace(self._reader.source, fit=fitted.fit)
        names = list(fitted.shapes)
        loader = Loader(self._reader, names, calibration=[], evaluated=names)
        example = list(fitted.example(loader.groups(names)))
        self._dataset = Dataset(source, names, [], [], example, queries=self._reader.queries()).with_split(self._hashes)
        self._loader = replace(loader, calibration=self._dataset.calibration)
        self._dataset.write(self._job)
        self.shapes = fitted.extremes(source, self._reader.capacity)
        with _reporting_preprocess(example[0]):
            self._example_batch = self._reader.batch(example)
        positional, keywords = trees.with_tensors((workload.inputs, workload.kwargs), self._example_batch.tensors)
        return replace(workload, inputs=positional, kwargs=keywords)

    def describe(self, workload: Workload, output: Any, is_detector: bool) -> None:
        """Add a remark on what eager finds in one example, which can reveal wrong weights or preprocessing."""
        findings = None
        if is_detector and self._example_batch.frames:
            counts = Counter(next(detections_in(workload, output, self._example_batch))["labels"].tolist())
            listed = [f"{count} × {_class_name(workload, int(label))}" for label, count in counts.most_common()]
            findings = first_few(listed) or "nothing"
        elif workload.names and (scores := class_scores(output)) is not None:
            findings = _class_name(workload, int(scores[0].argmax()))
        if findings:
            total = f"{len(self._hashes):,} {self._reader.noun}s"
            name = self._dataset.example[0]
            place = "the first" if name == next(iter(self._hashes)) else "one"
            self.remarks.append(f"In {name}, {place} of {total}, eager finds {findings}.")

    def match_labels(self, workload: Workload, output: Any, task: type[Task]) -> None:
        """Have the task translate the user's labels, if there are any, and store them with the dataset."""
        if (path := self._labels_path) is None:
            return
        is_the_data = path.resolve() == Path(str(self._job.spec.data_path)).resolve()
        labels = self._labels or self._reader.labels(path, list(self._hashes), is_the_data, task.label_roles)
        nouns = f"{self._reader.noun}s"
        unlabelled = [name for name in self._hashes if name not in labels.truth]
        if unlabelled and labels.absent:
            raise BadInput(
                f"{path} has labels without an example ({first_few(labels.absent)}), and there are {nouns} without a "
                f"label ({first_few(unlabelled)}), so some may differ only in name; make them match, or remove either"
            )
        model = ModelWithExamples(
            job=self._job, workload=workload, output=output, dataset=self._dataset, loader=self._loader
        )
        matched = task.match_labels(labels, model)
        matched.dataset.with_split(self._hashes).write(self._job)

        rule = f", matched to its classes by {matched.rule}" if matched.rule else ""
        self.remarks += filter(None, [matched.remark, f"{len(labels.truth):,} {nouns} have labels{rule}."])
        if unlabelled:
            self._warn_of(f"{nouns} without labels are left out of the figure", unlabelled)
        if labels.empty:
            self.warnings.append(Note(f"annotations with no box, or an empty box, are left out: {labels.empty:,}."))
        if labels.absent:
            place = "file" if self._files.is_one_file else "folder"
            self._warn_of(f"labelled {nouns} that are not in the {place} are left out", labels.absent)
