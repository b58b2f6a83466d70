"""Compare two lists of detections, by matching their boxes one to one on class and overlap."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from harness.core.verdict import BoxFault
from harness.verify.tensors import Array

Detections = Mapping[str, Array]

# Boxes with at least this intersection over union (IoU) are the same box. Rounding moves a box by far less.
_SAME_BOX_IOU = 0.99
_MOVED_IOU = 0.3  # with a lower IoU, a box counts as a different box instead of a moved box
_MAX_CORNER_SHIFT = 1e-5  # how far the corners of equal boxes may differ, as a share of the largest coordinate
_SAME_OBJECT_IOU = 0.5  # at a reduced precision, boxes with this IoU show the same object, as in mAP
_UNMOVED_IOU = 0.9  # at a reduced precision, a matched box with a lower IoU counts as moved
_ROUNDING = 4 * float(np.finfo(np.float32).eps)  # the relative error that float32 post-processing may add


@dataclass(frozen=True)
class BoxDiff:
    """The differences between a backend's detections in one image and the reference's."""

    compared: int  # the number of the reference's boxes that were compared
    excused: int  # the number of boxes that differ only because a permitted error crossed a threshold
    faults: list[BoxFault]
    budget_share: float = 0.0  # the largest difference, as a share of what was allowed


def _corners(detections: Detections) -> Array:
    return detections["boxes"].reshape(-1, 4).astype(np.float64)


@np.errstate(invalid="ignore", divide="ignore")
def _overlaps(first: Array, second: Array) -> Array:
    """Return the matrix of IoUs between the boxes of `first` and the boxes of `second`."""
    a, b = first[:, None], second[None]
    intersection = (np.minimum(a[..., 2:], b[..., 2:]) - np.maximum(a[..., :2], b[..., :2])).clip(min=0).prod(-1)
    union = (a[..., 2:] - a[..., :2]).prod(-1) + (b[..., 2:] - b[..., :2]).prod(-1) - intersection
    # A box without area has no IoU even with itself, so boxes with nearly equal corners are given an IoU of 1.
    return np.where(
        np.isclose(a, b, rtol=1e-4, atol=0, equal_nan=True).all(-1), 1.0, np.nan_to_num(intersection / union)
    )


def _same_class(first: Detections, second: Detections) -> Array:
    same: Array = first["labels"].reshape(-1, 1) == second["labels"].reshape(1, -1)
    return same


def _pairs(weight: Array) -> list[tuple[int, int]]:
    """Return the one-to-one matching with the largest total weight, without the pairs of weight zero."""
    from scipy.optimize import linear_sum_assignment  # SciPy is slow to import, and only detectors need it.

    return [(i, j) for i, j in zip(*linear_sum_assignment(weight, maximize=True), strict=True) if weight[i, j] > 0]


def _matches(first: Detections, second: Detections, min_iou: float) -> dict[int, int]:
    """Match boxes of the same class whose IoU is at least `min_iou`. Map indices of `first` to those of `second`."""
    overlaps = _overlaps(_corners(first), _corners(second))
    return dict(_pairs(overlaps * (_same_class(first, second) & (overlaps >= min_iou))))


def _fault(kind: str, expected: Detections, i: int | None, got: Detections, j: int | None) -> BoxFault:
    """Return the fault between box `i` of `expected` and box `j` of `got`. An index is None if that side has no box."""
    expected_box = (None, None) if i is None else (_corners(expected)[i].tolist(), int(expected["labels"].flat[i]))
    got_box = (None, None) if j is None else (_corners(got)[j].tolist(), int(got["labels"].flat[j]))
    return BoxFault(kind, *expected_box, *got_box)


@np.errstate(invalid="ignore")
def _faults(expected: Detections, got: Detections) -> list[BoxFault]:
    """Return the differences between two lists of detections.

    Equal boxes are paired first, then boxes that differ only in class, and then boxes that differ only in position.
    The boxes that remain are missing or extra.
    """
    expected_corners = _corners(expected)
    got_corners = _corners(got)
    overlaps = _overlaps(expected_corners, got_corners)
    same_class = _same_class(expected, got)
    max_shift = np.nan_to_num(
        _MAX_CORNER_SHIFT * np.abs(expected_corners).max(-1, initial=0.0)[:, None, None], posinf=0
    )
    same_corners = np.isclose(expected_corners[:, None], got_corners[None], rtol=0, atol=max_shift, equal_nan=True).all(
        -1
    )
    weights = {
        None: same_corners & same_class,
        "relabelled": overlaps * (~same_class & (overlaps >= _SAME_BOX_IOU)),
        "moved": overlaps * (same_class & (overlaps >= _MOVED_IOU)),
    }
    is_missing = np.ones(len(expected_corners), dtype=bool)
    is_extra = np.ones(len(got_corners), dtype=bool)
    faults = []
    for kind, weight in weights.items():
        for i, j in _pairs(weight * np.outer(is_missing, is_extra)):
            is_missing[i] = is_extra[j] = False
            if kind:
                faults.append(_fault(kind, expected, i, got, j))
    missing = [_fault("missing", expected, int(i), got, None) for i in np.flatnonzero(is_missing)]
    return [*missing, *(_fault("extra", expected, None, got, int(j)) for j in np.flatnonzero(is_extra)), *faults]


def compare_dense(reference: Detections, got: Detections, allowed: Detections) -> BoxDiff:
    """Compare one image's detections, for a backend whose dense outputs (those before post-processing) are known.

    `allowed` holds the detections from the backend's dense outputs, after every value beyond the error budget has been
    replaced by the reference's. Where `allowed` differs from the reference, a permitted error has crossed a threshold
    on the score, the overlap or the count, and the difference is excused. Where `got` differs from `allowed`, the
    difference is a fault.
    """
    same = _same_class(reference, allowed) & (_overlaps(_corners(reference), _corners(allowed)) >= _SAME_BOX_IOU)
    matched = len(_pairs(same))
    return BoxDiff(same.shape[0], sum(same.shape) - 2 * matched, _faults(allowed, got))


def drift(expected: Detections, got: Detections) -> BoxDiff:
    """Compare one image's detections at a reduced precision, with nothing excused."""
    matched = _matches(expected, got, _SAME_OBJECT_IOU)
    overlaps = _overlaps(_corners(expected), _corners(got))
    missing = [_fault("missing", expected, i, got, None) for i in range(overlaps.shape[0]) if i not in matched]
    extra = [_fault("extra", expected, None, got, j) for j in sorted({*range(overlaps.shape[1])} - {*matched.values()})]
    moved = [_fault("moved", expected, i, got, j) for i, j in matched.items() if overlaps[i, j] < _UNMOVED_IOU]
    return BoxDiff(overlaps.shape[0], 0, [*missing, *extra, *moved])


