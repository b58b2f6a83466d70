"""Find the batch axis of each of a model's inputs, and change the batch size or image size of its example."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from harness.core.errors import BadInput
from harness.core.tensors import trees
from harness.core.workload import Workload

Axes = tuple[int | None, ...]  # the batch axis of each input tensor, or None for an input without a batch axis
Run = Callable[[Sequence[Tensor]], list[Tensor]]

_MAX_CANDIDATES = 24  # the most combinations of batch axes that `find` tries
_TOLERANCE = 1e-3  # the relative error allowed in an output, since kernels round differently at another batch size


def leading(tensors: Sequence[Tensor]) -> Axes:
    """Return axis 0 for each input whose first axis is as long as the first input's, and None for the others."""
    count = next((tensor.shape[:1] for tensor in tensors if tensor.ndim and len(tensor)), None)
    return tuple(0 if tensor.shape[:1] == count else None for tensor in tensors)


def _candidates(tensors: Sequence[Tensor]) -> Iterator[Axes]:
    """Yield the combinations of batch axes to try.

    PyTorch puts the batch on the first axis, or on the second for sequences and their hidden states.
    """
    first = next((tensor for tensor in tensors if tensor.ndim and len(tensor)), None)
    for axis, count in enumerate(first.shape[:2] if first is not None else ()):
        options = [
            [axis]
            if tensor is first
            else [*(index for index, length in enumerate(tensor.shape[:2]) if length == count), None]
            for tensor in tensors
        ]
        yield from itertools.islice(itertools.product(*options), _MAX_CANDIDATES // 2)


def _other_example(tensor: Tensor) -> Tensor:
    """Return a different input that the model should still accept.

    Fractional values are halved, and a constant float tensor is shifted. Other whole numbers may be indices or masks,
    so they are only reordered.
    """
    if tensor.is_floating_point() and (tensor != tensor.round()).any():
        return 0.5 * tensor
    if tensor.is_floating_point() and tensor.numel() and tensor.min() == tensor.max():
        return tensor + 0.5
    return tensor.flip(tuple(range(tensor.ndim)))


def _close(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    magnitude = float(first.nan_to_num(0, 0, 0).abs().median()) if first.numel() else 0.0
    return torch.allclose(first, second, rtol=_TOLERANCE, atol=_TOLERANCE * magnitude, equal_nan=True)


def _is_part_of(alone: Tensor, outputs: Sequence[Tensor], half: int) -> bool:
    """Return whether `alone` equals any of the `outputs`, or its first half (`half` is 0) or second half (1)."""
    for output in (candidate for candidate in outputs if candidate.ndim == alone.ndim):
        axes = (axis for axis in range(alone.ndim) if output.shape[axis] == 2 * alone.shape[axis])
        if any(_close(alone, part) for part in (output, *(output.chunk(2, axis)[half] for axis in axes))):
            return True
    return False


def _is_batch(run: Run, tensors: Sequence[Tensor], outputs_alone: Sequence[Tensor], axes: Axes) -> bool:
    """Return whether `axes` behave as batch axes. `outputs_alone` are the model's outputs for `tensors`.

    The example is concatenated with a second example along `axes`, in both orders. If those are batch axes, the second
    example does not affect the first example's output.
    """
    second_example = [
        tensor if axis is None else _other_example(tensor) for tensor, axis in zip(tensors, axes, strict=True)
    ]
    joint_outputs = [
        run(
            [
                front if axis is None else torch.cat([front, back], axis)
                for front, back, axis in zip(*pair, axes, strict=True)
            ]
        )
        for pair in ((tensors, second_example), (second_example, tensors))
    ]
    second_outputs = run(second_example)
    # An output that is equal for both examples shows nothing, so such outputs are used only if there are no others.
    distinct = [
        output for output in outputs_alone if not any(_close(output, second) for second in second_outputs)
    ] or outputs_alone
    return any(
        _is_part_of(output, joint_outputs[0], 0) and _is_part_of(output, joint_outputs[1], 1) for output in distinct
    )


@torch.no_grad()
def find(workload: Workload) -> Axes | None:
    """Return each input's batch axis, or None if no axis could be shown to be the batch.

    If every input is 4-D, the inputs are taken to be images with the batch first. Otherwise a copy of the model is run
    to test each candidate.
    """
    arguments = workload.inputs, workload.kwargs
    tensors = trees.tensors(arguments)
    if all(tensor.ndim == 4 for tensor in tensors):
        return leading(tensors)
    try:
        module = copy.deepcopy(workload.module).eval()
    except Exception:  # Without a copy the axes must be guessed, since running the original could change its state.
        return leading(tensors) if tensors[0].ndim != 3 else None

    def run(values: Sequence[Tensor]) -> list[Tensor]:
        inputs, kwargs = trees.with_tensors(arguments, [tensor.clone() for tensor in values])
        outputs = trees.tensors(module(*inputs, **kwargs))
        return [(torch.view_as_real(tensor) if tensor.is_complex() else tensor).double().clone() for tensor in outputs]

    # A model that fails on its own example is refused later.
    with suppress(Exception), torch.random.fork_rng(devices=[]):
        outputs_alone = run(tensors)
        for axes in _candidates(tensors):
            with suppress(Exception):  # The model may reject inputs that are concatenated along these axes.
                if _is_batch(run, tensors, outputs_alone, axes):
                    return axes
    return leading(tensors) if tensors[0].ndim == 4 else None


def _resized(images: Tensor, size: tuple[int, int]) -> Tensor:
    """Resize images by nearest-neighbour sampling, which keeps masks, integers and the range of the values valid."""
    for axis, length in enumerate(size, 2):
        images = images.index_select(axis, torch.arange(length, device=images.device) * images.shape[axis] // length)
    return images


def _rebatched(tensor: Tensor, batch: int, axis: int) -> Tensor:
    """Repeat or truncate the tensor along `axis` to the size `batch`.

    Each repeat of an image is shifted by a few pixels, so that verification notices a backend that mixes up two images.
    """
    repeats = range(math.ceil(batch / tensor.shape[axis]))
    parts = [tensor.roll((repeat, 2 * repeat), (2, 3)) if tensor.ndim == 4 else tensor for repeat in repeats]
    return torch.cat(parts, axis).narrow(axis, 0, batch).contiguous()


def reshaped(workload: Workload, batch: int | None, size: tuple[int, int] | None, axes: Axes | None) -> Workload:
    """Return the workload with its example at this batch size and image size. `axes` holds each input's batch axis.

    The first batch of images is resized, and so is every input that has the same height and width.
    """
    arguments = workload.inputs, workload.kwargs
    tensors = trees.tensors(arguments)
    if size:
        if (
            image_size := next((tensor.shape[2:] for tensor in tensors if tensor.ndim == 4 and tensor.numel()), None)
        ) is None:
            raise BadInput("none of its inputs is a batch of images (N, C, H, W), so --size cannot be set")
        tensors = [_resized(tensor, size) if tensor.shape[2:] == image_size else tensor for tensor in tensors]
    if batch:
        if axes is None or all(axis is None for axis in axes):
            raise BadInput(
                "no axis of its inputs holds independent examples, so --batch cannot tell which is the batch; "
                "give an example that has the batch size you want, and leave --batch out"
            )
        pairs = zip(tensors, axes, strict=True)
        tensors = [tensor if axis is None else _rebatched(tensor, batch, axis) for tensor, axis in pairs]
    inputs, kwargs = trees.with_tensors(arguments, tensors)
    return replace(workload, inputs=inputs, kwargs=kwargs)
