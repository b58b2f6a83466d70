"""Supply the batches on which a task judges a backend, and keep the float model's predictions for them on disk."""

import hashlib
import itertools
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.core.tensors import trees
from harness.models import inputs
from harness.models.dataset import Dataset, Loader
from harness.models.readers.reader import Batch
from harness.verify.judge import Outputs
from harness.verify.reference import test_inputs
from harness.verify.reference.stored import Reference
from harness.verify.tasks.task import RunModel, Task

# Without the user's data, examples are generated until there are this many, or for this long. An error of 2% then
# usually has an interval below the allowance of 5%.
_GENERATED_EXAMPLES = 256
_GENERATING_S = 10
_REARRANGED = test_inputs.Variation("rearranged", gentle=True)
_BYTES_PER_FILE = 8 << 20


@dataclass
class Expected:
    """The float model's predictions for a batch. `number` says which of the user's or the generated batches it is."""

    number: int
    predictions: list[Any]
    computed_inputs: dict[int, Any] = field(default_factory=dict)  # those of `Task.complete_inputs`, by position


class TaskBatch(NamedTuple):
    names: Sequence[str]  # empty for a generated batch
    batch: Batch


class FloatBatch(NamedTuple):
    """A batch with the float model's outputs and predictions."""

    batch: TaskBatch
    outputs: Outputs
    expected: Expected


@dataclass
class _File:
    batches: list[dict[str, Any]]  # the fields of each `Expected`
    is_last: bool


class Batches:
    """The user's evaluated examples. Without any, the reference's inputs, and then rearranged copies of those."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._reference = task.reference
        self._loader = Loader.open(task.job, task.workload) if task.job.program.has_dataset else None
        self._groups = self._loader.groups(self._loader.evaluated) if self._loader else []
        self.are_users = bool(self._groups)  # whether the batches hold the user's examples

    def __getitem__(self, number: int) -> TaskBatch:
        if self._loader and self._groups:
            return TaskBatch(self._groups[number], self._loader.reader.batch(self._groups[number]))
        repeat, index = divmod(number, len(self._reference.descriptions))
        tensors = self._reference.inputs(index)
        if repeat:
            generator = torch.Generator().manual_seed(number)
            tensors = [
                tensor if "mask" in name.lower() else test_inputs.varied(tensor, _REARRANGED, {}, generator)
                for name, tensor in zip(inputs.input_names(self._task.workload), tensors, strict=True)
            ]
        return TaskBatch((), Batch(tensors))

    def weight_and_fit(self) -> tuple[float, float]:
        """Return what an example counts for, and the share of the user's examples that fit the job's sizes.

        Copies of an example add no evidence. The weight that allows for them is Kish's. The search of `tune` predicts
        the verdict, so its examples together count for as much as the verdict's.
        """
        if not self._loader or not self._groups:
            return 1.0, 1.0
        job = self._task.job
        hashes = self._loader.reader.scan([])
        names = Dataset.read(job).judged_by(replace(job, tuning="verdict") if job.tuning else job)
        copies = Counter(hashes[name] for name in names or self._loader.evaluated)
        independent = copies.total() ** 2 / sum(count**2 for count in copies.values())
        return independent / len(self._loader.evaluated), len(self._loader.names) / len(hashes)

    def predictions(self, batch: TaskBatch, of_whole_batch: list[Any]) -> list[Any]:
        """Return the predictions without those for the examples that only fill a short batch."""
        is_short = self._loader is not None and 0 < len(batch.names) < self._loader.reader.capacity
        return of_whole_batch[: len(batch.names)] if is_short else of_whole_batch

    def restored(self, expected: Expected) -> TaskBatch:
        """Return the batch for which the float model made these predictions."""
        names, batch = self[expected.number]
        computed = {position: torch.from_numpy(values) for position, values in expected.computed_inputs.items()}
        return TaskBatch(names, batch._replace(tensors=[computed.get(*pair) for pair in enumerate(batch.tensors)]))

    def through_float_model(self, run: RunModel) -> Iterator[FloatBatch]:
        """Run each batch through the float model, and yield the batch with its outputs and its predictions."""
        return self._of_user(run) if self._groups else self._generated(run)

    def _expected(self, number: int, batch: TaskBatch, outputs: Outputs) -> Expected:
        predictions = self.predictions(batch, self._task.predict_for_reference(outputs, batch.batch.tensors))
        names = itertools.chain(batch.names, itertools.repeat(None))
        return Expected(number, list(map(self._task.stored_form, predictions, names)))

    def _of_user(self, run: RunModel) -> Iterator[FloatBatch]:
        """Yield the user's batches, without those on which the model raises an error. The reference notes those."""
        failures = 0
        for number in range(len(self._groups)):
            names, given = self[number]
            try:
                tensors = self._task.complete_inputs(given.tensors)
                outputs = run(tensors)
            except Exception:
                failures += 1
                if failures == len(self._groups):
                    raise
                continue
            batch = TaskBatch(names, given._replace(tensors=tensors))
            expected = self._expected(number, batch, outputs)
            expected.computed_inputs = {
                position: tensor.numpy(force=True)
                for position, tensor in enumerate(tensors)
                if tensor is not given.tensors[position]
            }
            yield FloatBatch(batch, outputs, expected)

    def _generated(self, run: RunModel) -> Iterator[FloatBatch]:
        """Yield the reference's inputs, and then each new rearranged input that gives the model no error and no NaN."""
        reference = self._reference
        can_be_ok = not reference.input_problem and not reference.stateful
        deadline = time.monotonic() + _GENERATING_S
        seen = set()
        count = 0
        for number in range(max(_GENERATED_EXAMPLES, len(reference.descriptions))):
            is_further = number >= len(reference.descriptions)
            if is_further and (not can_be_ok or count >= _GENERATED_EXAMPLES or time.monotonic() > deadline):
                return
            batch = self[number]
            if (content := _hash(batch.batch.tensors)) in seen:
                continue
            seen.add(content)
            try:
                outputs = run(batch.batch.tensors)
            except Exception:
                if is_further:
                    continue
                raise
            if not is_further or not any(np.isnan(values).any() for values in outputs.values()):
                expected = self._expected(number, batch, outputs)
                count += len(expected.predictions)
                yield FloatBatch(batch, outputs, expected)


