"""MonoDLE (arXiv 2103.16237), a monocular 3D detector with DLA-34 and seven heads, using upstream's key names."""

from collections import OrderedDict
from collections.abc import Mapping
from functools import partial

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional

from harness.core.model_spec import ALL_OUTPUTS
from harness.core.workload import Workload
from harness.data import imaging, synthetic
from suites import weights
from suites.catalog import BuildOptions

SCALES = synthetic.WeightScales(
    seed=1, gains={r"\.tree\d\.conv2\.|\.project\.": 0.8, r"\.up_\d": 2.0}, bias_centres={r"^heatmap\.2\.": -2.0}
)

_HEADS = {"offset_2d": 2, "size_2d": 2, "depth": 2, "offset_3d": 2, "size_3d": 3, "heading": 24}
_STRIDE = 4
_PAD_TO = 32
_PEAKS = 50  # the maximum number of detections in an image
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


def _level(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Module:
    return nn.Sequential(_conv(inputs, outputs, kernel, stride), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def _unit(inputs: int, outputs: int, kernel: int) -> nn.Module:
    layers = OrderedDict(conv=_conv(inputs, outputs, kernel), bn=nn.BatchNorm2d(outputs), relu=nn.ReLU(inplace=True))
    return nn.Sequential(layers)


def _projection(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(_conv(inputs, outputs, 1), nn.BatchNorm2d(outputs))


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int = 1) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = _conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return functional.relu(self.bn2(self.conv2(self.bn1(self.conv1(x)).relu())) + skip)


class Pair(nn.Module):
    """Two residual blocks, whose outputs are concatenated with `extra` more channels and mixed by a convolution.

    A pair that changes the number of channels also halves the height and width.
    """

    def __init__(self, inputs: int, outputs: int, extra: int = 0) -> None:
        super().__init__()
        stride = 1 if inputs == outputs else 2
        self.tree1, self.tree2 = Block(inputs, outputs, stride), Block(outputs, outputs)
        self.root = _unit(2 * outputs + extra, outputs, 1)
        self.project = _projection(inputs, outputs) if inputs != outputs else None

    def forward(self, x: Tensor, *extras: Tensor) -> Tensor:
        first = self.tree1(x, x if self.project is None else self.project(functional.max_pool2d(x, 2)))
        joined: Tensor = self.root(torch.cat([self.tree2(first, first), first, *extras], dim=1))
        return joined


class TwoPairs(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.tree1, self.tree2 = Pair(inputs, outputs), Pair(outputs, outputs, inputs + outputs)
        self.project = _projection(inputs, outputs)  # This layer never runs, but checkpoints hold its weights.

    def forward(self, x: Tensor) -> Tensor:
        first = self.tree1(x)
        joined: Tensor = self.tree2(first, functional.max_pool2d(x, 2), first)
        return joined


class Backbone(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.base_layer, self.level0, self.level1 = _level(3, 16, 7), _level(16, 16, 3), _level(16, 32, 3, 2)
        self.level2, self.level3 = Pair(32, 64), TwoPairs(64, 128)
        self.level4, self.level5 = TwoPairs(128, 256), Pair(256, 512, 256)
        self.fc = nn.Conv2d(512, 1000, 1)  # This layer never runs, but checkpoints hold its weights.

    def forward(self, x: Tensor) -> list[Tensor]:
        level2 = self.level2(self.level1(self.level0(self.base_layer(x))))
        level3 = self.level3(level2)
        level4 = self.level4(level3)
        return [level2, level3, level4, self.level5(level4, functional.max_pool2d(level4, 2))]


class Merges(nn.Module):
    """Upsamples coarser feature maps and merges them into a fine map, step by step.

    It returns the fine map, followed by the result of each step.
    """

    def __init__(self, width: int, count: int) -> None:
        super().__init__()
        for step in range(1, count + 1):
            self.add_module(f"proj_{step}", _unit(2 * width, width, 3))
            self.add_module(f"up_{step}", nn.ConvTranspose2d(width, width, 4, 2, 1, groups=width, bias=False))
            self.add_module(f"node_{step}", _unit(2 * width, width, 3))

    def forward(self, fine: Tensor, *coarser: Tensor) -> list[Tensor]:
        merged = [fine]
        for step, coarse in enumerate(coarser, 1):
            project, enlarge, join = (getattr(self, f"{name}_{step}") for name in ("proj", "up", "node"))
            merged.append(join(torch.cat([merged[-1], enlarge(project(coarse))], dim=1)))
        return merged


class MonoDLE(nn.Module):
    """Takes normalised RGB images, and returns each head's raw map at a quarter of the padded input size."""

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.backbone = Backbone()
        self.neck = nn.ModuleDict({f"ida_{group}": Merges(256 >> group, group + 1) for group in range(3)})
        for name, width in {"heatmap": classes, **_HEADS}.items():
            self.add_module(name, nn.Sequential(nn.Conv2d(64, 256, 3, padding=1), nn.ReLU(), nn.Conv2d(256, width, 1)))

    def forward(self, pictures: Tensor) -> dict[str, Tensor]:
        pad_bottom, pad_right = (-side % _PAD_TO for side in pictures.shape[2:])
        if pad_bottom or pad_right:
            pictures = functional.pad(pictures, (0, pad_right, 0, pad_bottom))
        *finer, coarsest = self.backbone(pictures)
        merged = [coarsest]
        for merges, fine in zip(self.neck.values(), reversed(finer), strict=True):
            merged = merges(fine, *merged)
        return {name: getattr(self, name)(merged[-1]) for name in ("heatmap", *_HEADS)}


def postprocess(output: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    """Return the 2D boxes of the highest peaks in each image's heatmap.

    Placing the boxes in 3D needs the camera's matrix, and is left to the caller.
    """
    heat = output["heatmap"].sigmoid().clamp(1e-4, 1 - 1e-4)
    peaks = torch.where(heat == functional.max_pool2d(heat, 3, 1, 1), heat, 0)
    results = []
    for index, values in enumerate(peaks):
        best, places = values.flatten().topk(min(_PEAKS, values.numel()))
        labels, rows, columns = torch.unravel_index(places[best >= 0.2], values.shape)
        offset, size, depth = (output[name][index, :, rows, columns].T for name in ("offset_2d", "size_2d", "depth"))
        centres = torch.stack([columns, rows], dim=1) + offset
        boxes = _STRIDE * torch.cat([centres - size / 2, centres + size / 2], dim=1)
        results.append({"boxes": boxes, "scores": best[best >= 0.2] * (-depth[:, 1]).exp(), "labels": labels})
    return results


def _warped(image: Image.Image, size: imaging.Size) -> tuple[Tensor, imaging.Frame]:
    """Scale the image to the input's width, centre it on black, and normalise it. Return the tensor and its frame."""
    scale = image.width / size[1]
    top = (size[0] - image.height / scale) / 2
    warp = (scale, 0, 0, 0, scale, -top * scale)
    canvas = image.transform(size[::-1], Image.Transform.AFFINE, warp, Image.Resampling.BILINEAR)
    return imaging.stretched(canvas, size, _MEAN, _STD), (0, top, size[1], size[0] - top)


def build(options: BuildOptions) -> Workload:
    names = weights.names(MonoDLE, options, lambda: ["Pedestrian", "Car", "Cyclist"])
    return Workload(
        module=weights.filled(MonoDLE, len(names), options, SCALES),
        inputs=(synthetic.imagenet_images(SCALES.seed, options.batch, options.size),),
        preprocess=partial(_warped, size=options.size),
        postprocess=postprocess,
        names=names,
        outputs=[ALL_OUTPUTS],  # The postprocess gives 2-D boxes, but the 3-D heads are what the model is for.
    )
