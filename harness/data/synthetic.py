"""Make deterministic weights and images, for models that run without a checkpoint or real inputs.

With default initialisation, the output of a deep network hardly depends on its input, so even a faulty compiler would
pass verification. These weights keep the feature maps near unit scale at every depth. `weights` does so for a built-in
model, from its tuned `WeightScales`. `fill` does so for any other model, by measuring each layer.
"""

import math
import re
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.data.weights import Shapes

# The mean of the biases. Near 0, deep networks amplify rounding errors tenfold, which loosens their error budgets.
# At 0.5, some networks ignore their input.
_BIAS = 0.2
_RESCALED_LAYERS = (
    nn.Linear,
    nn.Conv1d,
    nn.Conv2d,
    nn.Conv3d,
    nn.ConvTranspose1d,
    nn.ConvTranspose2d,
    nn.ConvTranspose3d,
)


@dataclass(frozen=True)
class WeightScales:
    """The seed and the scales of a built-in model's synthetic weights.

    `gains` scales the kernels, and `bias_centres` shifts the biases. The keys of both tables are regular expressions,
    and the first expression that matches part of a tensor's key applies.
    """

    seed: int
    gains: Mapping[str, float]
    bias_centres: Mapping[str, float] = field(default_factory=dict)
    # The kernels whose keys match this expression get a mean of zero over their input channels, so that the positive
    # mean of the activations does not build up from layer to layer.
    zero_sum: str | None = None


def noise_of(seed: int, name: str, shape: Sequence[int]) -> NDArray[np.float64]:
    """Return noise that is uniform in [-1, 1), and depends only on the arguments.

    It is computed from the generator's raw bits, since those are all that NumPy promises to keep across versions.
    """
    words = np.random.PCG64([seed, zlib.crc32(name.encode())]).random_raw(math.prod(shape))
    return np.reshape((words >> np.uint64(11)) * 2.0**-52 - 1.0, shape)


def _first_match(table: Mapping[str, float], key: str, default: float) -> float:
    return next((value for pattern, value in table.items() if re.search(pattern, key)), default)


def _values_of(scales: WeightScales, key: str, shape: tuple[int, ...]) -> NDArray[np.float64]:
    """Return the values of a built-in model's tensor, at a scale that suits the role that its key names."""
    noise = noise_of(scales.seed, key, shape)
    role = key.rpartition(".")[2]
    if role == "weight" and len(shape) > 1:
        if scales.zero_sum and re.search(scales.zero_sum, key):
            noise -= noise.mean(axis=1, keepdims=True)
        return noise * (_first_match(scales.gains, key, 1.4) * math.sqrt(3 / math.prod(shape[1:])))
    if role in ("weight", "running_var"):
        return 1 + 0.2 * noise
    if role == "running_mean":
        return 0.1 * noise
    return _first_match(scales.bias_centres, key, 0.0) + 0.1 * noise


def weights(scales: WeightScales, shapes: Shapes) -> dict[str, torch.Tensor]:
    """Return a synthetic state dict. Each tensor depends only on `scales`, its key and its shape."""
    return {key: torch.from_numpy(_values_of(scales, key, shape)).float() for key, shape in shapes.items()}


def _noise_for(key: str, original: Tensor) -> Tensor:
    """Return noise to replace the tensor `original`, at a scale that suits its role."""
    noise = torch.from_numpy(noise_of(0, key, original.shape))
    role = key.rpartition(".")[2]
    if sum(side > 1 for side in original.shape) > 1 or (role == "weight" and original.ndim > 1):
        return noise * math.sqrt(3 / math.prod(original.shape[1:]))
    if role == "weight" or "gamma" in role or "layer_scale" in key or role == "running_var":
        return 1 + 0.2 * noise  # Models often initialise such a scale near zero, which would switch its branch off.
    if original.any() and original.min() == original.max():
        return original + 0.1 * noise  # The model chose this constant, such as a detector's prior or a temperature.
    return 0.1 * noise + (_BIAS if role == "bias" else 0)


@torch.no_grad()
def fill(workload: Workload) -> None:
    """Replace a model's weights by seeded noise, and scale each linear or convolution layer to an output of unit RMS.

    This calls the model once, on its example inputs.
    """
    module = workload.module
    rescaled_ids = set()
    training_modes = {layer: layer.training for layer in module.modules()}
    # A frozen batch norm keeps its weights as buffers. Other buffers are part of the model's design.
    norms = {name for name, layer in module.named_modules() if hasattr(layer, "running_var")}
    buffers = [(key, value) for key, value in module.named_buffers() if key.rpartition(".")[0] in norms]
    for key, value in (*module.named_parameters(), *buffers):
        if value.is_floating_point():
            value.copy_(_noise_for(key, value))

    def rescale(layer: Any, inputs: Any, _: Any) -> Any:
        if id(layer.weight) in rescaled_ids or not inputs:
            return None
        rescaled_ids.add(id(layer.weight))
        output = layer.forward(*inputs)
        bias_shape = [-1] if isinstance(layer, nn.Linear) else [-1] + [1] * (layer.weight.ndim - 2)
        rms = (output if layer.bias is None else output - layer.bias.view(bias_shape)).square().mean().sqrt()
        if 0 < rms < math.inf:
            layer.weight /= rms
        return layer.forward(*inputs)

    hooks = [
        layer.register_forward_hook(rescale) for layer in module.eval().modules() if isinstance(layer, _RESCALED_LAYERS)
    ]
    try:
        inputs, kwargs = trees.map_tensors(torch.clone, (workload.inputs, dict(workload.kwargs)))
        module(*inputs, **kwargs)
    finally:
        for hook in hooks:
            hook.remove()
        for layer, training in training_modes.items():
            layer.training = training


def images(seed: int, batch: int, size: tuple[int, int]) -> torch.Tensor:
    """Return a batch of images as float64, with whole values from 0 to 255.

    Each image is the sum of random square tiles of four sizes.
    """
    height, width = size
    total = np.zeros((batch, 3, height, width))
    for tile in (1, 4, 16, 48):
        grid = noise_of(seed, f"input.{tile}", (batch, 3, math.ceil(height / tile), math.ceil(width / tile)))
        total += grid.repeat(tile, axis=2).repeat(tile, axis=3)[:, :, :height, :width]
    return torch.from_numpy(np.floor(128 + 56 * total).clip(0, 255))


def imagenet_images(seed: int, batch: int, size: tuple[int, int]) -> torch.Tensor:
    """Return a batch of synthetic images as float32, normalised with ImageNet's mean and standard deviation."""
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], dtype=torch.float64).view(2, 3, 1, 1)
    return (images(seed, batch, size) / 255).sub(mean).div(std).float()
