"""Build YOLOv7 as a workload, from synthetic weights or from a checkpoint in the fused or the training form."""

import re
from functools import partial

import torch
from torch import Tensor

from harness.core.errors import BadInput
from harness.core.tensors import fixed_size_nms
from harness.core.workload import Workload
from harness.data import synthetic
from harness.data.checkpoints import Checkpoint, State
from harness.data.weights import WeightsMismatch, matching_state, require, shapes_of
from suites import weights
from suites.catalog import BuildOptions
from suites.yolov7.fusion import DETECT, fuse, training_shapes
from suites.yolov7.network import ANCHORS, YOLOv7
from suites.yolov7.steps import letterbox, postprocess

SCALES = synthetic.WeightScales(
    seed=73,
    gains={r"^model\.0\.": 2.0, r"\.rbr_": 0.9, "": 1.25},
    bias_centres={r"\.ia\.": 0.0, r"\.im\.": 1.0, r"^model\.105\.": -2.5, r"\.rbr_": 0.5, "": 1.0},
    zero_sum=r"^model\.(?!0\.)",
)
# This shift sends a few hundred candidates into NMS at full size, as a photograph does.
_OBJECTNESS_SHIFT = -1.0
# This shift makes boxes large enough to overlap, so that NMS has some to remove.
_BOX_SHIFT = 3.5

# Upstream's other networks, by the index of their detect layer. An auxiliary head gives w6 a second index.
_VARIANTS = {77: "tiny", 121: "x", 118: "w6", 122: "w6"}


def synthetic_state(
    network: YOLOv7, scales: synthetic.WeightScales = SCALES, objectness_shift: float = _OBJECTNESS_SHIFT
) -> State:
    """Return synthetic weights in the training form, which `fuse` converts for the network."""
    state = synthetic.weights(scales, training_shapes(network))
    state[f"{DETECT}.anchor_grid"] = torch.tensor(ANCHORS, dtype=torch.float32).view(3, 1, 3, 1, 1, 2)
    for level in range(3):
        bias = state[f"{DETECT}.m.{level}.bias"].view(3, -1)
        bias[:, :4] += _BOX_SHIFT
        bias[:, 4] += objectness_shift
    return state


def _refuse_other_variants(checkpoint: Checkpoint) -> None:
    for key in checkpoint.all_keys():
        if (head := re.search(r"\bmodel\.(\d+)\.anchor_grid$", key)) and int(head[1]) in _VARIANTS:
            raise BadInput(
                f"{checkpoint.file} holds YOLOv7-{_VARIANTS[int(head[1])]}, and only the base network is built in; "
                "run it from a FILE.py whose build() makes that network"
            )


def _is_fused(state: State) -> bool:
    return any("rbr_reparam" in key for key in state)


def _checked(network: YOLOv7, state: State) -> State:
    """Return the tensors to load. Raise `WeightsMismatch` unless they fit the network's fused or training form."""
    # `anchors` repeats `anchor_grid` in units of the stride, and only training reads it.
    state = {key: value for key, value in state.items() if key != f"{DETECT}.anchors"}
    if _is_fused(state):
        # Upstream's fusion folds the implicit vectors in, but leaves them in the file.
        return require(state, shapes_of(network.state_dict()), lambda key, _: key.endswith(".implicit"))
    return require(state, training_shapes(network, any(key.endswith(".implicit") for key in state)))


def _fused_state(network: YOLOv7, checkpoint: Checkpoint) -> State:
    keys = {*network.state_dict(), *training_shapes(network)}
    try:
        state = matching_state(checkpoint, keys, partial(_checked, network))
    except WeightsMismatch:
        _refuse_other_variants(checkpoint)
        raise
    return state if _is_fused(state) else fuse(network, state)


def batched_postprocess(output: Tensor, _: Tensor, score: float, iou: float, max_boxes: int) -> fixed_size_nms.Fixed:
    """Select boxes as `postprocess` does, but for a whole batch and with fixed shapes, so that compilers accept it."""
    objectness, classes = output[..., 4:5], output[..., 5:]
    scores = classes * objectness if classes.shape[2] > 1 else objectness
    best = scores.argmax(dim=2, keepdim=True) == torch.arange(scores.shape[2], device=scores.device)
    centres, halves = output[..., :2], output[..., 2:4] / 2
    boxes = torch.cat([centres - halves, centres + halves], dim=2)
    candidates = torch.where(best, scores, fixed_size_nms.ABSENT)
    return fixed_size_nms.packed(*fixed_size_nms.suppressed(boxes, candidates, score, iou, max_boxes), max_boxes)


def build(options: BuildOptions) -> Workload:
    names = weights.names(YOLOv7, options, weights.coco)
    network = weights.blank(YOLOv7, len(names))
    state = _fused_state(network, options.weights) if options.weights else fuse(network, synthetic_state(network))
    return Workload(
        module=weights.assign(network, state),
        inputs=((synthetic.images(SCALES.seed, options.batch, options.size) / 255).float(),),
        preprocess=partial(letterbox, size=options.size),
        postprocess=partial(postprocess, **options.thresholds),
        names=names,
    )
