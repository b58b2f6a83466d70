"""Choose the further inputs, run eager on each of them once, and store them with the reference."""

import itertools
import math
import random
import traceback
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.core.backend import Shapes
from harness.core.clock import Clock
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.tensors import shapes
from harness.core.workload import Workload
from harness.models.dataset import Loader
from harness.models.readers.reader import Batch
from harness.verify.comparators import BY_TASK
from harness.verify.further.stored import Index, Writer
from harness.verify.judge import Outputs
from harness.verify.reference import sizes_between, timing_inputs
from harness.verify.reference.input_set import InputSet, description_of
from harness.verify.reference.reference_calls import Tensors, run_model
from harness.verify.reference.stored import Reference

IN_TIMING = Note("In a timed call")

_DRAWS = (2, 16)  # the fewest and the most inputs that are kept for the timed calls that are compared
_DRAWS_S = 0.2  # Beyond the fewest, such inputs are added only until eager has taken this long on them.
_MIX_BATCHES = (3, 243)  # the fewest and the most batches of the user's examples that may be timed
_MIX_BYTES = 1 << 27  # Beyond the fewest, there are only as many as fit in this size.


def at_shapes(reference: Reference, wanted: Shapes) -> tuple[Note, list[Tensor]]:
    """Return an input of these shapes, with its description."""
    tensors = list(map(shapes.tiled, reference.inputs(reference.timed_input), wanted))
    listed = " and ".join(dict.fromkeys(str(list(shape)) for shape in wanted))
    return Note(f"On an input of shape {listed}, which is inside the range"), tensors


def shapes_inside(job: Job, reference: Reference, conditions: Sequence[str]) -> list[Shapes]:
    """Return the shapes to try between those that the job's build was made for. `tune` leaves them to its verdict."""
    if len(job.settings.shapes) < 2 or reference.stateful or job.tuning == "search":
        return []
    own = tuple(tuple(tensor.shape) for tensor in reference.inputs(0))
    return sizes_between.candidates(job.settings.shapes, own, conditions)


class _Chooser:
    """Adds each kind of further input to a `Writer`. `workload` is the backends' workload in fp32."""

    def __init__(self, job: Job, reference: Reference, input_set: InputSet, workload: Workload) -> None:
        self._job = job
        self._reference = reference
        self._input_set = input_set
        self._workload = workload
        self._by_task = reference.comparator == BY_TASK
        self.writer = Writer(reference.folder)
        self.rejected: list[str] = []  # the user's examples on which the model itself raises an error

    def _add(self, description: Note, tensors: Tensors, out_of_range: bool = False, complete: bool = True) -> list[int]:
        """Add a generated input unless the model rejects it, and return a list of the numbers that were added."""
        try:
            tensors = self._input_set.completed(self._workload, tensors) if complete else list(tensors)
            outputs = run_model(self._job, self._workload, tensors)
        except Exception:
            traceback.print_exc()  # The log shows why the model rejected the input.
            return []
        is_valid = self._input_set.in_domain(outputs, out_of_range)
        return [self.writer.add(description, Batch(tensors), outputs)] if is_valid else []

    def generated(self) -> list[int]:
        """Add the variations that no input has yet, unless the error budgets are so loose that any answer passes."""
        is_futile = all(budget >= 1 for budget in self._reference.shared_budgets().values())
        candidates = () if self._by_task or is_futile else self._input_set.untried()
        return [number for candidate in candidates for number in self._add(*candidate)]

    def sizes(self) -> list[int]:
        wanted = shapes_inside(self._job, self._reference, conditions=())
        return [number for shape in wanted for number in self._add(*at_shapes(self._reference, shape))]

    def _timed_inputs(self) -> Iterator[list[Tensor]]:
        """Yield inputs like those of the timed calls, which no backend gets during verification."""
        reference = self._reference
        tensors = reference.inputs(reference.timed_input)
        writes = timing_inputs.changing(tensors, reference.timed_positions, reference.timed_gently, seed=1)
        while True:
            yield timing_inputs.written(writes, tensors)

    def draws(self) -> list[int]:
        reference = self._reference
        inputs = self._timed_inputs() if reference.timed_positions else reference.inputs_at_timed_shapes()
        numbers: list[int] = []
        deadline = Clock.seconds() + _DRAWS_S
        for tensors in itertools.islice(inputs, _DRAWS[1]):
            numbers += self._add(IN_TIMING, tensors, complete=False)
            if len(numbers) >= _DRAWS[0] and Clock.seconds() > deadline:
                break
        return numbers

    def _eager_on(self, names: Sequence[str], tensors: Tensors) -> Outputs | None:
        """Return eager's outputs on some of the user's examples, or None if the model raises an error on them."""
        try:
            return run_model(self._job, self._workload, tensors)
        except Exception:
            traceback.print_exc()
            self.rejected += names
            return None

    def examples(self) -> list[int]:
        """Add the user's examples, and return the numbers of the batches that may be timed, in order of size.

        A task makes its own pass over the examples, so then only the batches that may be timed are added.
        """
        loader = Loader.open(self._job, self._workload)
        groups = loader.groups(loader.evaluated)
        batch_bytes = sum(tensor.nbytes for tensor in self._reference.inputs(0))
        count = max(_MIX_BATCHES[0], min(_MIX_BYTES // max(batch_bytes, 1), _MIX_BATCHES[1]))
        timed = set(random.Random(0).sample(range(len(groups)), min(count, len(groups))))
        sizes = {}
        for position, names in enumerate(groups):
            if self._reference.stateful and self.writer.is_full:  # No worker could compute these outputs again.
                break
            if self._by_task and position not in timed:
                continue
            batch = loader.reader.batch(names)
            batch = batch._replace(tensors=self._input_set.completed(self._workload, batch.tensors))
            outputs = None if self._by_task else self._eager_on(names, batch.tensors)
            if outputs is None and not self._by_task:
                continue
            number = self.writer.add(description_of(names), batch, outputs, names, timed=position in timed)
            if position in timed:
                sizes[number] = sum(math.prod(tensor.shape) for tensor in batch.tensors)
        return sorted(sizes, key=sizes.__getitem__)


def store(
    job: Job, reference: Reference, input_set: InputSet, workload: Workload, tolerance: float | None
) -> list[str]:
    """Store the further inputs of a reference, and return the user's examples on which the model raises an error.

    `workload` is a fresh copy of what the backends get, in fp32. A model that keeps state gets only the user's
    examples, after the same calls that a backend has had by then.
    """
    chooser = _Chooser(job, reference, input_set, workload)
    index = Index(token=uuid.uuid4().hex, torch_version=torch.__version__, tolerance=tolerance)
    if not reference.stateful:
        index = replace(index, generated=chooser.generated(), sizes=chooser.sizes(), draws=chooser.draws())
    if job.program.has_dataset:
        for number in range(len(reference.descriptions) if reference.stateful else 0):
            run_model(job, workload, reference.inputs(number))
        first = chooser.writer.count
        index = replace(index, mix=chooser.examples(), examples=(first, chooser.writer.count))
    chooser.writer.finish(index)
    return chooser.rejected
