"""Which models exist. Importing this imports no model, and not torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import TYPE_CHECKING, Any

from harness.core.errors import unknown
from harness.core.workload import Workload

if TYPE_CHECKING:
    from harness.data.checkpoints import Checkpoint


@dataclass(frozen=True)
class Order:
    """What a model is built for. `cuts` has those of `score`, `iou` and `max_boxes` that were asked for."""

    size: tuple[int, int]
    batch: int = 1
    weights: Checkpoint | None = None
    classes: int | None = None
    cuts: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    """A model's description. Its code is `suites._NAME.build(order)`."""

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


def batched_selection(name: str) -> Callable[..., Any] | None:
    """A detector's post-processing as `fixed.end_to_end` takes it."""
    return import_module(f"suites._{name}.batched").select if name in SUITES["detection"] else None


def build(name: str, size: tuple[int, int] | None = None, **order: Any) -> Workload:
    if name not in MODELS:
        raise unknown("model", name, MODELS)
    workload: Workload = import_module(f"suites._{name}").build(Order(size or MODELS[name].size, **order))
    return workload
