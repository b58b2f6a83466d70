"""Run the float model to learn which lengths it takes, and whether padding changes its answer."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from harness.core.backend import Shapes
from harness.core.job import Job
from harness.core.tensors import shapes
from harness.core.workload import Workload
from harness.models import axes, inputs, script
from harness.models.dataset import Dataset
from harness.models.readers.reader import Fit, Reader
from harness.models.readers.sequences import InputAxes, LibraryReader, Padding, joined, shapes_of
from harness.models.restoring import fresh_workload
from harness.verify.judge import Outputs
from harness.verify.reference.reference_calls import run_model
from harness.verify.tensors import CEILING, ReferenceOutput, tensor_diff

# A longer input changes the order of sums, and so their rounding. A larger error than this, which is about 800
# roundings in float32, is put down to the padding itself. The number is a judgement.
_MAX_ERROR = CEILING / 10
# A model without a mask can ignore padding by chance, as a maximum does. That is least likely at these lengths.
_SHORT_LENGTHS = {1, 2, 3}


class LengthProbe:
    """Calls a model on single examples, each of which is a batch of one. `error` describes the latest failure."""

    def __init__(self, job: Job, workload: Workload, axis_names: axes.Names) -> None:
        self._job = job
        self._workload = workload
        self._names = inputs.input_names(workload)
        self._axes = InputAxes.of(self._names, axis_names)
        self._batch_axes = axes.batch_of(axis_names)
        batched = list(zip(inputs.example_of(workload), self._batch_axes, strict=True))
        self._capacity = next((tensor.shape[axis] for tensor, axis in batched if axis is not None), 1)
        self.example = [tensor if axis is None else tensor.narrow(axis, 0, 1) for tensor, axis in batched]
        self.error = ""

    def outputs(self, example: Sequence[Tensor]) -> Outputs | None:
        """Return the model's outputs, or None if it fails. The example is repeated for a model that fixes its batch."""
        for count in dict.fromkeys((1, self._capacity)):
            try:
                return run_model(self._job, self._workload, joined([example] * count, self._batch_axes))
            except Exception as error:
                self.error = script.describe_error(error)
        return None

    @property
    def length(self) -> int:
        """Return the length of the model's example, or 0 if it has no axis for the length of a text or a sound."""
        axis = self._axes.length.get(self._axes.main)
        return 0 if axis is None else self.example[self._names.index(self._axes.main)].shape[axis]

    def at_length(self, length: int) -> list[Tensor]:
        """Return the model's example, repeated or cut to this length."""
        resized = []
        for name, tensor in zip(self._names, self.example, strict=True):
            shape = [length if axis == self._axes.length.get(name) else size for axis, size in enumerate(tensor.shape)]
            resized.append(shapes.tiled(tensor, shape))
        return resized

    def has_fixed_length(self) -> bool:
        """Return whether the model runs its example, and fails on that example at other lengths."""
        length = self.length
        others = filter(None, (length // 2, length - 1, length + 1, 2 * length))
        if not length or any(self.outputs(self.at_length(other)) is not None for other in others):
            return False
        return self.outputs(self.example) is not None

    def masks(self, example: Sequence[Tensor], padded_shapes: Shapes) -> list[tuple[int, ...]]:
        """Return the padded shape of each input that marks this example's padding, which has "mask" in its name."""
        named = zip(self._names, shapes_of(example), padded_shapes, strict=True)
        return [padded for name, shape, padded in named if "mask" in name.lower() and shape != padded]

    def ignores_padding(self, example: Sequence[Tensor], padded_shapes: Shapes, padding: Padding) -> bool | None:
        """Return whether the model's answer for this example stays the same when it is padded to these shapes.

        An output may grow with the padding only if a mask tells the new places from the example's own. Return
        None if the model fails on the example itself.
        """
        if (own := self.outputs(example)) is None:
            return None
        padded = self.outputs(padding.apply(example, self._names, padded_shapes))
        if padded is None or own.keys() != padded.keys():
            return False
        marked_sizes = {size for shape in self.masks(example, padded_shapes) for size in shape}
        for path, values in own.items():
            got = padded[path]
            sizes = zip(values.shape, got.shape, strict=False)
            if got.ndim != values.ndim or any(size != grown and grown not in marked_sizes for size, grown in sizes):
                return False
            expected = ReferenceOutput(values).with_values(values)
            unpadded = np.asarray(got[padding.unpadded_part(values.shape, got.shape)])
            if tensor_diff(expected, unpadded).error > (0 if expected.exact else _MAX_ERROR):
                return False
        return True


def _with_own_state(module: torch.nn.Module) -> torch.nn.Module:
    """Return a copy of the module that shares only its parameters, or the module itself if it cannot be copied."""
    computed = (value for layer in module.modules() for value in vars(layer).values() if isinstance(value, Tensor))
    shared: Iterable[Tensor] = (*module.parameters(), *(tensor for tensor in computed if not tensor.is_leaf))
    with suppress(Exception):
        return copy.deepcopy(module, {id(tensor): tensor for tensor in shared})
    return module


@contextmanager
def probing(job: Job, workload: Workload, axis_names: axes.Names) -> Iterator[LengthProbe]:
    """Yield a probe of this workload, which is on the CPU. A model that keeps state is left as it was.

    The probe stays on the CPU if the model runs there, since an index that is out of range makes a GPU unusable for
    the rest of the process.
    """
    copied = replace(workload, module=_with_own_state(workload.module))
    probe = LengthProbe(replace(job, settings=replace(job.settings, device="cpu")), copied, axis_names)
    with torch.random.fork_rng(devices=[]):
        if job.settings.device == "cpu" or probe.outputs(probe.example) is not None:
            yield probe
            return
        copied.module.to(job.settings.device)
        try:
            yield LengthProbe(job, copied, axis_names)
        finally:
            copied.module.to("cpu")


def for_saved_script(job: Job, reader: type[Reader]) -> Fit:
    """Return how a saved folder may pad and cut its argument.

    If the user's examples have not shown that, the model's example is cut short and padded again.
    """
    fit = Dataset.read(job).source.fit if job.program.has_dataset else Fit()
    if not issubclass(reader, LibraryReader) or fit.is_fixed or fit.may_pad is not None:
        return fit
    job = job.in_fp32()
    workload = fresh_workload(replace(job, settings=replace(job.settings, device="cpu")))
    with probing(job, workload, axes.of(workload, find_batch=False)) as probe:
        padded_shapes = shapes_of(probe.example)
        lengths = {probe.length // 4, probe.length - 1}
        if not probe.masks(probe.at_length(1), padded_shapes):
            lengths |= _SHORT_LENGTHS
        shorter = [probe.at_length(length) for length in sorted(lengths) if 0 < length < probe.length]
        verdicts = (probe.ignores_padding(example, padded_shapes, reader.padding_of(workload)) for example in shorter)
        known = (verdict for verdict in verdicts if verdict is not None)
        if next(known, False) and all(known):
            return Fit(may_pad=True)
        return Fit(may_pad=False, is_fixed=reader.can_fix_length(workload) and probe.has_fixed_length())
