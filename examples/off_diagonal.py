"""A model whose gradients Inductor gets wrong in some releases of PyTorch, as pytorch/pytorch#182012 reports.

docs/how-to/training.md finds the layer and the release that fixed it.
"""

import torch
from torch import nn


class OffDiagonal(nn.Module):
    """Adds a learnt bias to a square matrix of scores, and returns the sum of the scores off its diagonal."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.randn(size, size))

    def forward(self, scores: torch.Tensor) -> torch.Tensor:
        return torch.diagonal_scatter(scores + self.bias, scores.new_zeros(len(scores))).sum()


def build() -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8), OffDiagonal(8)), torch.randn(8, 16)
