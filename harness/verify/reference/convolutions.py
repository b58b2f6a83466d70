"""The fp32 budget of a model with convolutions on a GPU.

cuDNN chooses each convolution's algorithm by timing them, and Winograd's method or an FFT rounds far more than a direct
sum. So eager's own error is measured without cuDNN, and the budget allows for those algorithms whichever is chosen.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from harness.core.tensors.dispatch import Arguments, Mode, arguments_of, name_of
from harness.models.job import Job
from harness.verify.reference.reference_calls import InputSample, ModelPair
from harness.verify.tensors import CEILING, as_reference, tensor_diff

# As a share of a result's root mean square. The largest of many such errors is about 1e-4, and TF32's is above 1e-3.
_NOISE = 2.5e-5


def applies(job: Job) -> bool:
    return (job.settings.device, job.judged_precision) == ("cuda", "fp32")


@contextmanager
def with_direct_sums(job: Job) -> Iterator[None]:
    """Within this, eager's convolutions in fp32 do not depend on cuDNN's search."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not applies(job)
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


class Transformed(Mode):
    """Within this, each convolution that a transform can compute has the error of one. `used` says that one ran."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)
        self.used = False

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        if name_of(func) != "convolution" or not result.is_floating_point() or not result.numel():
            return result
        given = arguments_of(func, args, kwargs)
        _, channels, *kernel = given["weight"].shape
        if max(kernel) == 1 or max(*given["stride"], *given["dilation"]) > 1 or (channels == 1 and given["groups"] > 1):
            return result
        self.used = True
        size = result.nan_to_num(0, 0, 0).square().mean().sqrt()
        return result + _NOISE * size * torch.randn(result.shape, generator=self._generator).to(result)


def budgets_for(pair: ModelPair, sample: InputSample) -> Mapping[str, float]:
    """Return how far such errors move each output on this input, up to the ceiling on budgets."""
    moved = pair.run_eager(sample.inputs, mode := Transformed())
    return {
        path: min(tensor_diff(wanted, moved[path]).error, CEILING)
        for path, wanted in as_reference(sample.eager, sample.answer).items()
        if mode.used and not wanted.exact and path in moved and moved[path].shape == wanted.values.shape
    }