def _hash(tensors: Sequence[torch.Tensor]) -> bytes:
    content = hashlib.sha256()
    for tensor in tensors:
        content.update(tensor.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return content.digest()


class Writer:
    """Writes the float model's predictions beside the reference, a few megabytes to a file."""

    def __init__(self, reference: Reference) -> None:
        self._reference = reference
        self._batches: list[dict[str, Any]] = []
        self._files = 0
        self._bytes = 0

    def add(self, expected: Expected) -> None:
        if self._bytes > _BYTES_PER_FILE:
            self._write(is_last=False)
        # A prediction may be a view, which would keep all of a batch's outputs in memory.
        fields = trees.map_leaves(lambda _, leaf: leaf.copy() if isinstance(leaf, np.ndarray) else leaf, vars(expected))
        self._batches.append(fields)
        self._bytes += sum(getattr(leaf, "nbytes", 0) for leaf in trees.leaves(fields).values())

    def close(self) -> None:
        self._write(is_last=True)

    def _write(self, is_last: bool) -> None:
        self._reference.save_extra(f"predictions{self._files}", _File(self._batches, is_last))
        self._batches, self._files, self._bytes = [], self._files + 1, 0


def stored(reference: Reference) -> Iterator[Expected]:
    """Yield what a `Writer` wrote, holding one file in memory at a time."""
    for number in itertools.count():
        file = reference.load_extra(f"predictions{number}", _File)
        yield from (Expected(**fields) for fields in file.batches)
        if file.is_last:
            return
