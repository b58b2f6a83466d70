"""The user's examples, of whatever kind, as a model's inputs. They are read a call's worth at a time."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from harness.core import records
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.core.tensors.thresholds import Evaluation
from harness.core.workload import Workload
from harness.models.readers.reader import Reader, Source, class_of


@dataclass(frozen=True)
class Dataset:
    """The names of the user's examples, their split for int8, and their labels if there are any."""

    source: Source
    names: list[str]
    calibration: list[str]
    held_out: list[str]
    truth: dict[str, Any] | None = None  # each labelled example's class or value, or its COCO annotations
    # Only for a detector:
    categories: dict[str, Any] | None = None  # COCO's category id for each of the model's labels
    all_categories: list[Any] | None = None
    evaluation: Evaluation | None = None

    @staticmethod
    def read(job: Job) -> "Dataset":
        return records.parse(Dataset, json.loads(job.dataset_file.read_bytes()))

    def write(self, job: Job) -> None:
        job.dataset_file.write_text(records.dumps(self))


def reader_of(spec: ModelSpec, source: Source, workload: Workload) -> Reader:
    path = Path(str(spec.data_path))
    return class_of(source.modality)(source, path.parent if source.is_one_file else path, workload)


@dataclass(frozen=True)
class Loader:
    """Splits examples into calls. `names` are all of them, and accuracy is measured on the `evaluated` ones."""

    reader: Reader
    names: list[str]
    calibration: list[str]  # for int8
    evaluated: list[str]

    @staticmethod
    def open(job: Job, workload: Workload) -> "Loader":
        data = Dataset.read(job)
        evaluated = data.held_out if job.held_out else data.names
        return Loader(reader_of(job.spec, data.source, workload), data.names, data.calibration, evaluated)

    def groups(self, names: Sequence[str]) -> list[Sequence[str]]:
        """Split `names` into the examples of each call."""
        capacity = self.reader.capacity
        return [names[start : start + capacity] for start in range(0, len(names), capacity)]

    def spread(self, names: Sequence[str], most: int) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """Up to `most` examples, evenly spaced over `names`. Each batch comes with the number of examples in it."""
        for group in self.groups(names[:: math.ceil(len(names) / most)]):
            yield len(group), self.reader.batch(group).tensors

    def verification_batches(self, most: int) -> Iterator[tuple[Sequence[str], list[torch.Tensor]]]:
        """The names and tensors of up to `most` calls on other examples than the first call's, spread over the data."""
        first = set(self.groups(self.names)[0])
        groups = self.groups([name for name in self.evaluated if name not in first])
        count = min(most, len(groups))
        for number in range(1, count + 1):
            names = groups[number * len(groups) // count - 1]
            yield names, self.reader.batch(names).tensors
