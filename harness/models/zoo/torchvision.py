"""torchvision's models. Its detectors are wrapped to take a batch of pictures that have their final size."""

from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models
from torchvision.models import detection

from harness.core import private_api
from harness.core.errors import BadInput
from harness.core.tensors import detections
from harness.core.tensors.thresholds import Thresholds
from harness.core.workload import Workload
from harness.data import imaging, weights
from harness.models import zoo
from harness.models.load_context import LoadContext

_FRAMES = 16
_FLOW_SIZE = (256, 384)
_THRESHOLD_ATTRIBUTES = {"score": "score_thresh", "iou": "nms_thresh", "max_boxes": "detections_per_img"}


class OneStage(nn.Module):
    """A one-stage detector up to every anchor's box and scores. The backends share its thresholds and NMS."""

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Tensor) -> dict[str, Tensor]:
        network = self.network
        images = network.transform(list(batch))[0]
        features = list(network.backbone(images.tensors).values())
        head, anchors = network.head(features), network.anchor_generator(images, features)
        decode = getattr(network.box_coder, "decode_single", None) or network.box_coder.decode
        boxes = torch.stack([decode(*pair) for pair in zip(head["bbox_regression"], anchors, strict=True)])
        if isinstance(network, detection.ssd.SSD):
            return {"boxes": boxes, "scores": head["cls_logits"].softmax(-1)}
        scores = head["cls_logits"].sigmoid()
        if "bbox_ctrness" in head:
            scores = (scores * head["bbox_ctrness"].sigmoid()).sqrt()
        return {"boxes": boxes, "scores": scores}


class TwoStage(nn.Module):
    """A whole two-stage detector, since its second stage works on what NMS leaves. Masks are not resized or pasted."""

    exports_by_tracing = True  # its ONNX file comes from the older, tracing exporter

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Tensor) -> list[dict[str, Tensor]]:
        images = self.network.transform(list(batch))[0]
        features = self.network.backbone(images.tensors)
        proposals = self.network.rpn(images, features)[0]
        return list(self.network.roi_heads(features, proposals, images.image_sizes)[0])


@torch.no_grad()
def _levels(network: Any, batch: Tensor) -> list[int]:
    """How many anchors each feature level has."""
    features = network.backbone(network.transform(list(batch[:1]))[0].tensors).values()
    anchors = network.anchor_generator.num_anchors_per_location()
    return [count * level.shape[2] * level.shape[3] for count, level in zip(anchors, features, strict=True)]


