"""Load a model from torchvision. A detector is wrapped to take a batch of images that already have their final size."""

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

_FRAMES = 16  # the number of frames in a video model's example clip
_FLOW_SIZE = (256, 384)  # the default height and width of an optical flow model's frames
_THRESHOLD_ATTRIBUTES = {"score": "score_thresh", "iou": "nms_thresh", "max_boxes": "detections_per_img"}


class OneStage(nn.Module):
    """Runs a one-stage detector as far as the box and scores of every anchor.

    Thresholds and NMS are left to the workload's postprocess, which all backends share.
    """

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Tensor) -> dict[str, Tensor]:
        network = self.network
        images = network.transform(list(batch))[0]
        features = list(network.backbone(images.tensors).values())
        head = network.head(features)
        anchors = network.anchor_generator(images, features)
        decode = getattr(network.box_coder, "decode_single", None) or network.box_coder.decode
        boxes = torch.stack([decode(*pair) for pair in zip(head["bbox_regression"], anchors, strict=True)])
        if isinstance(network, detection.ssd.SSD):
            return {"boxes": boxes, "scores": head["cls_logits"].softmax(-1)}
        scores = head["cls_logits"].sigmoid()
        if "bbox_ctrness" in head:
            scores = (scores * head["bbox_ctrness"].sigmoid()).sqrt()
        return {"boxes": boxes, "scores": scores}


class TwoStage(nn.Module):
    """Runs a two-stage detector including NMS, because the second stage works on the proposals that NMS keeps.

    Masks are not resized or pasted into the image.
    """

    exports_by_tracing = True  # `torch.export` rejects these models, so the ONNX file comes from the tracing exporter.

    def __init__(self, network: Any) -> None:
        super().__init__()
        self.network = network

    def forward(self, batch: Tensor) -> list[dict[str, Tensor]]:
        images = self.network.transform(list(batch))[0]
        features = self.network.backbone(images.tensors)
        proposals = self.network.rpn(images, features)[0]
        return list(self.network.roi_heads(features, proposals, images.image_sizes)[0])


@torch.no_grad()
def _anchors_per_level(network: Any, batch: Tensor) -> list[int]:
    """Return the number of anchors in each level of the feature pyramid."""
    features = network.backbone(network.transform(list(batch[:1]))[0].tensors).values()
    anchors = network.anchor_generator.num_anchors_per_location()
    return [count * level.shape[2] * level.shape[3] for count, level in zip(anchors, features, strict=True)]


