"""Small models that reproduce public bug reports, most with a fixed form. The manual describes each."""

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
    """It keeps the grid of its last call, which a trace takes for a constant, and assigns to slices."""

    grid: Tensor | None = None

    def forward(self, raw: Tensor) -> Tensor:
        if self.grid is None or self.grid.shape[:2] != raw.shape[2:]:
            self.grid = detections.cells(raw)
        values = raw.permute(0, 2, 3, 1).sigmoid()
        values[..., 0:2] = (2 * values[..., 0:2] - 0.5 + self.grid) * _STRIDE
        values[..., 2:4] = (2 * values[..., 2:4]).square() * 4 * _STRIDE
        return values.flatten(1, 2)


class FreshDecoder(nn.Module):
    def forward(self, raw: Tensor) -> Tensor:
        values = raw.sigmoid()
        ones = torch.ones_like(values[:, :1])
        grid = torch.cat([ones.cumsum(3), ones.cumsum(2)], dim=1) - 1
        centres, sizes = (2 * values[:, :2] - 0.5 + grid) * _STRIDE, (2 * values[:, 2:4]).square() * 4 * _STRIDE
        return torch.cat([centres, sizes, values[:, 4:]], dim=1).flatten(2).transpose(1, 2)


class YoloHead(nn.Module):
    exports_by_tracing = True  # its ONNX file comes from the older, tracing exporter

    def __init__(self, classes: int, fixed: bool) -> None:
        super().__init__()
        self.stem, self.predict = nn.Sequential(*_stem(8, 16, 32)), nn.Conv2d(32, 5 + classes, 1)
        self.decode = FreshDecoder() if fixed else BakedDecoder()

    def forward(self, pictures: Tensor) -> Tensor:
        rows: Tensor = self.decode(self.predict(self.stem(pictures)))
        return rows


class ConfigList(Sequence[str]):
    """Stands for a config library's list, in code that Dynamo is told to skip."""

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
    def __init__(self, classes: int, fixed: bool) -> None:
        super().__init__()
        self.stages = nn.ModuleDict({"stem": Stage(3, 16), "res2": Stage(16, classes)})
        self.wanted = ("stem", "res2") if fixed else ConfigList("stem", "res2")
        self.fixed = fixed

    def padded(self, pictures: Tensor) -> Tensor:
        sides = pictures.shape[2:]
        below, beside = (-side % 32 for side in sides) if self.fixed else map(int, -torch.tensor(sides) % 32)
        return functional.pad(pictures, (0, beside, 0, below))

    def features(self, x: Tensor) -> dict[str, Tensor]:
        found = {}
        for name, stage in self.stages.items():
            x = stage(x)
            if name in self.wanted:
                found[name] = x
        return found

    def forward(self, pictures: Tensor) -> dict[str, Tensor]:
        return self.features(self.padded(pictures))


class ViewedProxylessNAS(proxylessnas.ProxylessNAS):
    exports_by_tracing = True  # its ONNX file comes from the older, tracing exporter

    def forward(self, pictures: Tensor) -> Tensor:
        features = self.feature_mix_layer(self.blocks(self.first_conv(pictures)))
        pooled = functional.adaptive_avg_pool2d(features, 1)
        logits: Tensor = self.classifier(pooled.view(pooled.size(0), -1))
        return logits


def _small(make: Callable[..., nn.Module], options: BuildOptions, fixed: bool) -> Workload:
    if options.weights:
        raise BadInput("it only shows a pitfall, and takes no weights")
    module = weights.filled(partial(make, fixed=fixed), options.classes or 13, options, SCALES)
    example = synthetic.imagenet_pictures(SCALES.seed, options.batch, options.size)
    with torch.no_grad():
        module(example)  # export scripts make such a dry run, and that is what fills a cache
    return Workload(module=module, inputs=(example,))


yolo_head = partial(_small, YoloHead, fixed=False)
yolo_head_fixed = partial(_small, YoloHead, fixed=True)
fcos_padding = partial(_small, PaddedBackbone, fixed=False)
fcos_padding_fixed = partial(_small, PaddedBackbone, fixed=True)


def proxylessnas_view(options: BuildOptions) -> Workload:
    return weights.classifier(ViewedProxylessNAS, options, proxylessnas.SCALES)
