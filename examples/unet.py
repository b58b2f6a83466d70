"""A small U-Net that tells discs from squares. `python examples/unet.py` trains it into unet.pt, and writes shapes.npz.

The manual's guide to segmentation uses both files.
"""

import numpy as np
import torch
from torch import Tensor, nn

SIDE = 64


def _block(inputs: int, outputs: int) -> nn.Sequential:
    layers = (nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
    return nn.Sequential(*layers, nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.down = nn.ModuleList([_block(3, 8), _block(8, 16), _block(16, 32)])
        self.grow = nn.ModuleList([nn.ConvTranspose2d(32, 16, 2, 2), nn.ConvTranspose2d(16, 8, 2, 2)])
        self.up = nn.ModuleList([_block(32, 16), _block(16, 8)])
        self.head = nn.Conv2d(8, 3, 1)

    def forward(self, images: Tensor) -> Tensor:
        levels = [self.down[0](images)]
        for block in self.down[1:]:
            levels.append(block(nn.functional.max_pool2d(levels[-1], 2)))
        features = levels.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            features = block(torch.cat([grow(features), levels.pop()], 1))
        return self.head(features)


def build() -> tuple[nn.Module, Tensor]:
    return UNet().eval(), torch.rand(1, 3, SIDE, SIDE)


def _drawn(count: int) -> tuple[Tensor, Tensor]:
    """Noisy images, each with a disc (class 1) and a square (class 2), and their masks."""
    images, masks = 0.3 * torch.rand(count, 3, SIDE, SIDE), torch.zeros(count, SIDE, SIDE, dtype=torch.long)
    places = torch.stack(torch.meshgrid(torch.arange(SIDE), torch.arange(SIDE), indexing="ij")).float()
    for label, norm in ((1, 2), (2, torch.inf)):
        centres, radii = torch.randint(10, SIDE - 10, (count, 2, 1, 1)), torch.randint(5, 10, (count, 1, 1))
        inside = torch.linalg.vector_norm(places - centres, norm, dim=1) < radii
        images = torch.where(inside[:, None], 0.4 + 0.6 * torch.rand(count, 3, 1, 1), images)
        masks[inside] = label
    return images, masks


if __name__ == "__main__":
    torch.manual_seed(0)
    network = UNet()
    optimiser = torch.optim.Adam(network.parameters(), 5e-3)
    for _ in range(300):
        batch, wanted = _drawn(8)
        optimiser.zero_grad()
        nn.functional.cross_entropy(network(batch), wanted).backward()
        optimiser.step()
    torch.save(network.state_dict(), "unet.pt")
    np.savez("shapes.npz", images=_drawn(256)[0].numpy())
