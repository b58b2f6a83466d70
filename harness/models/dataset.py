"""Record which examples the user gave, and read them as a model's inputs, one batch at a time."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from harness.core import records
from harness.core.job import Job
from harness.core.tensors import trees
from harness.core.tensors.thresholds import Evaluation
from harness.core.workload import Workload
from harness.models import split
from harness.models.readers.reader import Reader, Source, class_of


@dataclass(frozen=True)
class Dataset:
    """The names of the user's examples, and their labels if there are any.

    For int8, the names are split into those for `calibration` and those that are `held_out` to measure accuracy.
    `tune` takes its `search` examples from those that are held out.
    """

    source: Source
    names: list[str]  # the examples that fit the model and `--dim`
    calibration: list[str]
    held_out: list[str]
    example: list[str]  # the batch that serves as the model's example input
    search: list[str] = field(default_factory=list)
    queries: dict[str, str] = field(default_factory=dict)  # the value of `Reader.queries`
    truth: dict[str, Any] | None = None  # each labelled example's class or value, or its COCO annotations
    # The remaining fields are set only for a detector.
    categories: dict[str, Any] | None = None  # COCO's category id for each of the model's labels
    all_categories: list[Any] | None = None
    evaluation: Evaluation | None = None

    @staticmethod
    def read(job: Job) -> "Dataset":
        return records.parse(Dataset, json.loads(job.dataset_file.read_bytes()))

    def with_split(self, hashes: Mapping[str, str]) -> "Dataset":
        """Return the dataset with its examples split. `hashes` has the hash of each example's content, by its name.

        The examples of one query stay together, so that its whole ranking is judged.
        """
        hashes, truth = (self.queries, {}) if self.queries else (hashes, self.truth or {})
        size = len(self.queries) / len(set(self.queries.values())) if self.queries else 1
        calibration, held_out = split.for_int8({name: hashes[name] for name in self.names}, truth, size)
        search = split.for_search(hashes, truth, held_out, size)
        return replace(self, calibration=calibration, held_out=held_out, search=search)

    def split_sizes(self) -> dict[str, int]:
        """Return the number of examples that each step of `tune` has."""
        search = len(self.search)
        return {"calibration": len(self.calibration), "search": search, "verdict": len(self.held_out) - search}

    def judged_by(self, job: Job) -> list[str]:
        """Return the names of the examples on which this job's accuracy is measured."""
        if job.tuning is None:
            return self.held_out if job.held_out else self.names
        search = set(self.search)
        return self.search if job.tuning == "search" else [name for name in self.held_out if name not in search]

    def write(self, job: Job) -> None:
        job.dataset_file.write_text(records.dumps(self))


def reader_of(job: Job, source: Source, workload: Workload) -> Reader:
    """Return the reader that turns the examples in `source` into this workload's inputs.

    The reader gets the model's own example, whose values stand for any input that the user's data does not fill.
    """
    path = Path(str(job.spec.data_path))
    positional, keywords = trees.with_tensors((workload.inputs, workload.kwargs), torch.load(job.own_example_file))
    as_given = replace(workload, inputs=positional, kwargs=keywords)
    return class_of(source.modality)(source, path.parent if source.is_one_file else path, as_given)


@dataclass(frozen=True)
class Loader:
    """Splits the user's examples into batches, each of which is the input of a single call."""

    reader: Reader
    names: list[str]  # the names of all examples
    calibration: list[str]  # the examples on which int8 is calibrated
    evaluated: list[str]  # the examples on which accuracy is measured
    example: Sequence[str] = ()  # the batch that serves as the model's example input

    @staticmethod
    def open(job: Job, workload: Workload) -> "Loader":
        data = Dataset.read(job)
        evaluated = data.judged_by(job)
        return Loader(reader_of(job, data.source, workload), data.names, data.calibration, evaluated, data.example)

    def groups(self, names: Sequence[str]) -> list[Sequence[str]]:
        """Split `names` into the examples of each call.

        The order is kept, except that examples which cannot be padded share a call only with others of their shape.
        """
        shape_numbers = self.reader.source.fit.shape_numbers
        groups: list[Sequence[str]] = []
        latest: dict[int | None, list[str]] = {}
        for name in names:
            group = latest.get(shape_number := shape_numbers.get(name))
            if group is None or len(group) == self.reader.capacity:
                groups.append(group := [])
                latest[shape_number] = group
            group.append(name)
        return groups

    def spread(self, names: Sequence[str], most: int) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """Yield batches of up to `most` examples in all, evenly spaced over `names`.

        Each batch comes with its number of examples, which leaves out the repeats that fill a short batch.
        """
        for group in self.groups(names[:: math.ceil(len(names) / most)]):
            yield len(group), self.reader.batch(group).tensors

    def verification_batches(self, most: int) -> Iterator[tuple[Sequence[str], list[torch.Tensor]]]:
        """Yield the example names and input tensors of up to `most` batches, evenly spaced over the evaluated examples.

        The examples that serve as the model's example input are left out.
        """
        groups = self.groups([name for name in self.evaluated if name not in self.example])
        count = min(most, len(groups))
        for number in range(1, count + 1):
            names = groups[number * len(groups) // count - 1]
            yield names, self.reader.batch(names).tensors
