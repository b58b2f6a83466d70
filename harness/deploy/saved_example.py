"""Make the example that a saved folder holds, and keep the user's data out of the folder.

A workload's example is the user's data if the run had a dataset, or if the model was passed from Python.
"""

import io
import shutil
import zipfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from harness.core.job import Job
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.deploy import data_search
from harness.models import inputs
from harness.models.restoring import fresh_workload

_EXCERPT_VALUES = 16
# An excerpt needs this many different steps from a value to the next. A mask or a range of positions has fewer, and
# may well equal one of the model's own buffers.
_FEWEST_STEPS = 7
_WINDOWS = 64  # the number of places in a tensor at which an excerpt is sought
_SAMPLE_INPUTS = "/data/sample_inputs/"  # the folder of a `torch.export` archive that holds its example


def _is_private(job: Job) -> bool:
    return job.program.has_dataset or job.spec.origin == "live"


def _generated(like: Tensor, integer: int) -> Tensor:
    """Return a tensor of this shape and type: random numbers from 0 to 1, or `integer` throughout."""
    if like.is_floating_point() or like.is_complex():
        return torch.as_tensor(np.random.default_rng([1, like.numel()]).random(like.shape)).to(like.dtype)
    return torch.full(like.shape, integer, dtype=like.dtype)


def _with_inputs(workload: Workload, tensors: Sequence[Tensor]) -> Workload:
    device = trees.tensors((workload.inputs, workload.kwargs))[0].device
    positional, keywords = trees.with_tensors(
        (workload.inputs, workload.kwargs), [tensor.to(device, copy=True) for tensor in tensors]
    )
    return replace(workload, inputs=positional, kwargs=keywords)


def _own_example(job: Job, workload: Workload) -> list[Tensor]:
    """Return the example that came with the model, before a dataset took its place."""
    return list(torch.load(job.own_example_file)) if job.program.has_dataset else inputs.example_of(workload)


def for_reader(job: Job, workload: Workload, filled: Collection[int]) -> Workload:
    """Return the workload with an example to save, for a script that makes the inputs at the `filled` positions.

    The script takes its other inputs from the example, so those keep the values that came with the model.
    """
    if not _is_private(job):
        return workload
    own = enumerate(_own_example(job, workload))
    return _with_inputs(workload, [_generated(tensor, 1) if index in filled else tensor for index, tensor in own])


@torch.no_grad()
def for_tensors(job: Job, workload: Workload) -> Workload:
    """Return the workload with an example to save, for a script that runs its example when it is given no file.

    Integers may be indices, offsets or lengths, so the example is the first of a few that the model accepts. Only a
    FILE.py's example is among those, because the example of a model in another form may have been read from the data.
    """
    if not _is_private(job):
        return workload
    example = inputs.example_of(workload)
    options = [[_generated(tensor, integer) for tensor in example] for integer in (1, 0)]
    if all(map(torch.equal, *options)):
        return _with_inputs(workload, options[0])
    if job.spec.origin == "script":
        options.append(
            [shapes.tiled(own, tensor.shape) for own, tensor in zip(_own_example(job, workload), example, strict=True)]
        )
    spare = fresh_workload(job)  # A call may leave its inputs in the module, so this is not the module that is saved.
    for tensors in options:
        with suppress(Exception):
            call = _with_inputs(spare, tensors)
            call.module(*call.inputs, **call.kwargs)
            return _with_inputs(workload, tensors)
    return _with_inputs(workload, options[0])


def _excerpts_of(tensor: Tensor) -> Iterator[str]:
    values = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous().flatten()
    for start in range(0, len(values), max(len(values) // _WINDOWS, _EXCERPT_VALUES)):
        window = values[start : start + _EXCERPT_VALUES]
        if len(window.double().diff().round(decimals=5).unique()) >= _FEWEST_STEPS:
            yield window.clone().view(torch.uint8).numpy().tobytes().hex()


def excerpts(workload: Workload, saved: Workload) -> list[str]:
    """Return, in hexadecimal, a few bytes of each input that `saved` has replaced, for `save` to search for."""
    replaced = (
        tensor
        for tensor, kept in zip(inputs.example_of(workload), inputs.example_of(saved), strict=True)
        if not torch.equal(tensor, shapes.tiled(kept, tensor.shape))
    )
    return [excerpt for tensor in replaced if (excerpt := next(_excerpts_of(tensor), None))]


def _blank_archive(path: Path) -> None:
    draft = path.with_name(f"{path.name}.blank")
    with zipfile.ZipFile(path) as source, zipfile.ZipFile(draft, "w") as target:
        for member in source.infolist():
            with source.open(member) as reading, target.open(member.filename, "w", force_zip64=True) as writing:
                if _SAMPLE_INPUTS in member.filename and member.file_size:
                    sample = torch.load(io.BytesIO(reading.read()))
                    torch.save(trees.map_tensors(torch.zeros_like, sample), blank := io.BytesIO())
                    writing.write(blank.getvalue())
                else:
                    shutil.copyfileobj(reading, writing)
    draft.replace(path)


def blank_archives(folder: Path) -> None:
    """Put zeros in place of the example in each `torch.export` archive that an artefact in the folder holds."""
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if any(_SAMPLE_INPUTS in member.filename for member in data_search.members_of(path)):
            _blank_archive(path)
