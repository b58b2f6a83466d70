"""Models whose faults lie in the exporter or in their own code. Each function builds one."""

import torch
from torch import nn


class Step(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def _after_a_layer(module, shape=(4, 8)):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), module).eval(), (torch.randn(shape),)


def _pooled(x):
    return x[:2].scatter_reduce(0, torch.arange(4)[:, None].expand(4, 8) % 2, x, "mean")


def _angle(x):
    return torch.atan2(x.relu(), x.flip(0))


def _scan(x):
    return (x + torch.linspace(0, 300, 4)[:, None]).logcumsumexp(0)


def mean():
    return _after_a_layer(Step(_pooled))


def angle():
    return _after_a_layer(Step(_angle))


def scan():
    return _after_a_layer(Step(_scan))


class Smoothed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(4, 8))

    def forward(self, x):
        self.level = (self.level + x) / 2
        return self.level


def stream():
    return _after_a_layer(Smoothed())


def rotation():
    return _after_a_layer(nn.utils.parametrizations.orthogonal(nn.Linear(8, 8)))
