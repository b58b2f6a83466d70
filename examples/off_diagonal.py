"""A model whose gradients Inductor gets wrong in some releases of PyTorch, as pytorch/pytorch#182012 reports.

docs/how-to/training.md finds the layer and the release that fixed it.
"""

import torch
from torch import nn


class OffDiagonal(nn.Module):
    """A loss that pushes the embeddings of a batch apart: the sum of their similarities to each other."""

    def forward(self, embeddings: torch.Tensor) -> torch.Tensor:
        similarities = embeddings @ embeddings.T
        return torch.diagonal_scatter(similarities, similarities.new_zeros(len(embeddings))).sum()


def build() -> tuple[nn.Module, torch.Tensor]:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8), OffDiagonal()), torch.randn(8, 16)
