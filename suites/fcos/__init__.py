"""FCOS with ResNet-50 and FPN (arXiv 2006.09214): our implementation of detectron2's model, with its key names."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.core.tensors import detections, fixed_size_nms
from harness.core.workload import Workload
from harness.data import imaging, synthetic
from suites import weights
from suites.catalog import BuildOptions
from suites.fcos.steps import CANDIDATES_PER_LEVEL, PAD_TO, STRIDES, cells_per_level, postprocess

SCALES = synthetic.WeightScales(
    seed=9,
    gains={
        r"stem\.conv1\.": 0.02,
        r"\.conv3\.": 0.4,
        r"shortcut|fpn_|ctrness": 1.0,
        r"bbox_pred": 2.5,
        r"^head\.|top_block": 1.6,
    },
    # The score bias sends a few hundred candidates into NMS at full size, as a photograph does.
    bias_centres={"cls_score": -5.75, "bbox_pred": 3.0},
    zero_sum=r"^head\.|fpn_|top_block",
)
SCALES_BN = replace(SCALES, seed=6)

_MEAN_BGR = (103.530, 116.280, 123.675)


class FrozenNorm(nn.Module):
    """Batch norm whose statistics, scale and shift are all fixed buffers."""

    weight: Tensor
    bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, width: int) -> None:
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.empty(width))

    def forward(self, x: Tensor) -> Tensor:
        return functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias, eps=1e-5)


class NormedConv(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int = 1) -> None:
        super().__init__(inputs, outputs, kernel, stride, kernel // 2, bias=False)
        self.norm = FrozenNorm(outputs)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.norm(super().forward(x))
        return y


class Bottleneck(nn.Module):
    """A ResNet bottleneck block. Unlike torchvision's, it has its stride on the first 1×1 convolution."""

    def __init__(self, inputs: int, inner: int, stride: int) -> None:
        super().__init__()
        self.shortcut = NormedConv(inputs, 4 * inner, 1, stride) if inputs != 4 * inner else nn.Identity()
        self.conv1 = NormedConv(inputs, inner, 1, stride)
        self.conv2 = NormedConv(inner, inner, 3)
        self.conv3 = NormedConv(inner, 4 * inner, 1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv3(self.conv2(self.conv1(x).relu_()).relu_())
        return y.add_(self.shortcut(x)).relu_()


def _stage(inputs: int, inner: int, blocks: int, stride: int) -> nn.Module:
    return nn.Sequential(
        Bottleneck(inputs, inner, stride), *(Bottleneck(4 * inner, inner, 1) for _ in range(1, blocks))
    )


def _conv3(outputs: int = 256, stride: int = 1) -> nn.Module:
    return nn.Conv2d(256, outputs, 3, stride, 1)


class Pyramid(nn.Module):
    """ResNet-50 with a feature pyramid, which returns the five levels P3 to P7."""

    def __init__(self) -> None:
        super().__init__()
        self.fpn_lateral3, self.fpn_output3 = nn.Conv2d(512, 256, 1), _conv3()
        self.fpn_lateral4, self.fpn_output4 = nn.Conv2d(1024, 256, 1), _conv3()
        self.fpn_lateral5, self.fpn_output5 = nn.Conv2d(2048, 256, 1), _conv3()
        self.top_block = nn.ModuleDict({"p6": _conv3(stride=2), "p7": _conv3(stride=2)})
        stem = OrderedDict(conv1=NormedConv(3, 64, 7, 2), relu=nn.ReLU(inplace=True), pool=nn.MaxPool2d(3, 2, 1))
        self.bottom_up = nn.ModuleDict(
            {
                "stem": nn.Sequential(stem),
                "res2": _stage(64, 64, 3, 1),
                "res3": _stage(256, 128, 4, 2),
                "res4": _stage(512, 256, 6, 2),
                "res5": _stage(1024, 512, 3, 2),
            }
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        body = self.bottom_up
        res3 = body["res3"](body["res2"](body["stem"](x)))
        res4 = body["res4"](res3)
        top5 = self.fpn_lateral5(body["res5"](res4))
        top4 = self.fpn_lateral4(res4) + functional.interpolate(top5, scale_factor=2.0)
        top3 = self.fpn_lateral3(res3) + functional.interpolate(top4, scale_factor=2.0)
        p5 = self.fpn_output5(top5)
        p6 = self.top_block["p6"](p5)
        return [self.fpn_output3(top3), self.fpn_output4(top4), p5, p6, self.top_block["p7"](p6.relu())]


class LevelNorm(nn.Module):
    """Batch norm with separate statistics for each pyramid level, and a scale and shift that all levels share."""

    def __init__(self) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.empty(256)), nn.Parameter(torch.empty(256))
        for level in range(len(STRIDES)):
            self.add_module(str(level), nn.BatchNorm2d(256, affine=False))

    def forward(self, x: Tensor, level: int) -> Tensor:
        norm = getattr(self, str(level))
        return functional.batch_norm(x, norm.running_mean, norm.running_var, self.weight, self.bias, eps=norm.eps)


class Tower(nn.Sequential):
    def __init__(self, batch_norm: bool) -> None:
        norm = LevelNorm if batch_norm else partial(nn.GroupNorm, 32, 256)
        super().__init__(*(layer for _ in range(4) for layer in (_conv3(), norm(), nn.ReLU(True))))

    def forward(self, x: Tensor, level: int = 0) -> Tensor:
        for layer in self:
            x = layer(x, level) if isinstance(layer, LevelNorm) else layer(x)
        return x


class Head(nn.Module):
    """Predicts decoded boxes and class scores from a pyramid level's features, with a row for each cell."""

    def __init__(self, classes: int, batch_norm: bool) -> None:
        super().__init__()
        self.cls_subnet, self.bbox_subnet = Tower(batch_norm), Tower(batch_norm)
        self.cls_score, self.bbox_pred, self.ctrness = _conv3(classes), _conv3(4), _conv3(1)

    def forward(self, features: Tensor, level: int) -> tuple[Tensor, Tensor]:
        box_features = self.bbox_subnet(features, level)
        class_features = self.cls_subnet(features, level)
        logits, distances, centreness = (
            output.permute(0, 2, 3, 1).flatten(1, 2)
            for output in (self.cls_score(class_features), self.bbox_pred(box_features), self.ctrness(box_features))
        )
        centres = detections.cells(features).flatten(0, 1) + 0.5
        distances = distances.relu()
        boxes = torch.cat([centres - distances[..., :2], centres + distances[..., 2:]], dim=-1) * STRIDES[level]
        return boxes, (logits.sigmoid() * centreness.sigmoid()).sqrt()


class FCOS(nn.Module):
    """The detector without its thresholds and NMS. It takes BGR images with values from 0 to 255.

    It returns `boxes` of shape (N, cells, 4), `scores` of shape (N, cells, classes), and the images' height and width
    as `size`.
    """

    mean: Tensor

    def __init__(self, classes: int, batch_norm: bool = False) -> None:
        super().__init__()
        self.backbone = Pyramid()
        self.head = Head(classes, batch_norm)
        self.register_buffer("mean", torch.tensor(_MEAN_BGR, device="cpu").view(3, 1, 1), persistent=False)

    def forward(self, pictures: Tensor) -> dict[str, Tensor]:
        height, width = pictures.shape[2:]
        padded = functional.pad(pictures - self.mean, (0, -width % PAD_TO, 0, -height % PAD_TO))
        levels = [self.head(features, level) for level, features in enumerate(self.backbone(padded))]
        return {
            "boxes": torch.cat([boxes for boxes, _ in levels], dim=1),
            "scores": torch.cat([scores for _, scores in levels], dim=1),
            "size": torch.tensor([height, width], device=pictures.device),
        }


def batched_postprocess(
    output: Mapping[str, Tensor], images: Tensor, score: float, iou: float, max_boxes: int
) -> fixed_size_nms.Fixed:
    """Select boxes as `postprocess` does, but for a whole batch and with fixed shapes, so that compilers accept it."""
    candidates = fixed_size_nms.best_by_level(
        output["scores"], cells_per_level(*images.shape[2:]), CANDIDATES_PER_LEVEL
    )
    boxes, scores, labels = fixed_size_nms.suppressed(output["boxes"], candidates, score, iou, max_boxes)
    boxes = boxes.clamp(min=0).minimum(output["size"].flip(0).repeat(2).to(boxes.dtype))
    visible = (boxes[..., 2] > boxes[..., 0]) & (boxes[..., 3] > boxes[..., 1])
    return fixed_size_nms.packed(boxes, torch.where(visible, scores, fixed_size_nms.ABSENT), labels, max_boxes)


def _is_same_constant(key: str, value: Tensor) -> bool:
    """Return whether the tensor is a pixel mean or deviation equal to ours.

    Older releases of detectron2 saved these.
    """
    constant = {"pixel_mean": _MEAN_BGR, "pixel_std": (1.0, 1.0, 1.0)}.get(key)
    return constant is not None and value.numel() == 3 and value.flatten().float().allclose(torch.tensor(constant))


def build(options: BuildOptions, batch_norm: bool = False) -> Workload:
    make = partial(FCOS, batch_norm=batch_norm)
    scales = SCALES_BN if batch_norm else SCALES
    names = weights.names(make, options, weights.coco)
    return Workload(
        module=weights.filled(make, len(names), options, scales, ignore=_is_same_constant),
        inputs=(synthetic.images(scales.seed, options.batch, options.size).float(),),
        preprocess=partial(imaging.padded, size=options.size, short=800, long=1333, fill=_MEAN_BGR, bgr=True),
        postprocess=partial(postprocess, **options.thresholds),
        names=names,
    )


build_bn = partial(build, batch_norm=True)
