"""Compute the fp32 error budget of a model with convolutions on a GPU.

cuDNN chooses each convolution's algorithm by timing them, and Winograd's method or an FFT rounds far more than a direct
sum. So eager's own error is measured without cuDNN, and the error budget is raised to admit any of those algorithms.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

from harness.core.job import Job
from harness.core.tensors.dispatch import Arguments, Mode, arguments_of, name_of
from harness.verify.reference.reference_calls import InputSample, ModelPair
from harness.verify.tensors import CEILING, as_reference, tensor_diff

# The standard deviation of the simulated error, as a share of the root mean square of a convolution's result. The
# largest of many such errors is about 1e-4, which is well below TF32's largest error of over 1e-3.
_RELATIVE_NOISE = 2.5e-5


def applies(job: Job) -> bool:
    """Return whether the job's error budget must allow for cuDNN's algorithms."""
    return (job.settings.device, job.judged_precision) == ("cuda", "fp32")


@contextmanager
def with_direct_sums(job: Job) -> Iterator[None]:
    """Turn cuDNN off for an fp32 job on a GPU, so that eager's error does not depend on cuDNN's choice of algorithm."""
    enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = enabled and not applies(job)
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled


class Transformed(Mode):
    """A dispatch mode that adds random error to each convolution that Winograd's method or an FFT could compute.

    Pointwise, strided, dilated and depthwise convolutions are left alone. `used` records whether any error was added.
    """

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)
        self.used = False

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        if name_of(func) != "convolution" or not result.is_floating_point() or not result.numel():
            return result
        arguments = arguments_of(func, args, kwargs)
        _, channels, *kernel = arguments["weight"].shape
        is_depthwise = channels == 1 and arguments["groups"] > 1
        if max(kernel) == 1 or max(*arguments["stride"], *arguments["dilation"]) > 1 or is_depthwise:
            return result
        self.used = True
        rms = result.nan_to_num(0, 0, 0).square().mean().sqrt()
        return result + _RELATIVE_NOISE * rms * torch.randn(result.shape, generator=self._generator).to(result)


def budgets_for(pair: ModelPair, sample: InputSample) -> Mapping[str, float]:
    """Return the error that `Transformed` causes in each float output on this input, capped at `CEILING`."""
    noisy = pair.run_eager(sample.inputs, mode := Transformed())
    return {
        path: min(tensor_diff(expected, noisy[path]).error, CEILING)
        for path, expected in as_reference(sample.eager, sample.answer).items()
        if mode.used and not expected.exact and path in noisy and noisy[path].shape == expected.values.shape
    }
