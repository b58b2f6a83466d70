"""Detections matched one to one, by class and overlap."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from harness.verify.tensors import Array

Detections = Mapping[str, Array]

# Rounding moves a box by far less than this. How far a matched box may move is the dense outputs' budget.
_SAME_BOX_IOU = 0.99


@dataclass(frozen=True)
class Tally:
    matched: int = 0
    excused: int = 0
    missing: int = 0
    extra: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(*(ours + theirs for ours, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))


@np.errstate(invalid="ignore", divide="ignore")
def _overlaps(first: Array, second: Array) -> Array:
    a, b = first.reshape(-1, 1, 4), second.reshape(1, -1, 4)
    shared = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - shared
    # A box without area overlaps nothing, not even itself.
    return np.where(np.isclose(a, b, rtol=1e-4, atol=0, equal_nan=True).all(-1), 1.0, np.nan_to_num(shared / union))


def _matches(first: Detections, second: Detections) -> int:
    same_class = first["labels"].reshape(-1, 1) == second["labels"].reshape(1, -1)
    same = same_class & (_overlaps(first["boxes"], second["boxes"]) >= _SAME_BOX_IOU)
    return int(same[linear_sum_assignment(same, maximize=True)].sum())


def tally(reference: Detections, got: Detections, allowed: Detections) -> Tally:
    """Compare one picture's detections.

    `allowed` are the detections from those of the backend's dense values that lie within budget. Where they differ
    from the reference, an error within budget has crossed a cut-off (score, overlap or count), and that is excused.
    """
    matched, explained = _matches(reference, got), _matches(allowed, got)
    missing, extra = len(allowed["labels"]) - explained, len(got["labels"]) - explained
    unmatched = len(reference["labels"]) + len(got["labels"]) - 2 * matched
    return Tally(matched, max(unmatched - missing - extra, 0), missing, extra)
