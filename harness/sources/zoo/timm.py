"""timm's models."""

import math
from functools import partial
from typing import Any

import timm

from harness.core.workload import Workload
from harness.data import pictures, weights
from harness.sources.request import Request
from harness.sources.zoo import common


def _names(network: Any) -> list[str] | None:
    if names := network.pretrained_cfg.get("label_names"):
        return list(map(str, names))
    if (subset := timm.data.infer_imagenet_subset(network)) is None:
        return None
    info = timm.data.ImageNetInfo(subset)
    return [f"{info.label_name_to_description(synset)}, {synset}" for synset in info.label_names()]


def _preprocess(network: Any, size: pictures.Size) -> Any:
    config = timm.data.resolve_model_data_config(network)
    if config["crop_mode"] != "center" or size[0] != size[1] or config["input_size"][0] != 3:
        return timm.data.create_transform(**config | {"input_size": (3, *size)})
    zoom = math.floor(size[0] / config["crop_pct"]) / size[0]
    scale: dict[str, Any] = {"mean": list(config["mean"]), "std": list(config["std"])}
    return partial(pictures.cropped, size=size, zoom=zoom, resample=config["interpolation"], **scale)


def load(request: Request) -> Workload:
    name, size, classes = request.spec.target, request.spec.size, common.classes_asked(request)
    options: dict[str, Any] = {}
    if not name.startswith(("hf-hub:", "hf_hub:", "local-dir:")):
        if not timm.is_model(name):
            raise common.unknown("timm", name, timm.list_models())
        try:
            usual = timm.get_pretrained_cfg(name)
        except RuntimeError as error:
            raise common.unknown("timm", name, timm.list_pretrained()) from error
        if size and usual and usual.fixed_input_size:
            options["img_size"] = size

    def make(count: int | None) -> Any:
        return timm.create_model(name, request.pretrained, num_classes=count, **options).eval()

    if request.checkpoint:
        classes = weights.classes_in(request.checkpoint, make, classes)
    with common.fetching("its pretrained weights" if request.pretrained else "its description"):
        network = make(classes)
    if request.checkpoint:
        weights.load(network, request.checkpoint)
    size = size or tuple(timm.data.resolve_model_data_config(network)["input_size"][1:])
    preprocess = _preprocess(network, size)
    own = request.checkpoint.names if request.checkpoint else None
    names = weights.names_for(network.num_classes, own, _names(network))
    inputs = common.example(preprocess, request.batch, size)
    return Workload(module=network, inputs=inputs, preprocess=preprocess, names=names or None)
