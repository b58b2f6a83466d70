"""Small models that reproduce public bug reports. Most have a corrected form too. The manual describes each model."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.core.errors import BadInput
from harness.core.tensors import detections
from harness.core.workload import Workload
from harness.data import synthetic
from suites import proxylessnas, weights
from suites.catalog import BuildOptions

SCALES = synthetic.WeightScales(seed=5, gains={})
_STRIDE = 8


def _stem(*widths: int) -> list[nn.Module]:
    pairs = zip((3, *widths), widths, strict=False)
    return [nn.Sequential(nn.Conv2d(inputs, outputs, 3, 2, 1), nn.SiLU()) for inputs, outputs in pairs]


class BakedDecoder(nn.Module):
    """A YOLO box decoder with two pitfalls.

    It caches the grid of its last call, which a trace records as a constant, and it assigns to slices in place.
    """

    grid: Tensor | None = None

    def forward(self, raw: Tensor) -> Tensor:
        if self.grid is None or self.grid.shape[:2] != raw.shape[2:]:
            self.grid = detections.cells(raw)
        values = raw.permute(0, 2, 3, 1).sigmoid()
        values[..., 0:2] = (2 * values[..., 0:2] - 0.5 + self.grid) * _STRIDE
        values[..., 2:4] = (2 * values[..., 2:4]).square() * 4 * _STRIDE
        return values.flatten(1, 2)


class FreshDecoder(nn.Module):
    """The corrected decoder, which computes its grid on every call and assigns to no slice."""

    def forward(self, raw: Tensor) -> Tensor:
        values = raw.sigmoid()
        ones = torch.ones_like(values[:, :1])
        grid = torch.cat([ones.cumsum(3), ones.cumsum(2)], dim=1) - 1
        centres, sizes = (2 * values[:, :2] - 0.5 + grid) * _STRIDE, (2 * values[:, 2:4]).square() * 4 * _STRIDE
        return torch.cat([centres, sizes, values[:, 4:]], dim=1).flatten(2).transpose(1, 2)


class YoloHead(nn.Module):
    exports_by_tracing = True  # The ONNX file comes from the older, tracing exporter.

    def __init__(self, classes: int, fixed: bool) -> None:
        super().__init__()
        self.stem = nn.Sequential(*_stem(8, 16, 32))
        self.predict = nn.Conv2d(32, 5 + classes, 1)
        self.decode = FreshDecoder() if fixed else BakedDecoder()

    def forward(self, pictures: Tensor) -> Tensor:
        rows: Tensor = self.decode(self.predict(self.stem(pictures)))
        return rows


class ConfigList(Sequence[str]):
    """Imitates a config library's list. Dynamo is told to skip its membership test, which breaks the graph."""

    def __init__(self, *items: str) -> None:
        self._items = items

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __len__(self) -> int:
        return len(self._items)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __contains__(self, item: object) -> bool:
        return item in self._items


class Stage(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.relu(self.conv(x))


class PaddedBackbone(nn.Module):
    """A backbone that breaks Dynamo's graph twice, unless it is `fixed`.

    It computes its padding in a tensor, and it looks names up in a `ConfigList`.
    """

    def __init__(self, classes: int, fixed: bool) -> None:
        super().__init__()
        self.stages = nn.ModuleDict({"stem": Stage(3, 16), "res2": Stage(16, classes)})
        self.output_names = ("stem", "res2") if fixed else ConfigList("stem", "res2")
        self.fixed = fixed

    def padded(self, images: Tensor) -> Tensor:
        sides = images.shape[2:]
        pad_bottom, pad_right = (-side % 32 for side in sides) if self.fixed else map(int, -torch.tensor(sides) % 32)
        return functional.pad(images, (0, pad_right, 0, pad_bottom))

    def features(self, x: Tensor) -> dict[str, Tensor]:
        outputs = {}
        for name, stage in self.stages.items():
            x = stage(x)
            if name in self.output_names:
                outputs[name] = x
        return outputs

    def forward(self, pictures: Tensor) -> dict[str, Tensor]:
        return self.features(self.padded(pictures))


class ViewedProxylessNAS(proxylessnas.ProxylessNAS):
    """ProxylessNAS that flattens with `view(size(0), -1)`, which is exported as a computation on shapes."""

    exports_by_tracing = True  # The ONNX file comes from the older, tracing exporter.

    def forward(self, pictures: Tensor) -> Tensor:
        features = self.feature_mix_layer(self.blocks(self.first_conv(pictures)))
        pooled = functional.adaptive_avg_pool2d(features, 1)
        logits: Tensor = self.classifier(pooled.view(pooled.size(0), -1))
        return logits


def _build_small(make: Callable[..., nn.Module], options: BuildOptions, fixed: bool) -> Workload:
    if options.weights:
        raise BadInput("it only shows a pitfall, and takes no weights")
    module = weights.filled(partial(make, fixed=fixed), options.classes or 13, options, SCALES)
    example = synthetic.imagenet_images(SCALES.seed, options.batch, options.size)
    with torch.no_grad():
        module(example)  # Export scripts make such a dry run, which fills the decoder's cached grid.
    return Workload(module=module, inputs=(example,))


yolo_head = partial(_build_small, YoloHead, fixed=False)
yolo_head_fixed = partial(_build_small, YoloHead, fixed=True)
fcos_padding = partial(_build_small, PaddedBackbone, fixed=False)
fcos_padding_fixed = partial(_build_small, PaddedBackbone, fixed=True)


def proxylessnas_view(options: BuildOptions) -> Workload:
    return weights.classifier(ViewedProxylessNAS, options, proxylessnas.SCALES)
