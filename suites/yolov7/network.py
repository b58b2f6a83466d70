"""YOLOv7 (arXiv 2207.02696) in its fused form, with the layer numbers of upstream's checkpoints."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from harness.core.tensors import detections
from suites.yolov7.steps import GREY

STRIDES = (8, 16, 32)
ANCHORS = (
    ((12, 16), (19, 36), (40, 28)),
    ((36, 75), (76, 55), (72, 146)),
    ((142, 110), (192, 243), (459, 401)),
)


class Conv(nn.Module):
    def __init__(self, inputs: int, outputs: int, kernel: int = 1, stride: int = 1) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.conv(x), inplace=True)


class Rep(nn.Module):
    """A 3×3 convolution into which the 3×3 and 1×1 branches of the training form have been merged."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.rbr_reparam = nn.Conv2d(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        return functional.silu(self.rbr_reparam(x), inplace=True)


class Concat(nn.Module):
    def forward(self, *parts: Tensor) -> Tensor:
        return torch.cat(parts, dim=1)


class PyramidPool(nn.Module):
    def __init__(self, inputs: int, width: int) -> None:
        super().__init__()
        self.cv1, self.cv2 = Conv(inputs, width), Conv(inputs, width)
        self.cv3, self.cv4 = Conv(width, width, 3), Conv(width, width)
        self.cv5, self.cv6 = Conv(4 * width, width), Conv(width, width, 3)
        self.cv7 = Conv(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        inner = self.cv4(self.cv3(self.cv1(x)))
        pooled = [functional.max_pool2d(inner, size, 1, size // 2) for size in (5, 9, 13)]
        mixed = self.cv6(self.cv5(torch.cat([inner, *pooled], dim=1)))
        y: Tensor = self.cv7(torch.cat([mixed, self.cv2(x)], dim=1))
        return y


class Detect(nn.Module):
    """Decodes three levels of features into a row for each anchor and cell: centre, size, objectness and classes."""

    anchor_grid: Tensor

    def __init__(self, widths: list[int], classes: int) -> None:
        super().__init__()
        self.register_buffer("anchor_grid", torch.empty(len(widths), 1, 3, 1, 1, 2))
        self.m = nn.ModuleList(nn.Conv2d(width, 3 * (5 + classes), 1) for width in widths)

    def forward(self, *levels: Tensor) -> Tensor:
        rows = []
        for level, (features, predict) in enumerate(zip(levels, self.m, strict=True)):
            values = predict(features).unflatten(1, (3, -1)).permute(0, 1, 3, 4, 2).sigmoid()
            centres = (2 * values[..., :2] - 0.5 + detections.cells(features)) * STRIDES[level]
            sizes = (2 * values[..., 2:4]).square() * self.anchor_grid[level]
            rows.append(torch.cat([centres, sizes, values[..., 4:]], dim=-1).flatten(1, 3))
        return torch.cat(rows, dim=1)


class _Wiring:
    """Builds the network as a numbered list of layers, and records the layers that each layer reads from.

    Each method takes layer numbers as its sources, and returns the number of the last layer that it added. The input
    image has the number -1.
    """

    def __init__(self) -> None:
        self.layers: list[nn.Module] = []
        self.sources: list[tuple[int, ...]] = []
        self.widths = {-1: 3}

    def add(self, layer: nn.Module, width: int, *sources: int) -> int:
        number = len(self.layers)
        self.layers.append(layer)
        self.sources.append(sources)
        self.widths[number] = width
        return number

    def conv(self, source: int, width: int, kernel: int = 1, stride: int = 1) -> int:
        return self.add(Conv(self.widths[source], width, kernel, stride), width, source)

    def concat(self, *sources: int) -> int:
        return self.add(Concat(), sum(self.widths[source] for source in sources), *sources)

    def aggregate(self, source: int, width: int, inner: int, outputs: int, every: int) -> int:
        """Add an ELAN block: two 1×1 branches, of which the second continues through four 3×3 convolutions.

        The block concatenates the first branch with the outputs along the second, taken in steps of `every`.
        """
        side = self.conv(source, width)
        chain = [self.conv(source, width)]
        for _ in range(4):
            chain.append(self.conv(chain[-1], inner, 3))
        return self.conv(self.concat(*chain[::-every], side), outputs)

    def halve(self, source: int, width: int, *skips: int) -> int:
        """Add a block that halves the resolution by pooling and by striding, and joins both results with `skips`."""
        pooled = self.conv(self.add(nn.MaxPool2d(2), self.widths[source], source), width)
        strided = self.conv(self.conv(source, width), width, 3, 2)
        return self.concat(strided, pooled, *skips)

    def double(self, source: int, width: int, skip: int) -> int:
        """Add a block that doubles the resolution, and joins the result with the finer layer `skip`."""
        enlarged = self.add(nn.Upsample(scale_factor=2), width, self.conv(source, width))
        return self.concat(self.conv(skip, width), enlarged)


def _wire(classes: int) -> _Wiring:
    net = _Wiring()
    stem = -1
    for width, stride in ((32, 1), (64, 2), (64, 1), (128, 2)):
        stem = net.conv(stem, width, 3, stride)
    c2 = net.aggregate(stem, 64, 64, 256, every=2)
    c3 = net.aggregate(net.halve(c2, 128), 128, 128, 512, every=2)
    c4 = net.aggregate(net.halve(c3, 256), 256, 256, 1024, every=2)
    c5 = net.aggregate(net.halve(c4, 512), 256, 256, 1024, every=2)
    top5 = net.add(PyramidPool(1024, 512), 512, c5)
    top4 = net.aggregate(net.double(top5, 256, c4), 256, 128, 256, every=1)
    p3 = net.aggregate(net.double(top4, 128, c3), 128, 64, 128, every=1)
    p4 = net.aggregate(net.halve(p3, 128, top4), 256, 128, 256, every=1)
    p5 = net.aggregate(net.halve(p4, 256, top5), 512, 256, 512, every=1)
    heads = [
        net.add(Rep(net.widths[level], 2 * net.widths[level]), 2 * net.widths[level], level) for level in (p3, p4, p5)
    ]
    net.add(Detect([net.widths[head] for head in heads], classes), 0, *heads)
    return net


class YOLOv7(nn.Module):
    """Takes RGB images with values from 0 to 1, and returns predictions of shape (N, rows, 5 + classes).

    The images are padded on the right and below, to multiples of 32.
    """

    def __init__(self, classes: int) -> None:
        super().__init__()
        wiring = _wire(classes)
        self.model = nn.ModuleList(wiring.layers)
        self.sources = wiring.sources
        self.last_reader = {source: number for number, sources in enumerate(self.sources) for source in sources}

    def forward(self, pictures: Tensor) -> Tensor:
        pad_bottom, pad_right = (-side % STRIDES[-1] for side in pictures.shape[2:])
        if pad_bottom or pad_right:
            pictures = functional.pad(pictures, (0, pad_right, 0, pad_bottom), value=GREY / 255)
        live = {-1: pictures}
        for number, (layer, sources) in enumerate(zip(self.model, self.sources, strict=True)):
            live[number] = layer(*(live[source] for source in sources))
            for source in sources:
                if self.last_reader[source] == number:
                    del live[source]
        return live[len(self.sources) - 1]
