import numpy as np
import pytest

from harness.verify.boxes import compare_dense

A, B, POINT = (0, 0, 20, 20, 1), (50, 50, 70, 90, 2), (5, 5, 5, 5, 1)


def detections(*boxes):
    rows = np.array(boxes, float).reshape(-1, 5)
    return {"boxes": rows[:, :4], "labels": rows[:, 4], "scores": np.ones(len(rows))}


@pytest.mark.parametrize(
    ("got", "faults"),
    [
        ([POINT, B, A], []),
        ([A, POINT], ["the box of class 2 at (50, 50, 70, 90) is missing"]),
        ([A, A, B, POINT], ["the box of class 1 at (0, 0, 20, 20) is extra"]),
        ([(0.05, 0, 20, 20, 1), B, POINT], ["the box of class 1 at (0, 0, 20, 20) is moved by 0.05 px"]),
        ([(0, 0, 20, 20, 2), B, POINT], ["the box of class 1 at (0, 0, 20, 20) is relabelled as 2"]),
    ],
    ids=["reordered", "lost", "doubled", "moved", "relabelled"],
)
def test_boxes_match_one_to_one(got, faults):
    assert (
        list(map(str, compare_dense(detections(A, B, POINT), detections(*got), allowed=detections(A, B, POINT)).faults))
        == faults
    )


def test_a_box_far_away_is_another_box():
    assert [
        fault.kind for fault in compare_dense(detections(A), detections((30, 0, 50, 20, 1)), detections(A)).faults
    ] == [
        "missing",
        "extra",
    ]
    assert len(compare_dense(detections(A, B), detections(), detections(A, B)).faults) == 2


def test_a_box_at_a_threshold_is_excused():
    result = compare_dense(detections(A, B), detections(A), allowed=detections(A))
    assert (result.compared, result.excused, result.faults) == (2, 1, [])
