"""The float64 reference gives the same answer whether a weight is held in float64 or widened as it is read."""

import copy

import pytest
import torch
from torch import nn

from harness.verify.reference import widening


class Masked(nn.Linear):
    def forward(self, x):
        self.weight.data *= torch.ones_like(self.weight).tril()
        return super().forward(x)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.head, self.table = nn.Linear(8, 8), nn.Embedding(8, 8)
        self.head.weight = self.table.weight

    def forward(self, x):
        return self.head(self.table(x.argmax(-1)) / 3 + x.to(next(self.parameters()).dtype))


MODELS = {
    "plain": (lambda: nn.Sequential(nn.Linear(8, 8), nn.Conv1d(4, 4, 3)), 2),
    "attention, which reads another layer's weight": (lambda: nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 3),
    "tied": (Tied, 1),
    "one that writes to its weight": (lambda: nn.Sequential(Masked(8, 8), nn.Linear(8, 8)), 1),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)), 0),
}


@pytest.mark.parametrize(("build", "widened_on_reading"), MODELS.values(), ids=MODELS)
@torch.no_grad()
def test_the_answer_is_that_of_the_model_in_float64(build, widened_on_reading, monkeypatch):
    monkeypatch.setattr(widening, "_MIN_LARGE_WEIGHT", 32)
    module, x = build().eval(), torch.randn(2, 4, 8)
    called, whole = copy.deepcopy(module), copy.deepcopy(module).double()
    called(x)
    widening.to_float64(module, called)
    torch.testing.assert_close(module(x.double()), whole(x.double()), rtol=1e-13, atol=1e-13)
    assert sum(not weight.numel() for weight in module.parameters()) == widened_on_reading
