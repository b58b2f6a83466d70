"""Split examples for int8 by their content, within each label."""

import hashlib
from collections import Counter
from types import SimpleNamespace

import pytest

from harness.models import split
from harness.models.dataset import Dataset


def hashes_of(contents):
    return {f"example {number}": hashlib.sha256(str(one).encode()).hexdigest() for number, one in enumerate(contents)}


def test_each_class_is_on_both_sides_in_proportion():
    hashes = hashes_of(range(400))
    truth = {name: number % 4 for number, name in enumerate(hashes)}
    sides = [Counter(truth[name] for name in side) for side in split.for_int8(hashes, truth)]
    assert sides == [dict.fromkeys(range(4), 16), dict.fromkeys(range(4), 84)]


def test_the_order_does_not_matter_and_copies_stay_together():
    contents = [*range(20), *range(10)]
    sides = [
        [{hashes[name] for name in side} for side in split.for_int8(hashes, {})]
        for hashes in (hashes_of(contents), hashes_of(contents[::-1]))
    ]
    assert sides[0] == sides[1]
    assert (len(sides[0][0]), len(sides[0][1]), sides[0][0] & sides[0][1]) == (10, 10, set())


@pytest.mark.parametrize("label_of", [int, str, lambda label: [{"category_id": 0}, {"category_id": label}]])
def test_a_rare_class_is_always_judged(label_of):
    labels = [0] * 20 + [1, 2, 3, 4, 5, 5, 6, 6]
    hashes = hashes_of(range(len(labels)))
    calibration, held_out = split.for_int8(hashes, dict(zip(hashes, map(label_of, labels), strict=True)))
    assert {label for name, label in zip(hashes, labels, strict=True) if name in held_out} == set(labels)
    assert len(calibration) == 12


@pytest.mark.parametrize("count", [1, 2, 3, 9, 128, 129, 1000])
def test_the_count_that_a_row_asks_for_holds_out_enough(count):
    hashes = hashes_of(range(split.examples_to_judge(count)))
    for truth in ({}, {name: number for number, name in enumerate(hashes)}):
        assert len(split.for_int8(hashes, truth)[1]) == count


@pytest.mark.parametrize("count", [10, 100, 1000])
def test_tune_has_three_disjoint_sets_and_copies_stay_together(count):
    hashes = hashes_of([*range(split.examples_to_judge(count, is_tuned=True))] * 2)
    data = Dataset(None, list(hashes), [], [], []).with_split(hashes)
    steps = [data.judged_by(SimpleNamespace(tuning=step)) for step in ("search", "verdict")]
    contents = [{hashes[name] for name in names} for names in (data.calibration, *steps)]
    assert sum(map(len, contents)) == len(set.union(*contents)) == len(hashes) // 2
    assert len(contents[2]) == count
