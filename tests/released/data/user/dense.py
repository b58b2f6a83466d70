"""One matrix product, with weights that an ONNX file can repeat."""

import torch
from torch import nn


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 4, bias=False)
        self.layer.weight.data = torch.sin(torch.arange(24.0) ** 2).reshape(6, 4).T.contiguous()

    def forward(self, values):
        return self.layer(values)


def build():
    torch.manual_seed(0)
    return Dense().eval(), (torch.randn(2, 6),)
