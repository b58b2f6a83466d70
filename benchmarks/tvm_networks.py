"""Networks for tvm_networks.toml that no library has in this form."""

import torch
from torch import Tensor, nn


def _block(inputs: int, outputs: int) -> nn.Sequential:
    first = (nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())
    return nn.Sequential(*first, nn.Conv2d(outputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU())


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256, 512)) -> None:
        super().__init__()
        self.down = nn.ModuleList(map(_block, (3, *widths[:-1]), widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(width, width // 2, 2, 2) for width in widths[:0:-1])
        self.up = nn.ModuleList(_block(width, width // 2) for width in widths[:0:-1])
        self.head = nn.Conv2d(widths[0], 2, 1)

    def forward(self, pictures: Tensor) -> Tensor:
        levels = [self.down[0](pictures)]
        for block in self.down[1:]:
            levels.append(block(nn.functional.max_pool2d(levels[-1], 2)))
        features = levels.pop()
        for grow, block in zip(self.grow, self.up, strict=True):
            features = block(torch.cat([grow(features), levels.pop()], 1))
        return self.head(features)


def _with_signal(module: nn.Module) -> nn.Module:
    """PyTorch's own weights let the input fade through a deep network, which could then not be verified."""
    for layer in module.modules():
        if isinstance(layer, nn.modules.conv._ConvNd):
            nn.init.kaiming_normal_(layer.weight)
    return module.eval()


def unet() -> tuple[nn.Module, Tensor]:
    return _with_signal(UNet()), torch.rand(1, 3, 256, 256)


def decoder() -> tuple[nn.Module, Tensor]:
    """Transposed convolutions alone, whose taps overlap."""
    steps = [nn.Sequential(nn.ConvTranspose2d(width, width // 2, 4, 2, 1), nn.ReLU()) for width in (256, 128, 64)]
    return _with_signal(nn.Sequential(*steps, nn.ConvTranspose2d(32, 3, 4, 2, 1))), torch.randn(1, 256, 16, 16)


def dilated() -> tuple[nn.Module, Tensor]:
    """1-D convolutions alone."""
    steps = [nn.Sequential(nn.Conv1d(128, 128, 3, 1, 2**step, 2**step), nn.ReLU()) for step in range(8)]
    network = nn.Sequential(nn.Conv1d(1, 128, 9, 4, 4), *steps, nn.Conv1d(128, 1, 1))
    return _with_signal(network), torch.randn(1, 1, 16000)
