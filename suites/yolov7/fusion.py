"""Describe the training form of YOLOv7's weights, and fold it into the fused form that is deployed."""

import torch
from torch import Tensor, nn

from harness.data.checkpoints import State
from harness.data.weights import shapes_of
from suites.yolov7.network import Conv, Rep, YOLOv7

DETECT = "model.105"
_NORM = ("weight", "bias", "running_mean", "running_var")
_EPS = 1e-3


def _branches(network: YOLOv7) -> dict[str, list[tuple[str, str, tuple[int, ...]]]]:
    """Map each fused convolution to its branches in training, each as (convolution name, norm name, kernel shape)."""
    branches = {}
    for name, layer in network.named_modules():
        if isinstance(layer, Conv):
            branches[f"{name}.conv"] = [(f"{name}.conv", f"{name}.bn", tuple(layer.conv.weight.shape))]
        elif isinstance(layer, Rep):
            widths = layer.rbr_reparam.weight.shape[:2]
            branches[f"{name}.rbr_reparam"] = [
                (f"{name}.{branch}.0", f"{name}.{branch}.1", (*widths, kernel, kernel))
                for branch, kernel in (("rbr_dense", 3), ("rbr_1x1", 1))
            ]
    return branches


def training_shapes(network: YOLOv7, implicit: bool = True) -> dict[str, tuple[int, ...]]:
    """Return the tensor shapes of the unfused network.

    `implicit` includes the learned shift and gain vectors of the detect layer, which upstream's deploy config lacks.
    """
    shapes = {key: shape for key, shape in shapes_of(network.state_dict()).items() if key.startswith(DETECT)}
    for level in range(3 if implicit else 0):
        outputs, inputs = shapes[f"{DETECT}.m.{level}.weight"][:2]
        shapes[f"{DETECT}.ia.{level}.implicit"] = (1, inputs, 1, 1)
        shapes[f"{DETECT}.im.{level}.implicit"] = (1, outputs, 1, 1)
    for branches in _branches(network).values():
        for conv, norm, shape in branches:
            shapes[f"{conv}.weight"] = shape
            shapes |= {f"{norm}.{part}": shape[:1] for part in _NORM}
    return shapes


def _fold(state: State, conv: str, norm: str, size: int) -> tuple[Tensor, Tensor]:
    """Fold a batch norm into its convolution. Return the kernel, padded evenly to `size` × `size`, and the bias."""
    weight, bias, mean, variance = (state[f"{norm}.{part}"].double() for part in _NORM)
    gain = weight / (variance + _EPS).sqrt()
    kernel = state[f"{conv}.weight"] * gain.view(-1, 1, 1, 1)
    return nn.functional.pad(kernel, [(size - kernel.shape[-1]) // 2] * 4), bias - mean * gain


def fuse(network: YOLOv7, state: State) -> State:
    """Convert weights from the training form to the fused form.

    The arithmetic is in float64, and the result in float32.
    """
    fused = {f"{DETECT}.anchor_grid": state[f"{DETECT}.anchor_grid"]}
    for name, branches in _branches(network).items():
        size = max(shape[-1] for _, _, shape in branches)
        kernels, biases = zip(*(_fold(state, conv, norm, size) for conv, norm, _ in branches), strict=True)
        fused[f"{name}.weight"] = torch.stack(kernels).sum(0)
        fused[f"{name}.bias"] = torch.stack(biases).sum(0)
    for level in range(3):
        name = f"{DETECT}.m.{level}"
        kernel = state[f"{name}.weight"].double()
        shift = state.get(f"{DETECT}.ia.{level}.implicit", torch.zeros(1))
        gain = state.get(f"{DETECT}.im.{level}.implicit", torch.ones(1)).flatten()
        fused[f"{name}.bias"] = gain * (state[f"{name}.bias"] + (kernel * shift).sum((1, 2, 3)))
        fused[f"{name}.weight"] = kernel * gain.view(-1, 1, 1, 1)
    return {key: value.float() for key, value in fused.items()}
