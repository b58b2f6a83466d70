"""A detector with a grid, anchors and NMS, small enough for every test."""

import torch
from torch import nn

from harness import Workload
from harness.data import boxes


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, 2, 1), nn.SiLU()
        )
        self.head = nn.Conv2d(16, 7, 1)
        self.register_buffer("anchor", torch.tensor([9.3, 7.7]))

    def forward(self, x):
        raw = self.head(self.body(x))
        values = (8 * raw).permute(0, 2, 3, 1).sigmoid()
        centres = (values[..., :2] + boxes.cells(raw)) * 4
        halves = (values[..., 2:4] + 0.5) * self.anchor
        return torch.cat([centres - halves, centres + halves, values[..., 4:]], -1).flatten(1, 2)


def postprocess(output):
    pictures = []
    for rows in output:
        scores, labels = rows[:, 4:].max(1)
        kept = scores > 0.6
        pictures.append(boxes.suppress(rows[kept, :4], scores[kept], labels[kept], 0.5, 50))
    return pictures


def build():
    torch.manual_seed(0)
    return Workload(module=Net().eval(), inputs=(torch.randn(2, 3, 32, 32),), postprocess=postprocess)
