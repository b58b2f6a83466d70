import pytest

from harness import BadInput

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = {layer}

    def forward(self, *inputs):
        return {result}

def build():
    return Net().eval(), {example}
"""
STEPS_FIRST, STREAM = "(torch.randn(20, 1, 16),)", "(torch.randn(1, 20, 16), torch.zeros(1, 1, 32))"


@pytest.mark.parametrize(
    ("layer", "result", "example", "shapes"),
    [
        ("nn.GRU(16, 32)", "self.layer(*inputs)[0]", STEPS_FIRST, [(20, 8, 16)]),
        ("nn.GRU(16, 32)", "self.layer(*inputs)[1]", STEPS_FIRST, [(20, 8, 16)]),
        ("nn.TransformerEncoderLayer(16, 2, 8)", "self.layer(*inputs)", STEPS_FIRST, [(20, 8, 16)]),
        ("nn.GRU(16, 32, batch_first=True)", "self.layer(*inputs)[0]", STREAM, [(8, 20, 16), (1, 8, 32)]),
        ("nn.Embedding(9, 4)", "list(self.layer(*inputs).cumsum(1))", "(torch.randint(9, (1, 6)),)", [(8, 6)]),
    ],
    ids=["sequence", "last state", "attention", "with a state", "list"],
)
def test_the_batch_is_the_axis_along_which_examples_are_independent(sandbox, load_job, layer, result, example, shapes):
    model = sandbox.write("net.py", MODEL.format(layer=layer, result=result, example=example))
    info = load_job(model, batch=8)[1]
    assert (info.batch, list(info.shapes), load_job(model)[1].batch) == (8, shapes, 1)


def test_without_such_an_axis_it_is_asked_for(sandbox, load_job):
    source = MODEL.format(layer="nn.GRU(16, 32)", result="self.layer(*inputs)[0]", example="(torch.randn(20, 16),)")
    with pytest.raises(BadInput, match="give an example that has the batch size you want"):
        load_job(sandbox.write("net.py", source), batch=8)
