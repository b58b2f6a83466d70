"""The shapes between the listed ones at which a dynamic build is verified."""

import pytest

from harness.core import scope
from harness.verify.reference.sizes_between import candidates


def sequences(*lengths):
    return [((1, length, 16),) for length in lengths]


def images(*sides):
    return [((1, 3, side, side),) for side in sides]


def lengths_of(drawn):
    return [shapes[0][1] for shapes in drawn]


@pytest.mark.parametrize("own", [0, 1, 2])
def test_every_kind_of_length_is_drawn_in_every_gap(own):
    listed = sequences(16, 64, 256)
    drawn = candidates(listed, listed[own], [])
    lengths = lengths_of(drawn)
    assert drawn == sequences(*lengths) == candidates(listed, listed[own], [])
    assert len(set(lengths)) == 7 and all(16 < length < 256 and length != 64 for length in lengths)
    assert any(all(length % divisor for divisor in range(2, length)) for length in lengths)
    assert {0, 1, 7} <= {length % 8 for length in lengths} and {0, 8} <= {length % 16 for length in lengths}
    assert any(length % 32 == 0 for length in lengths)
    assert min(lengths) < 64 < max(lengths)


def test_a_short_range_is_drawn_whole():
    listed = sequences(1, 8)
    assert sorted(lengths_of(candidates(listed, listed[0], []))) == [2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("listed", [sequences(4, 5), sequences(4), []])
def test_nothing_is_drawn_without_a_gap(listed):
    assert candidates(listed, ((1, 4, 16),), []) == []


@pytest.mark.parametrize("condition", ["shapes[0][1] % 8 == 0", "shapes[0][1] % 7 == 2", "shapes[0][1] <= 30"])
def test_only_admitted_lengths_are_drawn(condition):
    listed = sequences(16, 240)
    drawn = candidates(listed, listed[0], [condition])
    assert len(drawn) == 7 and all(scope.admits([condition], shapes) for shapes in drawn)


def test_images_get_equal_and_unequal_sides_unless_the_export_ties_them():
    listed = images(224, 448)
    sides = [shapes[0][2:] for shapes in candidates(listed, listed[0], [])]
    assert any(height == width for height, width in sides)
    assert any(height != width and height % 32 == width % 32 == 0 for height, width in sides)
    tied = candidates(listed, listed[0], ["shapes[0][2] == shapes[0][3]"])
    assert len(tied) == 7 and all(shapes[0][2] == shapes[0][3] for shapes in tied)


def test_inputs_of_equal_length_move_together_in_all_draws_but_one():
    listed = [((batch, length), (batch, length)) for batch in (1, 8) for length in (16, 128)]
    drawn = candidates(listed, listed[0], [])
    assert sum(ids != mask for ids, mask in drawn) == 1
    assert len({ids[0] for ids, _ in drawn}) > 4 and len({ids[1] for ids, _ in drawn}) > 4


@pytest.mark.parametrize(("conditions", "fewest"), [([], 2), (["shapes[0][0] == 2 * shapes[1][0] + 1"], 6)])
def test_axes_in_a_linear_relation_keep_it(conditions, fewest):
    listed = [((2 * length + 1,), (length,)) for length in (8, 64)]
    drawn = candidates(listed, listed[0], conditions)
    assert sum(first[0] == 2 * second[0] + 1 for first, second in drawn) >= fewest
