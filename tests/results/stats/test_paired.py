import numpy as np
import pytest

from harness.results.stats import paired


def test_no_changed_answer_still_has_an_interval_that_narrows_with_more_examples():
    few, many = (paired.interval(0, [1, 0] * count, [1, 0] * count) for count in (10, 1000))
    assert few[0] < many[0] < 0 < many[1] < few[1]


@pytest.mark.parametrize("kind", ["right or wrong", "scores"])
def test_the_interval_covers_the_true_change(kind):
    generator, covered = np.random.default_rng(0), 0
    for _ in range(400):
        if kind == "scores":
            before = generator.normal(0.5, 0.2, 10)
            after = before + generator.normal(-0.04, 0.02, 10)
        else:
            before = generator.random(200) < 0.8
            after = before & (generator.random(200) > 0.05)
        low, high = paired.interval(after.mean() - before.mean(), (1.0 * before).tolist(), (1.0 * after).tolist())
        covered += low <= -0.04 <= high
    assert 0.92 < covered / 400 < 0.99