def _detector_preprocess(context: LoadContext, transform: Any) -> tuple[partial[Any], imaging.Size]:
    """The preprocess and the input size. It resizes as the network would, and turns the network's own resizing off."""
    size = context.spec.size
    if transform.fixed_size:
        if size not in (None, fixed := tuple(transform.fixed_size)[::-1]):
            raise BadInput("it takes pictures of {}x{} only, so --size cannot be set".format(*fixed))
        return partial(imaging.stretched, size=fixed, antialias=False), fixed
    short, long = transform.min_size[-1], transform.max_size
    size = zoo.free_size(context, (short, short * 3 // 2))
    transform.min_size, transform.max_size = (min(size),), max(size)
    fit = {"short": short, "long": long, "fill": list(transform.image_mean), "unit": 255.0, "antialias": False}
    return partial(imaging.padded, size=size, **fit), size


def _detector(context: LoadContext, network: Any, names: list[str] | None) -> Workload:
    preprocess, size = _detector_preprocess(context, network.transform)
    inputs, thresholds = zoo.example(preprocess, context.batch, size), context.take(*_THRESHOLD_ATTRIBUTES)
    made = partial(Workload, inputs=inputs, preprocess=preprocess, names=names)
    if hasattr(network, "roi_heads"):
        for option, value in thresholds.items():
            setattr(network.roi_heads, _THRESHOLD_ATTRIBUTES[option], value)
        context.remarks.append("Its times include NMS, and its ONNX file comes from the tracing exporter.")
        return made(module=TwoStage(network).eval(), postprocess=detections.as_found)
    levels = None if isinstance(network, detection.ssd.SSD) else _levels(network, inputs[0])
    thresholds = {
        option: getattr(network, attribute) for option, attribute in _THRESHOLD_ATTRIBUTES.items()
    } | thresholds
    postprocess = partial(
        detections.from_dense, size=size, levels=levels, candidates=network.topk_candidates, **thresholds
    )
    return made(module=OneStage(network).eval(), postprocess=postprocess)


def _is_in(package: ModuleType, name: str) -> bool:
    return name.lower() in models.list_models(package)


def _untrained(name: str, trained: Any, classes: int | None = None, **options: Any) -> Any:
    if classes is None:
        with private_api.torchvision_without_download():
            return models.get_model(name, weights=trained)
    if _is_in(detection, name) or _is_in(models.segmentation, name):
        options["weights_backbone"] = None
    return models.get_model(name, weights=None, num_classes=classes, **options)


def _from_checkpoint(context: LoadContext, name: str, trained: Any, asked: int | None) -> tuple[Any, int | None]:
    checkpoint = context.checkpoint
    assert checkpoint is not None
    options = {"aux_loss": True} if any("aux_classifier." in key for key in checkpoint.all_keys()) else {}
    classes = None
    if "categories" in trained.meta:
        classes = weights.classes_in(checkpoint, partial(_untrained, name, trained, **options), asked)
    if classes in (None, len(trained.meta.get("categories", ()))):
        with suppress(BadInput):  # the usual classes on a network that was made without trained weights
            network = _untrained(name, trained)
            weights.load(network, checkpoint)
            return network, classes
    network = _untrained(name, trained, classes, **options)
    weights.load(network, checkpoint)
    return network, classes


def _network(context: LoadContext, name: str, trained: Any) -> tuple[Any, list[str] | None]:
    known, classes = trained.meta.get("categories"), zoo.classes_asked(context)
    if context.pretrained:
        with zoo.fetching("its pretrained weights"):
            network = models.get_model(name, weights=trained, progress=False)
    elif context.checkpoint:
        network, classes = _from_checkpoint(context, name, trained, classes)
    else:
        network = _untrained(name, trained, classes)
    own = context.checkpoint.names if context.checkpoint else None
    names = weights.names_for(classes or len(known), own, known) if known else None
    return network.eval(), names


def _find(target: str) -> tuple[str, Any]:
    """The model's name and its `WeightsEnum` member, from `NAME` or `NAME.WEIGHTS`."""
    name, _, variant = target.partition(".")
    known = [one for one in models.list_models() if not one.startswith("quantized_")]
    if name.lower() not in known:
        raise zoo.unknown("torchvision", name, known)
    variants = models.get_model_weights(name).__members__
    if (variant := variant.upper() or "DEFAULT") not in variants:
        raise BadInput(f"{name} has no weights {variant!r}, only {', '.join(variants)}")
    return name, variants[variant]


def evaluation(_: Workload) -> Thresholds:
    """torchvision scores its detectors at their default thresholds."""
    return {}


def load(context: LoadContext) -> Workload:
    name, trained = _find(context.spec.target)
    network, names = _network(context, name, trained)
    steps, size = trained.transforms(), context.spec.size
    if _is_in(detection, name):
        return _detector(context, network, names)
    if _is_in(models.optical_flow, name):
        size = zoo.free_size(context, _FLOW_SIZE)
        (frame,) = zoo.example(
            partial(imaging.stretched, size=size, mean=[0.5] * 3, std=[0.5] * 3), context.batch, size
        )
        return Workload(module=network, inputs=(frame, frame.roll((2, 3), (2, 3))))
    scale: dict[str, Any] = {"mean": list(steps.mean), "std": list(steps.std)}
    if _is_in(models.segmentation, name):
        size = zoo.free_size(context, (steps.resize_size[0],) * 2)
        preprocess = partial(imaging.stretched, size=size, **scale)
    else:
        size, zoom = size or (steps.crop_size[0], steps.crop_size[-1]), steps.resize_size[0] / steps.crop_size[0]
        preprocess = partial(imaging.cropped, size=size, zoom=zoom, resample=steps.interpolation.value, **scale)
    if _is_in(models.video, name):
        (frames,) = zoo.example(preprocess, context.batch * _FRAMES, size)
        return Workload(module=network, inputs=(frames.unflatten(0, (-1, _FRAMES)).transpose(1, 2).contiguous(),))
    return Workload(
        module=network, inputs=zoo.example(preprocess, context.batch, size), preprocess=preprocess, names=names
    )
