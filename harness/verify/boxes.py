"""Detections matched one to one, by class and overlap."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from harness.core.rows import BoxFault
from harness.verify.tensors import Array

Detections = Mapping[str, Array]

_SAME_BOX_IOU = 0.99  # rounding moves a box by far less
_MOVED_IOU = 0.3  # with less overlap it is another box
_STILL = 1e-5  # of the largest coordinate


@dataclass(frozen=True)
class Tally:
    compared: int
    excused: int
    faults: list[BoxFault]


def _corners(detections: Detections) -> Array:
    return detections["boxes"].reshape(-1, 4).astype(np.float64)


@np.errstate(invalid="ignore", divide="ignore")
def _overlaps(first: Array, second: Array) -> Array:
    a, b = first[:, None], second[None]
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    # A box without area overlaps nothing, not even itself.
    return np.where(np.isclose(a, b, rtol=1e-4, atol=0, equal_nan=True).all(-1), 1.0, np.nan_to_num(shared / union))


def _same_class(first: Detections, second: Detections) -> Array:
    same: Array = first["labels"].reshape(-1, 1) == second["labels"].reshape(1, -1)
    return same


def _pairs(merit: Array) -> list[tuple[int, int]]:
    return [(i, j) for i, j in zip(*linear_sum_assignment(merit, maximize=True), strict=True) if merit[i, j] > 0]


@np.errstate(invalid="ignore")
def _faults(wanted: Detections, got: Detections) -> list[BoxFault]:
    """Boxes are paired where they agree, then where only the class differs, then where only the place does."""
    theirs, ours = _corners(wanted), _corners(got)
    overlaps, same_class = _overlaps(theirs, ours), _same_class(wanted, got)
    reach = _STILL * np.abs(theirs).max(-1, initial=0.0)[:, None, None]
    still = np.isclose(theirs[:, None], ours[None], rtol=0, atol=np.nan_to_num(reach, posinf=0), equal_nan=True).all(-1)
    merits = {
        None: still & same_class,
        "relabelled": overlaps * (~same_class & (overlaps >= _SAME_BOX_IOU)),
        "moved": overlaps * (same_class & (overlaps >= _MOVED_IOU)),
    }

    def fault(kind: str, i: int | None, j: int | None) -> BoxFault:
        before = (None, None) if i is None else (theirs[i].tolist(), int(wanted["labels"].flat[i]))
        after = (None, None) if j is None else (ours[j].tolist(), int(got["labels"].flat[j]))
        return BoxFault(kind, *before, *after)

    lost, new = np.ones(len(theirs), dtype=bool), np.ones(len(ours), dtype=bool)
    faults = []
    for kind, merit in merits.items():
        for i, j in _pairs(merit * np.outer(lost, new)):
            lost[i] = new[j] = False
            if kind:
                faults.append(fault(kind, i, j))
    missing = [fault("missing", int(i), None) for i in np.flatnonzero(lost)]
    return [*missing, *(fault("extra", None, int(j)) for j in np.flatnonzero(new)), *faults]


def tally(reference: Detections, got: Detections, allowed: Detections) -> Tally:
    """Compare one picture's detections.

    `allowed` are the detections from those of the backend's dense values that lie within budget. Where they differ
    from the reference, an error within budget has crossed a cut-off (score, overlap or count), and that is excused.
    """
    same = _same_class(reference, allowed) & (_overlaps(_corners(reference), _corners(allowed)) >= _SAME_BOX_IOU)
    matched = len(_pairs(same))
    return Tally(same.shape[0], sum(same.shape) - 2 * matched, _faults(allowed, got))
