"""Count how often an interval gives the wrong status, on simulated agreements whose true error is known."""

import numpy as np
import pytest
from scipy import stats

from harness.core.verdict import Accuracy
from harness.verify import estimates, task_intervals
from harness.verify.task_intervals import Finding

RUNS = 400
MAX_RATE = 0.07  # The nominal 5%, and two standard errors of a count over `RUNS`.


def answers(random, count, error):
    return estimates.share(random.random(count) < error)


def boxes_lost_by_whole_images(random, count, error):
    boxes = 1 + random.geometric(0.1, count)
    return estimates.share(boxes * (random.random(count) < error), boxes)


def skewed_errors(random, count, error):
    return estimates.mean_error(random.gamma(0.5, error / 0.5, count), 0.05)


def relative_squared_errors(random, count, error):
    ratios = random.normal(0, error, count) ** 2 / random.normal(size=count).var()
    return estimates.over_variance(estimates.mean_error(ratios, 0.05**2), count).mapped(np.sqrt)


def fall_in_accuracy(random, count, error):
    kind = random.choice(4, count, p=[error + 0.01, 0.01, 0.1, 0.88 - error])  # lost, gained, never right, always right
    before, after = (np.isin(kind, right).astype(float) for right in ([0, 3], [1, 3]))
    return estimates.fall(
        *(Accuracy(metric="top-1", value=side.mean(), examples=count, parts=side.tolist()) for side in (before, after))
    )


SAMPLES = [answers, boxes_lost_by_whole_images, skewed_errors, relative_squared_errors, fall_in_accuracy]


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("count", [12, 100, 500])
def test_an_error_at_the_allowance_is_seldom_called_ok_or_wrong(sample, count):
    random = np.random.default_rng(0)
    findings = [Finding(sample(random, count, 0.05), 0.05) for _ in range(RUNS)]
    assert np.mean([finding.is_within for finding in findings]) <= MAX_RATE
    assert np.mean([finding.is_beyond for finding in findings]) <= MAX_RATE


@pytest.mark.parametrize("sample", SAMPLES)
@pytest.mark.parametrize("error", [0.015, 0.15])
def test_the_number_of_examples_that_is_asked_for_usually_decides_rightly(sample, error):
    random = np.random.default_rng(0)
    growths = [sample(random, 20, error).growth_to_decide(0.05) for _ in range(25)]
    findings = [Finding(sample(random, round(20 * np.median(growths)), error), 0.05) for _ in range(100)]
    within, beyond = np.mean([(finding.is_within, finding.is_beyond) for finding in findings], axis=0)
    right, mistaken = (within, beyond) if error < 0.05 else (beyond, within)
    assert right >= 0.4 and mistaken == 0


@pytest.mark.parametrize(("differing", "count"), [(0, 10), (3, 12), (40, 500), (7, 7)])
def test_a_share_of_answers_has_clopper_and_pearsons_interval(differing, count):
    expected = stats.binomtest(differing, count).proportion_ci(0.9)
    assert estimates.share(np.arange(count) < differing).bounds(1) == pytest.approx(tuple(expected))


def test_one_image_with_many_boxes_is_one_example():
    finding = Finding(estimates.share([1000] + [0] * 20, [1000] + [1] * 20), 0.1)
    assert not finding.is_beyond and not finding.is_within


@pytest.mark.parametrize("classes", [3, 1000])
def test_many_classes_bring_no_false_alarms(classes):
    random = np.random.default_rng(0)
    for _ in range(10):
        by_class = {
            label: [(differs, 1) for differs in random.random(random.geometric(0.2)) < 0.02] for label in range(classes)
        }
        assert task_intervals.worst_class(by_class, 0.05, {}, np.inf, 1) is None
