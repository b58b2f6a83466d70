"""The conditions that an export puts on the shapes of its inputs."""

import itertools

import pytest
import torch
from torch import nn

from harness import Workload
from harness.backends.export import files, free_axes
from harness.core import scope


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def conditions_of(function, listed, folder, form="exported", recipes=None):
    workload = Workload(module=Calls(function), inputs=tuple(map(torch.ones, listed[0])))
    return files.write(workload, form, folder, listed, recipes).conditions


def branching(test):
    return lambda x: x.sum(1) if test(x.shape[1]) else x.mean(1)


LISTED = [((2, length),) for length in (16, 64, 256)]
BRANCHES = {
    "whole windows": lambda length: length % 8 == 0,
    "one length": lambda length: length != 37,
    "a threshold": lambda length: length < 100,
    "a float": lambda length: length * 0.3 < 10,
    "a power of two": lambda length: length & (length - 1) == 0,
}


@pytest.mark.parametrize(
    ("name", "form"), [*((name, "exported") for name in BRANCHES), ("whole windows", "onnx"), ("a threshold", "onnx")]
)
def test_the_lengths_admitted_are_the_listed_ones_and_those_on_the_examples_branch(tmp_path, name, form):
    conditions = conditions_of(branching(BRANCHES[name]), LISTED, tmp_path, form)
    admitted = {length for length in range(16, 257) if scope.admits(conditions, ((2, length),))}
    assert admitted == {16, 64, 256, *filter(BRANCHES[name], range(16, 257))}


@pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 exports this pooling for even sides only")
def test_guards_that_exclude_nothing_in_the_range_are_left_out(tmp_path):
    listed = [((batch, 3, side, side),) for batch, side in ((4, 64), (1, 512))]
    assert conditions_of(lambda x: nn.functional.max_pool2d(x, 2).flatten(1), listed, tmp_path) == []


def test_a_guard_that_a_length_divides_its_own_multiple_is_left_out(tmp_path):
    listed = [((length, 48),) for length in (16_000, 160_000)]
    assert conditions_of(lambda x: x[3::2].clone().view(x[3::2].shape[0], -1, 4), listed, tmp_path) == []


def test_a_size_that_depends_on_values_is_no_condition(tmp_path):
    assert conditions_of(lambda x: x[x > 0].sum(), LISTED, tmp_path) == []


def test_related_axes_stay_related(tmp_path):
    listed = [((length,), (length,), (2 * length + 1,)) for length in (4, 9)]
    conditions = conditions_of(lambda x, y, z: torch.cat([x + y, x, x[:1]]) + z, listed, tmp_path)
    calls = itertools.product(range(4, 10), range(4, 10), range(9, 20))
    admitted = [call for call in calls if scope.admits(conditions, tuple((length,) for length in call))]
    assert admitted == [(length, length, 2 * length + 1) for length in range(4, 10)]


def test_a_mask_that_is_cut_to_the_length_of_its_tokens_is_tied_to_them(tmp_path):
    listed = [((length,), (length,)) for length in (4, 90)]
    conditions = conditions_of(lambda ids, mask: ids * mask[: ids.shape[0]], listed, tmp_path, "onnx")
    assert conditions == ["shapes[1][0] == shapes[0][0]"]


def test_a_declared_stride_is_a_condition(tmp_path):
    listed = [((1, side, side),) for side in (64, 128)]
    conditions = conditions_of(torch.relu, listed, tmp_path, recipes=[(free_axes.RANGES, free_axes.USUAL_STRIDE)])
    assert conditions == ["shapes[0][1] % 32 == 0", "shapes[0][2] % 32 == 0"]


def test_a_guard_that_cannot_be_evaluated_admits_only_the_listed_lengths(tmp_path):
    conditions = conditions_of(branching(lambda length: (length ^ 5) > 20), LISTED, tmp_path)
    assert [length for length in range(16, 257) if scope.admits(conditions, ((2, length),))] == [16, 64, 256]
