"""The exporter's recipes, with the real exporters."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from harness import Workload
from harness.backends.export import files, free_axes
from harness.backends.onnxruntime import runtime


def run(folder, *inputs):
    session = runtime.Session(folder, runtime.SessionSetup("model.onnx"), "cpu", 1)
    return session.run({f"input_{place}": tensor.numpy() for place, tensor in enumerate(inputs)})[0]


class Hourglass(nn.Module):
    """Its sides must be multiples of twice the product of its factors."""

    def __init__(self, *factors):
        super().__init__()
        self.factors = factors

    def forward(self, x):
        skips = []
        x = functional.conv2d(x, x.new_ones(2, 2, 3, 3), None, 2, 1)
        for factor in self.factors:
            skips.append(x)
            x = torch.cat(
                [
                    functional.max_pool2d(x, factor),
                    functional.conv2d(x, x.new_ones(2, x.shape[1], 3, 3), None, factor, 1),
                ],
                1,
            )
        for factor in reversed(self.factors):
            x = torch.cat([skips.pop(), functional.interpolate(x, scale_factor=factor)], 1)
        return x


@pytest.mark.parametrize(("factors", "sides", "between"), [((2, 2), (64, 128), 72), ((3, 2, 2), (48, 120), 72)])
def test_a_network_whose_sides_are_multiples_of_a_stride_has_free_sides(tmp_path, factors, sides, between):
    module, shapes = Hourglass(*factors), [((1, 2, side, side),) for side in sides]
    report = files.write(Workload(module=module, inputs=(torch.rand(shapes[0][0]),)), "onnx", tmp_path, shapes)
    assert (report.recipe, report.is_plainest, len(report.dropped)) == (("ranges", "usual_stride"), True, 2)
    for height, width in (sides, (between, sides[0])):
        x = torch.rand(1, 2, height, width)
        np.testing.assert_allclose(run(tmp_path, x), module(x), rtol=1e-5)


class ChecksShape(nn.Module):
    """`torch.export` cannot tell whether anything is kept, and a trace follows the usual way."""

    def forward(self, x):
        kept = x[x > 0]
        return kept.sum() if kept.shape[0] > 1 else x.sum()


class Branches(nn.Module):
    def forward(self, x):
        y = torch.zeros(4)
        y[:2] = x[:2]
        return x + 1 if y.abs().sum() > 1e3 else x - 1


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore")
def test_what_does_not_export_is_traced_and_the_report_says_so(tmp_path):
    report = files.write(Workload(module=ChecksShape(), inputs=(torch.ones(4),)), "onnx", tmp_path)
    assert (report.recipe, report.is_plainest, "older exporter" in report.note) == (("tracing",), False, True)
    assert report.dropped[0].startswith("The export recipe plain failed: GuardOnDataDependentSymNode")
    assert run(tmp_path, torch.tensor([1.0, -5.0, 2.0, 4.0])) == 7


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("module", "shapes"), [(Branches(), ()), (ChecksShape(), [((4,),), ((6,),)])])
def test_no_trace_stands_in_for_a_branch_on_values_or_for_free_axes(tmp_path, module, shapes):
    with pytest.raises(Exception, match="data-dependent"):
        files.write(Workload(module=module, inputs=(torch.ones(4),)), "onnx", tmp_path, shapes)


def test_a_stride_divides_every_length_and_leaves_the_batch_free():
    shapes = [((2, 3, 128, 42),), ((4, 3, 256, 70),)]
    found = [free_axes.strides(shapes, recipe) for recipe in free_axes.stride_recipes(shapes)]
    assert found == [[{-4: 1, -2: 32, -1: 2}], [{-4: 1, -2: 128, -1: 14}]]
    assert free_axes.stride_recipes([((2, 3),), ((4, 3),)]) == []
