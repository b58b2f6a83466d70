"""Give a built-in network its weights, and its classes their names."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import nn

from harness.core.workload import Workload
from harness.data import imaging, synthetic, weights
from harness.data.checkpoints import State
from harness.data.synthetic import WeightScales
from harness.data.weights import COUNTER
from suites.catalog import BuildOptions

Net = TypeVar("Net", bound=nn.Module)


def blank(make: Callable[[int], Net], classes: int) -> Net:
    """Build the network on the meta device, which avoids initialising weights that are about to be replaced."""
    with torch.device("meta"):
        return make(classes).eval()


def assign(network: Net, state: State) -> Net:
    """Load these tensors into a network from `blank`, and return the network."""
    counters = {key: torch.tensor(0) for key in network.state_dict() if key.endswith(COUNTER)}
    network.load_state_dict(state | counters, assign=True)
    return network


def names(make: Callable[[int], Net], options: BuildOptions, default_names: Callable[[], list[str]]) -> list[str]:
    """Return a name for each class. The checkpoint or `options.classes` decides how many classes there are.

    The names come from the checkpoint or from `default_names`. If neither has that many names, indices are used.
    """
    if options.weights is None:
        return weights.names_for(options.classes or len(default_names()), default_names())
    classes = weights.classes_in(options.weights, lambda count: blank(make, count), options.classes)
    return weights.names_for(classes or len(default_names()), options.weights.names, default_names())


def imagenet() -> list[str]:
    """Return the names of ImageNet's 1,000 classes."""
    from torchvision.models import ResNet50_Weights

    return list(ResNet50_Weights.DEFAULT.meta["categories"])


def coco() -> list[str]:
    """Return the names of COCO's 80 classes."""
    from torchvision.models.detection import FCOS_ResNet50_FPN_Weights

    return [name for name in FCOS_ResNet50_FPN_Weights.DEFAULT.meta["categories"][1:] if name != "N/A"]


def filled(
    make: Callable[[int], Net],
    classes: int,
    options: BuildOptions,
    scales: WeightScales,
    ignore: weights.IsIgnored | None = None,
) -> Net:
    """Build the network with the weights of `options`, or with synthetic weights if `options` has none."""
    network = blank(make, classes)
    if options.weights is None:
        return assign(network, synthetic.weights(scales, weights.shapes_of(network.state_dict())))
    return assign(network, weights.state_for(network, options.weights, ignore))


def classifier(make: Callable[[int], Net], options: BuildOptions, scales: WeightScales) -> Workload:
    """Return the workload of an ImageNet classifier. `make` builds the network for a number of classes."""
    class_names = names(make, options, imagenet)
    return Workload(
        module=filled(make, len(class_names), options, scales),
        inputs=(synthetic.imagenet_images(scales.seed, options.batch, options.size),),
        preprocess=partial(imaging.cropped, size=options.size),
        names=class_names,
    )