def _detector_preprocess(context: LoadContext, transform: Any) -> tuple[partial[Any], imaging.Size]:
    """Return a detector's preprocess function and its input size.

    The function resizes an image as the network would, so `transform` is changed in place to leave the size alone.
    """
    size = context.spec.size
    if transform.fixed_size:
        if size not in (None, fixed := tuple(transform.fixed_size)[::-1]):
            raise BadInput("it takes only images of {}x{}, so --size cannot be set".format(*fixed))
        return partial(imaging.stretched, size=fixed, antialias=False), fixed
    short, long = transform.min_size[-1], transform.max_size
    size = zoo.free_size(context, (short, short * 3 // 2))
    transform.min_size, transform.max_size = (min(size),), max(size)
    image_options = {
        "short": short,
        "long": long,
        "fill": list(transform.image_mean),
        "unit": 255.0,
        "antialias": False,
    }
    return partial(imaging.padded, size=size, **image_options), size


def _detector(context: LoadContext, network: Any, names: list[str] | None) -> Workload:
    preprocess, size = _detector_preprocess(context, network.transform)
    inputs = zoo.example(preprocess, context.batch, size)
    thresholds = context.take(*_THRESHOLD_ATTRIBUTES)
    make_workload = partial(Workload, inputs=inputs, preprocess=preprocess, names=names)
    if hasattr(network, "roi_heads"):
        for option, value in thresholds.items():
            setattr(network.roi_heads, _THRESHOLD_ATTRIBUTES[option], value)
        context.remarks.append("Its times include NMS, and its ONNX file comes from the tracing exporter.")
        return make_workload(module=TwoStage(network).eval(), postprocess=detections.as_found)
    levels = None if isinstance(network, detection.ssd.SSD) else _anchors_per_level(network, inputs[0])
    thresholds = {
        option: getattr(network, attribute) for option, attribute in _THRESHOLD_ATTRIBUTES.items()
    } | thresholds
    postprocess = partial(
        detections.from_dense, size=size, levels=levels, candidates=network.topk_candidates, **thresholds
    )
    return make_workload(module=OneStage(network).eval(), postprocess=postprocess)


def _is_in(package: ModuleType, name: str) -> bool:
    return name.lower() in models.list_models(package)


def _untrained(name: str, trained: Any, classes: int | None = None, **options: Any) -> Any:
    """Build the model without downloading weights.

    Without `classes`, the model has the architecture of the `trained` weights, which can differ from the default.
    """
    if classes is None:
        with private_api.torchvision_without_download():
            return models.get_model(name, weights=trained)
    if _is_in(detection, name) or _is_in(models.segmentation, name):
        options["weights_backbone"] = None
    return models.get_model(name, weights=None, num_classes=classes, **options)


def _from_checkpoint(
    context: LoadContext, name: str, trained: Any, requested_classes: int | None
) -> tuple[Any, int | None]:
    """Return the network with the user's checkpoint loaded, and its number of classes if it has classes."""
    checkpoint = context.checkpoint
    assert checkpoint is not None
    options = {"aux_loss": True} if any("aux_classifier." in key for key in checkpoint.all_keys()) else {}
    classes = None
    if "categories" in trained.meta:
        classes = weights.classes_in(checkpoint, partial(_untrained, name, trained, **options), requested_classes)
    if classes in (None, len(trained.meta.get("categories", ()))):
        # Try the pretrained architecture first. A checkpoint that was trained from scratch may not fit it, even though
        # it has the same classes.
        with suppress(BadInput):
            network = _untrained(name, trained)
            weights.load(network, checkpoint)
            return network, classes
    network = _untrained(name, trained, classes, **options)
    weights.load(network, checkpoint)
    return network, classes


def _network(context: LoadContext, name: str, trained: Any) -> tuple[Any, list[str] | None]:
    """Return the network with the weights that the options ask for, and the names of its classes."""
    pretrained_names = trained.meta.get("categories")
    classes = zoo.classes_asked(context)
    if context.pretrained:
        with zoo.fetching("its pretrained weights"):
            network = models.get_model(name, weights=trained, progress=False)
    elif context.checkpoint:
        network, classes = _from_checkpoint(context, name, trained, classes)
    else:
        network = _untrained(name, trained, classes)
    checkpoint_names = context.checkpoint.names if context.checkpoint else None
    names = (
        weights.names_for(classes or len(pretrained_names), checkpoint_names, pretrained_names)
        if pretrained_names
        else None
    )
    return network.eval(), names


def _find(target: str) -> tuple[str, Any]:
    """Return the model's name and its `WeightsEnum` member, from `NAME` or `NAME.WEIGHTS`."""
    name, _, variant = target.partition(".")
    model_names = [listed for listed in models.list_models() if not listed.startswith("quantized_")]
    if name.lower() not in model_names:
        raise zoo.unknown("torchvision", name, model_names)
    variants = models.get_model_weights(name).__members__
    if (variant := variant.upper() or "DEFAULT") not in variants:
        raise BadInput(f"{name} has no weights {variant!r}, only {', '.join(variants)}")
    return name, variants[variant]


def evaluation(_: Workload) -> Thresholds:
    """Return no changes, since torchvision scores its detectors at their default thresholds."""
    return {}


def load(context: LoadContext) -> Workload:
    name, trained = _find(context.spec.target)
    network, names = _network(context, name, trained)
    transforms = trained.transforms()
    size = context.spec.size
    if _is_in(detection, name):
        return _detector(context, network, names)
    if _is_in(models.optical_flow, name):
        size = zoo.free_size(context, _FLOW_SIZE)
        (frame,) = zoo.example(
            partial(imaging.stretched, size=size, mean=[0.5] * 3, std=[0.5] * 3), context.batch, size
        )
        return Workload(module=network, inputs=(frame, frame.roll((2, 3), (2, 3))))
    normalisation: dict[str, Any] = {"mean": list(transforms.mean), "std": list(transforms.std)}
    if _is_in(models.segmentation, name):
        size = zoo.free_size(context, (transforms.resize_size[0],) * 2)
        preprocess = partial(imaging.stretched, size=size, **normalisation)
    else:
        size = size or (transforms.crop_size[0], transforms.crop_size[-1])
        zoom = transforms.resize_size[0] / transforms.crop_size[0]
        preprocess = partial(
            imaging.cropped, size=size, zoom=zoom, resample=transforms.interpolation.value, **normalisation
        )
    if _is_in(models.video, name):
        (frames,) = zoo.example(preprocess, context.batch * _FRAMES, size)
        return Workload(module=network, inputs=(frames.unflatten(0, (-1, _FRAMES)).transpose(1, 2).contiguous(),))
    return Workload(
        module=network, inputs=zoo.example(preprocess, context.batch, size), preprocess=preprocess, names=names
    )
