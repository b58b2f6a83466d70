"""An application with two networks and NumPy between them: torchderby run examples/cascade.py --partial

A small classifier sees every image, and a large one sees only the images that the small one is unsure of.
"""

from typing import Any

import numpy as np
import torch
import torchvision


def _classifier(name: str) -> torch.nn.Module:
    """Return a network with random weights, whose batch norms have seen some images, as those of a trained one have."""
    network: torch.nn.Module = torchvision.models.get_model(name, num_classes=10)
    with torch.no_grad():
        for _ in range(20):
            network(torch.rand(8, 3, 64, 64))
    return network.eval()


class Cascade:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.small = _classifier("resnet18")
        self.large = _classifier("resnet50")

    def __call__(self, images: torch.Tensor) -> Any:
        scores = self.small(images).softmax(-1).numpy()
        confidence = scores.max(-1)
        unsure = np.flatnonzero(confidence < confidence.mean())
        if unsure.size:
            scores[unsure] = self.large(images[unsure]).softmax(-1).numpy()
        return scores


def build() -> tuple[Cascade, tuple[torch.Tensor]]:
    return Cascade(), (torch.rand(8, 3, 64, 64),)