def boxes_lost(fault: BoxFault) -> float:
    """Return how many boxes of the two lists together a fault from `drift` counts as.

    A moved box and its match each count as a fraction, which grows from 0 at an IoU of 0.9 to 1 at an IoU of 0.5.
    """
    if fault.kind != "moved":
        return 1.0
    overlap = _overlaps(np.array([fault.wanted]), np.array([fault.got])).item()
    return float(2 * (_UNMOVED_IOU - overlap) / (_UNMOVED_IOU - _SAME_OBJECT_IOU))


def _corners_and_scores(detections: Detections) -> Array:
    """Return a row for each box, which holds its four coordinates and its score."""
    return np.column_stack([_corners(detections), detections["scores"]])


def _subset(detections: Detections, indices: list[int]) -> Detections:
    return {key: values[indices] for key, values in detections.items()}


@np.errstate(invalid="ignore")
def compare_end_to_end(reference: Detections, draws: Sequence[Detections], got: Detections) -> BoxDiff:
    """Compare one image's detections, for a backend that returns only its final boxes.

    Each of `draws` holds the detections from the reference's dense outputs, after every value has been moved up or down
    by its whole error budget. A box of the reference that appears in every draw is required. The backend must return
    it, with corners and a score that deviate no more than they do in the draws. Any other box that appears in the
    reference or in a draw is optional.
    """
    expected_rows = _corners_and_scores(reference)
    matches = _matches(reference, got, _SAME_BOX_IOU)
    unmatched = sorted({*range(len(got["scores"]))} - {*matches.values()})  # indices of the backend's other boxes

    required = set(range(len(expected_rows)))
    unexplained = set(unmatched)
    deviations = np.zeros_like(expected_rows)
    for draw in draws:
        draw_matches = _matches(reference, draw, _SAME_BOX_IOU)
        draw_rows = _corners_and_scores(draw)
        required &= draw_matches.keys()
        for i, j in draw_matches.items():
            deviations[i] = np.maximum(deviations[i], np.abs(draw_rows[j] - expected_rows[i]))
        new_in_draw = _subset(draw, [j for j in range(len(draw_rows)) if j not in draw_matches.values()])
        unexplained -= {unmatched[j] for j in _matches(_subset(got, unmatched), new_in_draw, _SAME_BOX_IOU)}

    # A shift of a box's centre and a change of its size can cancel in one corner, and then add up in the opposite
    # corner. So both corners are allowed the larger of their two deviations.
    deviations[:, :4] = np.tile(np.maximum(deviations[:, :2], deviations[:, 2:4]), 2)
    largest_coordinate = np.abs(expected_rows[:, :4]).max(-1, initial=0.0, keepdims=True)
    allowed = deviations + _ROUNDING * np.column_stack([largest_coordinate.repeat(4, 1), np.ones(len(expected_rows))])
    got_rows = _corners_and_scores(got)
    budget_shares = {
        i: np.nan_to_num(np.abs(got_rows[j] - expected_rows[i]) / allowed[i], nan=np.inf)
        for i, j in matches.items()
        if i in required
    }

    faults = _faults(_subset(reference, sorted(required - matches.keys())), _subset(got, sorted(unexplained)))
    moved = [i for i, shares in budget_shares.items() if shares[:4].max() > 1]
    faults += [_fault("moved", reference, i, got, matches[i]) for i in moved]
    excused = len(expected_rows) - len(required | matches.keys()) + len(unmatched) - len(unexplained)
    largest_share = max((float(shares.max()) for shares in budget_shares.values()), default=0.0)
    return BoxDiff(len(required), excused, faults, largest_share)
