"""A pyramid level that shrinks an odd-sized map by 0.6 with bilinear interpolation."""

import torch
from torch import nn


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.level = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1), nn.Upsample(scale_factor=0.6, mode="bilinear"), nn.Conv2d(8, 8, 3, padding=1)
        )
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        return self.head(self.level(self.stem(x)).relu())


def build():
    torch.manual_seed(0)
    return Net().eval(), (torch.randn(1, 3, 13, 13),)
