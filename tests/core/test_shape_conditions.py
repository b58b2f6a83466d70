"""Conditions on the shapes of a call's inputs."""

import pytest

from harness.core import shape_conditions

SHAPES = ((2, 24), (24,))


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("shapes[0][1] % 8 == 0", True),
        ("shapes[0][1] % 16 == 0", False),
        ("shapes[0][1] == shapes[1][0] and not shapes[0][0] > 2", True),
        ("shapes[0][0] == 1 or max(1, -shapes[0][1] // 5) != 1", False),
        ("ceil(shapes[1][0] / 5) == (2 ** shapes[0][0] + 1 if shapes[0][0] > 1 else 0)", True),
        ("1 // (shapes[0][0] - 2) == 0", False),
        ("9 ** 9 ** 9 ** 9 > 0", False),
    ],
)
def test_a_condition_is_evaluated(condition, expected):
    assert shape_conditions.holds(condition, SHAPES) is expected


@pytest.mark.parametrize(
    "text", ["print(1)", "shapes.__class__", "[1] * 3", "'a' * 3", "(lambda: 1)()", "shapes[2][0]", "1 +", "1 << 9"]
)
def test_anything_but_arithmetic_on_lengths_is_refused(text):
    with pytest.raises(ValueError, match="is not a condition on the inputs' shapes"):
        shape_conditions.holds(text, SHAPES)


def test_a_condition_is_shown_with_the_names_of_the_inputs():
    condition = "shapes[1][0] == shapes[0][1]"
    assert shape_conditions.with_names(condition, ["ids", "mask"]) == "mask.shape[0] == ids.shape[1]"
    assert shape_conditions.axes_in(condition) == [(0, 1), (1, 0)]
