import numpy as np
import pytest

from harness.verify.boxes import Tally, tally

A, B, POINT = (0, 0, 20, 20, 1), (50, 50, 70, 90, 2), (5, 5, 5, 5, 1)


def found(*boxes):
    rows = np.array(boxes, float).reshape(-1, 5)
    return {"boxes": rows[:, :4], "labels": rows[:, 4], "scores": np.ones(len(rows))}


@pytest.mark.parametrize(
    ("got", "expected"),
    [
        ([POINT, B, A], Tally(matched=3)),
        ([A, POINT], Tally(matched=2, missing=1)),
        ([A, A, B, POINT], Tally(matched=3, extra=1)),
        ([(1, 0, 21, 20, 1), B, POINT], Tally(matched=2, missing=1, extra=1)),
        ([(0, 0, 20, 20, 2), B, POINT], Tally(matched=2, missing=1, extra=1)),
        ([], Tally(missing=3)),
    ],
    ids=["reordered", "lost", "doubled", "moved", "relabelled", "none"],
)
def test_boxes_match_one_to_one(got, expected):
    assert tally(found(A, B, POINT), found(*got), allowed=found(A, B, POINT)) == expected


def test_a_box_at_a_cut_off_is_excused():
    assert tally(found(A, B), found(A), allowed=found(A)) == Tally(matched=1, excused=1)
