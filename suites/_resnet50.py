"""torchvision's ResNet-50."""

from torchvision.models import resnet50

from harness.core.workload import Workload
from suites import _synthetic, _weights

RECIPE = _synthetic.Recipe(seed=1, gains={r"\.conv3\.": 0.4, r"downsample|^fc": 1.0})


def build(weights: _weights.File | None, batch: int, size: tuple[int, int]) -> Workload:
    return Workload(
        module=_weights.filled(resnet50, weights, RECIPE),
        inputs=(_synthetic.imagenet_pictures(RECIPE.seed, batch, size),),
    )
