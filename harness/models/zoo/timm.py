"""Load a model from timm."""

import math
from functools import partial
from typing import Any

import timm

from harness.core.workload import Workload
from harness.data import imaging, weights
from harness.models import zoo
from harness.models.load_context import LoadContext


def _class_names(network: Any) -> list[str] | None:
    if names := network.pretrained_cfg.get("label_names"):
        return list(map(str, names))
    if (subset := timm.data.infer_imagenet_subset(network)) is None:
        return None
    info = timm.data.ImageNetInfo(subset)
    return [f"{info.label_name_to_description(synset)}, {synset}" for synset in info.label_names()]


def _preprocess(network: Any, size: imaging.Size) -> Any:
    """Return the network's preprocessing: `imaging.cropped` for a square RGB centre crop, or else timm's transform."""
    config = timm.data.resolve_model_data_config(network)
    if config["crop_mode"] != "center" or size[0] != size[1] or config["input_size"][0] != 3:
        return timm.data.create_transform(**config | {"input_size": (3, *size)})
    zoom = math.floor(size[0] / config["crop_pct"]) / size[0]
    normalisation: dict[str, Any] = {"mean": list(config["mean"]), "std": list(config["std"])}
    return partial(imaging.cropped, size=size, zoom=zoom, resample=config["interpolation"], **normalisation)


def load(context: LoadContext) -> Workload:
    name = context.spec.target
    size = context.spec.size
    classes = zoo.classes_asked(context)
    options: dict[str, Any] = {}
    if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        if not timm.is_model(name):
            raise zoo.unknown("timm", name, timm.list_models())
        try:
            pretrained_config = timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise zoo.unknown("timm", name, timm.list_pretrained()) from error
        if size and pretrained_config and pretrained_config.fixed_input_size:
            options["img_size"] = size

    def make(count: int | None) -> Any:
        return timm.create_model(name, context.pretrained, num_classes=count, **options).eval()

    if context.checkpoint:
        classes = weights.classes_in(context.checkpoint, make, classes)
    with zoo.fetching("its pretrained weights" if context.pretrained else "its configuration"):
        network = make(classes)
    if context.checkpoint:
        weights.load(network, context.checkpoint)
    size = size or tuple(timm.data.resolve_model_data_config(network)["input_size"][1:])
    preprocess = _preprocess(network, size)
    checkpoint_names = context.checkpoint.names if context.checkpoint else None
    names = weights.names_for(network.num_classes, checkpoint_names, _class_names(network))
    inputs = zoo.example(preprocess, context.batch, size)
    return Workload(module=network, inputs=inputs, preprocess=preprocess, names=names or None)
