"""The inputs of the whole model on which parts are recorded and checked: all those that the model is verified on."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from harness.core.job import Job
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.models.dataset import Loader
from harness.verify.further.stored import FurtherInputs
from harness.verify.reference.stored import Reference


class Inputs:
    """Runs the workload on an input that is given by its number. `heartbeat` is called before each run.

    `timed` has the numbers of the inputs whose time counts, which are the user's examples if there are any.
    """

    def __init__(self, job: Job, workload: Workload, reference: Path, heartbeat: Callable[[], None]) -> None:
        self._job = job
        self._workload = workload
        self.heartbeat = heartbeat
        self.device = job.settings.device
        self.reference = Reference.read(reference)
        self._further = FurtherInputs(reference, lambda names: self._loader.reader.batch(names), lambda _: {})
        index = self._further.index
        example = self.reference.inputs(0)
        self._readers: list[Callable[[], Sequence[torch.Tensor]]] = [
            partial(self.reference.inputs, number) for number in range(len(self.reference.descriptions))
        ]
        self.timed = range(len(self._readers))
        self._readers += [partial(self._read_further, number) for number in (*index.generated, *index.sizes)]
        # A build for several shapes is made once, from the reference for only one of them.
        self._readers += [partial(_tiled, example, served) for served in job.settings.shapes[1:]]
        if examples := range(*index.examples):
            self.timed = range(len(self._readers), len(self._readers) + len(examples))
            self._readers += [partial(self._read_further, number) for number in examples]

    @cached_property
    def _loader(self) -> Loader:
        return Loader.open(self._job, self._workload)

    def _read_further(self, number: int) -> Sequence[torch.Tensor]:
        return self._further.batch(self._further.entry(number)).tensors

    def __len__(self) -> int:
        return len(self._readers)

    def prepared(self, number: int) -> Callable[[], Any]:
        """Read an input, and return a function that calls the model on it."""
        self.heartbeat()
        workload = self._workload
        tensors = [tensor.to(self.device, copy=True) for tensor in self._readers[number]()]
        inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), tensors)
        return partial(torch.no_grad()(workload.module.__call__), *inputs, **kwargs)

    def run(self, number: int) -> None:
        self.prepared(number)()


def _tiled(tensors: Sequence[torch.Tensor], served: Sequence[Sequence[int]]) -> list[torch.Tensor]:
    return list(map(shapes.tiled, tensors, served))
