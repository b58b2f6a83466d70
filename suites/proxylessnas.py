"""ProxylessNAS, the ImageNet network searched for CPUs (arXiv 1812.00332), with upstream's key names."""

from collections import OrderedDict

from torch import Tensor, nn

from harness.core.workload import Workload
from harness.data import synthetic
from suites import weights
from suites.catalog import BuildOptions

SCALES = synthetic.WeightScales(seed=1, gains={"point_linear": 0.8, "^classifier": 1.0})

# The inner width, output width, kernel size and stride of each block. None marks a block that the architecture search
# removed. It stays as an identity, so that the later blocks keep their indices in checkpoints.
_BLOCKS = (
    (40, 24, 3, 1),
    (144, 32, 3, 2),
    *[(96, 32, 3, 1)] * 3,
    (192, 48, 3, 2),
    *[(144, 48, 3, 1)] * 2,
    (144, 48, 5, 1),
    (288, 88, 3, 2),
    None,
    None,
    (264, 88, 3, 1),
    (528, 104, 5, 1),
    *[(312, 104, 3, 1)] * 3,
    (624, 216, 5, 2),
    *[(648, 216, 5, 1)] * 2,
    (648, 216, 3, 1),
    (1296, 360, 5, 1),
)


def _unit(inputs: int, outputs: int, kernel: int = 1, stride: int = 1, groups: int = 1, act: bool = True) -> nn.Module:
    layers: OrderedDict[str, nn.Module] = OrderedDict(
        conv=nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False),
        bn=nn.BatchNorm2d(outputs, eps=1e-3),
    )
    if act:
        layers["act"] = nn.ReLU6(inplace=True)
    return nn.Sequential(layers)


class Block(nn.Module):
    def __init__(self, inputs: int, inner: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__()
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        if inner != inputs:
            layers["inverted_bottleneck"] = _unit(inputs, inner)
        layers["depth_conv"] = _unit(inner, inner, kernel, stride, groups=inner)
        layers["point_linear"] = _unit(inner, outputs, act=False)
        self.mobile_inverted_conv = nn.Sequential(layers)
        self.residual = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.mobile_inverted_conv(x)
        return x + y if self.residual else y


class ProxylessNAS(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        width = 40
        self.first_conv = _unit(3, width, 3, 2)
        self.blocks = nn.Sequential()
        for block in _BLOCKS:
            self.blocks.append(Block(width, *block) if block else nn.Identity())
            width = block[1] if block else width
        self.feature_mix_layer = _unit(width, 1432)
        self.classifier = nn.Sequential(OrderedDict(linear=nn.Linear(1432, classes)))

    def forward(self, pictures: Tensor) -> Tensor:
        features = self.feature_mix_layer(self.blocks(self.first_conv(pictures)))
        logits: Tensor = self.classifier(nn.functional.adaptive_avg_pool2d(features, 1).flatten(1))
        return logits


def build(options: BuildOptions) -> Workload:
    return weights.classifier(ProxylessNAS, options, SCALES)
