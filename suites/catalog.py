"""List the built-in models and suites. Importing this module imports neither a model nor torch."""

from __future__ import annotations

import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.errors import unknown
from harness.core.workload import Workload

if TYPE_CHECKING:
    from harness.data.checkpoints import Checkpoint


@dataclass(frozen=True)
class BuildOptions:
    """The settings with which a built-in model is built.

    `thresholds` holds whichever of `score`, `iou` and `max_boxes` the user set.
    """

    size: tuple[int, int]
    batch: int = 1
    weights: Checkpoint | None = None
    classes: int | None = None
    thresholds: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class CatalogEntry:
    """What is known about a built-in model without importing it.

    `code` names the function in `suites` that builds the model from `BuildOptions`, by default `NAME.build`.
    `evaluation` holds the keyword arguments of the model's postprocess with which its authors measure mAP.
    """

    summary: str
    size: tuple[int, int]
    quick_size: tuple[int, int]
    code: str | None = None
    takes_thresholds: bool = False  # If true, the model's module has a `batched_postprocess`, for --end-to-end.
    evaluation: Mapping[str, Any] = field(default_factory=dict)


def _pitfall(name: str, summary: str, size: tuple[int, int], quick_size: tuple[int, int]) -> dict[str, CatalogEntry]:
    return {name: CatalogEntry(summary, size, quick_size, f"pitfalls.{name}")}


# detectron2 evaluates at 0.2, since its score is the square root of the score that the paper thresholds at 0.05.
_FCOS = partial(
    CatalogEntry,
    size=(800, 1199),
    quick_size=(128, 190),
    takes_thresholds=True,
    evaluation={"score": 0.2, "iou": 0.6, "max_boxes": 100},
)
MODELS = {
    "fcos": _FCOS("FCOS R50-FPN, torchderby's implementation of detectron2's model"),
    "yolov7": CatalogEntry(
        "YOLOv7, torchderby's implementation, fused for deployment",
        (640, 640),
        (128, 128),
        takes_thresholds=True,
        evaluation={"score": 0.001, "iou": 0.65, "max_boxes": 300, "every_class": True},
    ),
    "resnet50": CatalogEntry("ResNet-50, torchvision's", (224, 224), (64, 64)),
    "proxylessnas": CatalogEntry("ProxylessNAS (CPU variant), torchderby's implementation", (224, 224), (64, 64)),
    "fcos_bn": _FCOS("FCOS as TorchBench runs it, with batch norm in the head", code="fcos.build_bn"),
    "monodle": CatalogEntry("MonoDLE, a 3D detector, torchderby's implementation", (384, 1280), (64, 128)),
    **_pitfall("yolo_head", "a small YOLO whose decoder caches its grid and assigns to slices", (640, 640), (64, 64)),
    **_pitfall("yolo_head_fixed", "yolo_head with a fresh grid and no assignment", (640, 640), (64, 64)),
    **_pitfall("fcos_padding", "a small backbone that breaks Dynamo's graph as FCOS did", (200, 300), (50, 70)),
    **_pitfall("fcos_padding_fixed", "fcos_padding with plain integers and a plain tuple", (200, 300), (50, 70)),
    **_pitfall("proxylessnas_view", "ProxylessNAS, traced, with view for flatten", (224, 224), (64, 64)),
}
SUITES: dict[str, tuple[str, ...]] = {
    "detection": ("fcos", "yolov7"),
    "classification": ("resnet50", "proxylessnas"),
    "all": ("fcos", "yolov7", "resnet50", "proxylessnas"),
}
# These suites are defined in files, since each of their models has its own settings.
SUITE_FILES = {
    name: Path(__file__).with_name(f"{name}.toml") for name in ("text", "generation", "training", "pitfalls", "gpu")
}
SUITES |= {
    name: tuple(dict.fromkeys(entry["model"] for entry in tomllib.loads(file.read_text(encoding="utf-8"))["models"]))
    for name, file in SUITE_FILES.items()
}
DEFAULT_MODEL = "proxylessnas"  # the model that runs when the user names none


def _function(model: str, name: str | None = None) -> Any:
    """Import the model's module and return its function `name`, by default the function that builds the model."""
    module, builder = (MODELS[model].code or f"{model}.build").rsplit(".", 1)
    return getattr(import_module(f"suites.{module}"), name or builder)


def batched_selection(name: str) -> Callable[..., Any] | None:
    """Return a detector's batched post-processing, for `fixed_size_nms.end_to_end`, or None if the model has none."""
    return _function(name, "batched_postprocess") if MODELS[name].takes_thresholds else None


def build(name: str, size: tuple[int, int] | None = None, **options: Any) -> Workload:
    """Build the named model, by default at its usual size. `options` are the other fields of `BuildOptions`."""
    if name not in MODELS:
        raise unknown("model", name, MODELS)
    workload: Workload = _function(name)(BuildOptions(size or MODELS[name].size, **options))
    return workload
