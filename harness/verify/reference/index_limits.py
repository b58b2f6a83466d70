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
    """Records the length of every axis that is indexed within it."""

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
        if name in _REGIONS and (args[1][:, 0] >= len(args[0])).any():  # torchvision would read beyond the batch
            raise IndexError("a region names a picture that the batch does not have")
        return func(*args, **kwargs)


def _fields(tensor: Tensor) -> Sequence[int | None]:
    """The fields of this tensor that may hold indices. None stands for the whole tensor."""
    if tensor.is_floating_point():
        return test_inputs.whole_fields(tensor)
    if tensor.is_complex() or tensor.dtype == torch.bool or not tensor.numel():
        return []
    return range(tensor.shape[-1]) if test_inputs.has_fields(tensor) else [None]


def _largest(accepts: Callable[[int], bool], known: int, lengths: set[int]) -> int | None:
    """The largest index that the model accepts, found by bisection over the `lengths` that it indexes.

    Returns None if none of them is a limit, or if the model refuses `known`, which the example holds.
    """
    steps = sorted({known} | {value for length in lengths for value in (length - 1, length) if value > known})
    if len(steps) == 1 or accepts(steps[-1]) or not accepts(known):
        return None
    refused = bisect.bisect_left(steps, True, 1, len(steps) - 1, key=lambda value: not accepts(value))
    between = range(steps[refused - 1] + 1, steps[refused])  # it is empty unless the model adds an offset
    return steps[refused - 1] + bisect.bisect_left(between, True, key=lambda value: not accepts(value))


def find(job: Job, table_lengths: Callable[[Workload], set[int] | None]) -> list[test_inputs.IndexLimits]:
    """The largest value that the model accepts, for each input that it uses as an index.

    It runs on the CPU, since a bad index ends a process's use of CUDA.
    """
    example = example_of(fresh_workload(job))
    limits: list[dict[int | None, int]] = [{} for _ in example]
    places = [(position, field) for position, tensor in enumerate(example) for field in _fields(tensor)]
    if not places:
        return list(limits)
    on_cpu = replace(job, settings=replace(job.settings, device="cpu")).in_fp32()
    workload, tables = fresh_workload(on_cpu), _IndexedLengths()
    configure_torch(job.settings)

    def runs(tensors: Sequence[Tensor]) -> bool:
        try:
            reference_calls.run_model(on_cpu, workload, tensors, tables)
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
    lengths = table_lengths(workload) or set(tables.lengths)
    for position, field in places:
        place = ... if field is None else (..., field)
        known = int(example[position][place].long().max())
        if (largest := _largest(partial(accepts, position, place), known, lengths)) is not None:
            limits[position][field] = largest
    return list(limits)
