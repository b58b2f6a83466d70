"""Tests of running a model at shapes that differ from those of its example."""

import pytest
import torch
from torch import nn

from harness import BadInput, Settings, Workload
from harness.backends.export import files
from harness.backends.pytorch import TorchRunnable
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.models import batch_axes
from harness.models.inputs import example_of
from harness.verify.reference import reference_calls, timing_inputs
from harness.worker import load_model
from harness.worker.stopwatch import Stopwatch

pytestmark = pytest.mark.slow

SETTINGS = Settings(device="cpu", threads=torch.get_num_threads())


def test_inputs_that_share_the_batch_or_the_size_go_along():
    inputs = torch.randn(2, 3, 8, 6), torch.rand(2, 1, 8, 6) > 0.5, torch.arange(2), torch.ones(5), 7
    workload = Workload(module=None, inputs=inputs)
    images, mask, numbers, unbatched, plain = batch_axes.reshaped(
        workload, 5, (16, 3), batch_axes.find(workload)
    ).inputs
    assert (images.shape, mask.shape, mask.dtype) == ((5, 3, 16, 3), (5, 1, 16, 3), torch.bool)
    assert (numbers.tolist(), unbatched.shape, plain) == ([0, 1, 0, 1, 0], (5,), 7)
    assert len(images.unique(dim=0)) == 5
    with pytest.raises(BadInput, match="--size cannot be set"):
        batch_axes.reshaped(Workload(module=None, inputs=(torch.ones(2, 3),)), None, (4, 4), None)


class Baked(nn.Module):
    """A model whose width becomes a constant in an export, because of Python's `range`, as with a grid from NumPy."""

    def forward(self, x):
        return x + torch.tensor(list(range(x.shape[3])))


@pytest.mark.parametrize("form", ["onnx", "exported"])
def test_a_grid_that_would_be_baked_in_fails_to_export(tmp_path, form):
    workload = Workload(module=Baked(), inputs=(torch.ones(1, 3, 8, 8),))
    shapes = [((1, 3, 8, 8),), ((1, 3, 4, 4),)]
    with pytest.raises(Exception, match=r"static shape|specialized"):
        files.write(workload, form, tmp_path, shapes)


@torch.no_grad()
def test_a_built_in_reference_goes_image_by_image(tmp_path):
    job = Job(ModelSpec("fcos", target="fcos", batch=2, size=(32, 40), weights="synthetic"), SETTINGS, tmp_path, False)
    load_model.load(job, None)
    pair = reference_calls.ModelPair(job)
    batches = []
    pair._reference.module.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0])))
    sample = pair.evaluate("", example_of(pair.eager), out_of_range=False)
    assert (batches, sample.eager_agrees) == ([1, 1], True)


def test_host_to_host_calls_copy_their_inputs_in():
    seen = []
    stopwatch = Stopwatch(
        TorchRunnable(lambda x: seen.append(x.item()) or x, SETTINGS, torch.no_grad), ((torch.zeros(1),), {})
    )
    stopwatch.feed([torch.zeros(1)])
    durations = stopwatch.host_to_host_ns(timing_inputs.copying([torch.ones(1)]))
    assert seen == [1] * len(durations) != []
