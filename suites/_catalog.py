"""Which models exist. Importing this imports no model, and not torch."""

from __future__ import annotations

import os
from dataclasses import dataclass
from importlib import import_module

from harness.core.errors import unknown
from harness.core.workload import Workload


@dataclass(frozen=True)
class Entry:
    """A model's description. Its code is `suites._NAME.build(weights, batch, size)`."""

    summary: str
    size: tuple[int, int]
    quick_size: tuple[int, int]


MODELS = {
    "fcos": Entry("FCOS R50-FPN, torchderby's implementation of detectron2's model", (800, 1199), (128, 190)),
    "yolov7": Entry("YOLOv7, torchderby's implementation, fused for deployment", (640, 640), (128, 128)),
    "resnet50": Entry("ResNet-50, torchvision's", (224, 224), (64, 64)),
    "proxylessnas": Entry("ProxylessNAS (CPU variant), torchderby's implementation", (224, 224), (64, 64)),
}
SUITES = {
    "detection": ("fcos", "yolov7"),
    "classification": ("resnet50", "proxylessnas"),
    "all": tuple(MODELS),
}
FIRST_TASTE = "proxylessnas"


def build(
    name: str, weights: str | os.PathLike[str] | None = None, batch: int = 1, size: tuple[int, int] | None = None
) -> Workload:
    if name not in MODELS:
        raise unknown("model", name, MODELS)
    workload: Workload = import_module(f"suites._{name}").build(weights, batch, size or MODELS[name].size)
    return workload
