"""YOLOv7 as a workload: weights, pictures and post-processing."""

import torch
from torch import Tensor

from harness.core.workload import Workload
from suites import _boxes, _synthetic, _weights
from suites._yolov7.fusion import DETECT, fuse, training_shapes
from suites._yolov7.network import ANCHORS, YOLOv7

RECIPE = _synthetic.Recipe(
    seed=73,
    gains={r"^model\.0\.": 2.0, r"\.rbr_": 0.9, "": 1.25},
    bias_centres={r"\.ia\.": 0.0, r"\.im\.": 1.0, r"^model\.105\.": -2.5, r"\.rbr_": 0.5, "": 1.0},
    zero_sum=r"^model\.(?!0\.)",
)
# Sends a few hundred candidates into NMS at full size, as a photograph does.
_OBJECTNESS_SHIFT = -1.0
# Makes boxes large enough to overlap, so that NMS has some to remove.
_BOX_SHIFT = 3.5

_MIN_SCORE = 0.25
_MAX_CANDIDATES = 30_000
_NMS_IOU = 0.45
_MAX_BOXES = 300


def synthetic_state(
    network: YOLOv7, recipe: _synthetic.Recipe = RECIPE, objectness_shift: float = _OBJECTNESS_SHIFT
) -> _weights.State:
    """Weights in the training form."""
    state = _synthetic.weights(recipe, training_shapes(network))
    state[f"{DETECT}.anchor_grid"] = torch.tensor(ANCHORS, dtype=torch.float32).view(3, 1, 3, 1, 1, 2)
    for level in range(3):
        bias = state[f"{DETECT}.m.{level}.bias"].view(3, -1)
        bias[:, :4] += _BOX_SHIFT
        bias[:, 4] += objectness_shift
    return state


def _fused_state(network: YOLOv7, file: _weights.File) -> _weights.State:
    state = _weights.read(file)
    state.pop(f"{DETECT}.anchors", None)  # `anchor_grid` again, in strides; only training reads it
    if any("rbr_reparam" in key for key in state):
        # Upstream's fusion folds the implicit vectors in, but leaves them in the file.
        state = {key: value for key, value in state.items() if not key.endswith(".implicit")}
        _weights.require(state, _weights.shapes_of(network.state_dict()), file)
        return state
    _weights.require(state, training_shapes(network, any(key.endswith(".implicit") for key in state)), file)
    return fuse(network, state)


def _detections(rows: Tensor) -> dict[str, Tensor]:
    rows = rows[rows[:, 4] > _MIN_SCORE]
    scores, labels = (rows[:, 5:] * rows[:, 4:5]).max(dim=1)
    keep = scores.topk(min(int((scores > _MIN_SCORE).sum()), _MAX_CANDIDATES)).indices
    centres, halves = rows[keep, :2], rows[keep, 2:4] / 2
    boxes = torch.cat([centres - halves, centres + halves], dim=1)
    return _boxes.suppress(boxes, scores[keep], labels[keep], _NMS_IOU, _MAX_BOXES)


def postprocess(output: Tensor) -> list[dict[str, Tensor]]:
    return [_detections(rows) for rows in output]


def build(weights: _weights.File | None, batch: int, size: tuple[int, int]) -> Workload:
    network = _weights.blank(YOLOv7)
    state = fuse(network, synthetic_state(network)) if weights is None else _fused_state(network, weights)
    return Workload(
        module=_weights.assign(network, state),
        inputs=((_synthetic.pictures(RECIPE.seed, batch, size) / 255).float(),),
        postprocess=postprocess,
    )
