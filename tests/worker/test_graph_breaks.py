"""Tests of the prices of graph breaks, with a clock that only the model moves."""

import inspect
from types import SimpleNamespace

import pytest
import torch

from harness import Workload
from harness.worker import graph_breaks

NOW_NS = [0]


@torch.compiler.disable
def wait(ms):
    NOW_NS[0] += ms * 10**6


class Inner(torch.nn.Module):
    def forward(self, x):
        x = x.relu()
        wait(7)
        return x * 2


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = Inner()

    def forward(self, x):
        x = x.tanh()
        wait(2)
        return self.inner(x + 1).exp()


def place_of_wait(module):
    lines, first = inspect.getsourcelines(module.forward)
    return f"{__file__}:{first + next(number for number, line in enumerate(lines) if 'wait(' in line)}"


@pytest.mark.slow
def test_each_break_is_charged_its_own_time_and_the_dearest_comes_first(monkeypatch):
    monkeypatch.setattr(graph_breaks, "Clock", SimpleNamespace(ns=lambda: NOW_NS[0], seconds=lambda: NOW_NS[0] / 1e9))
    workload = Workload(module=Net(), inputs=(torch.randn(3),))
    program = SimpleNamespace(workload=lambda: workload, job=SimpleNamespace(settings=SimpleNamespace(device="cpu")))
    outer, inner = place_of_wait(Net), place_of_wait(Inner)
    prices = graph_breaks.prices(program, [outer, inner])
    assert [(price.place, price.low_ms, price.ms, price.high_ms) for price in prices] == [
        (inner, 7, 7, 7),
        (outer, 2, 2, 2),
    ]
