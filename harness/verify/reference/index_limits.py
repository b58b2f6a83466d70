"""Find the largest value that a model accepts in each input that it uses as an index."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from harness.core.job import Job
from harness.core.tensors.dispatch import EMBEDDINGS, Arguments, Mode, arguments_of, name_of
from harness.core.workload import Workload
from harness.models.inputs import example_of
from harness.models.restoring import configure_torch, fresh_workload
from harness.verify.reference import reference_calls, test_inputs

_ALONG_AN_AXIS = {"index_select", "gather", "scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy"}
_REGIONS = {"roi_align", "roi_pool", "ps_roi_align", "ps_roi_pool"}


class _IndexedLengths(Mode):
    """A dispatch mode that records the length of every axis that the model indexes."""

    def __init__(self) -> None:
        super().__init__()
        self.lengths: set[int] = set()

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        name = name_of(func)
        if name in EMBEDDINGS | _REGIONS:
            self.lengths.add(len(args[0]))
        elif name in _ALONG_AN_AXIS and args[0].ndim:
            self.lengths.add(args[0].shape[arguments_of(func, args, kwargs)["dim"]])
        elif name in ("index", "index_put"):
            self.lengths.update(args[0].shape)
        if name in _REGIONS and (args[1][:, 0] >= len(args[0])).any():  # torchvision would read beyond the batch.
            raise IndexError("a region names an image that the batch does not have")
        return func(*args, **kwargs)


def _fields(tensor: Tensor) -> Sequence[int | None]:
    """Return the positions on this tensor's last axis that may hold indices. None stands for the whole tensor."""
    if tensor.is_floating_point():
        return test_inputs.whole_fields(tensor)
    if tensor.is_complex() or tensor.dtype == torch.bool or not tensor.numel():
        return []
    return range(tensor.shape[-1]) if test_inputs.has_fields(tensor) else [None]


def _largest(accepts: Callable[[int], bool], in_example: int, lengths: set[int]) -> int | None:
    """Return the largest index that the model accepts, by bisecting over the `lengths` of the axes that it indexes.

    Return None if no length is a limit, or if the model refuses `in_example`, the largest value in the example.
    """
    steps = sorted({in_example} | {value for length in lengths for value in (length - 1, length) if value > in_example})
    if len(steps) == 1 or accepts(steps[-1]) or not accepts(in_example):
        return None
    refused = bisect.bisect_left(steps, True, 1, len(steps) - 1, key=lambda value: not accepts(value))
    between = range(steps[refused - 1] + 1, steps[refused])  # This is empty unless the model adds an offset.
    return steps[refused - 1] + bisect.bisect_left(between, True, key=lambda value: not accepts(value))


def find(job: Job, table_lengths: Callable[[Workload], set[int] | None]) -> list[test_inputs.IndexLimits]:
    """Return the limits of each input tensor. They are empty for a tensor that the model does not use as an index.

    The search runs on the CPU, since a process cannot use CUDA again after an index out of range on the GPU.
    """
    example = example_of(fresh_workload(job))
    limits: list[dict[int | None, int]] = [{} for _ in example]
    places = [(position, field) for position, tensor in enumerate(example) for field in _fields(tensor)]
    if not places:
        return list(limits)
    on_cpu = replace(job, settings=replace(job.settings, device="cpu")).in_fp32()
    workload = fresh_workload(on_cpu)
    indexed = _IndexedLengths()
    configure_torch(job.settings)

    def runs(tensors: Sequence[Tensor]) -> bool:
        try:
            reference_calls.run_model(on_cpu, workload, tensors, indexed)
        except Exception:
            return False
        return True

    def accepts(position: int, place: Any, value: int) -> bool:
        tensors = list(example)
        tensors[position] = example[position].clone()
        if not example[position].is_floating_point():
            value = min(value, torch.iinfo(example[position].dtype).max)
        tensors[position][place] = value
        return runs(tensors)

    if not runs(example):
        return list(limits)
    lengths = table_lengths(workload) or set(indexed.lengths)
    for position, field in places:
        place = ... if field is None else (..., field)
        in_example = int(example[position][place].long().max())
        if (largest := _largest(partial(accepts, position, place), in_example, lengths)) is not None:
            limits[position][field] = largest
    return list(limits)
