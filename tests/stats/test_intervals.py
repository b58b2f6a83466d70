import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness.core.rows import Sample
from harness.stats.intervals import Speedup, percentile_ms, speedup
from harness.stats.schedule import schedule_for, turn_for


def simulate(rng, ratio, luck, generations=3, rounds=8):
    """Two contestants on a machine that drifts, with bursts, and with luck of its own for each process."""
    drift = rng.normal(0, 0.3, (generations, rounds, 1))
    sides = []
    for level in (np.log(2e7), np.log(2e7 / ratio)):
        noise = rng.normal(0, 0.03, (generations, rounds, 3)) + (rng.random((generations, rounds, 1)) < 0.05)
        times = np.exp(level + drift + noise + rng.normal(0, luck, (generations, 1, 1)))
        sides.append([Sample("", g, g * rounds + r, c, 0, int(ns)) for (g, r, c), ns in np.ndenumerate(times)])
    return sides


@pytest.mark.parametrize("luck", [0, 0.01, 0.1])
def test_the_interval_covers_the_truth(luck):
    rng = np.random.default_rng(0)
    found = [speedup(*simulate(rng, 1.5, luck)) for _ in range(300)]
    assert np.mean([one.low <= 1.5 <= one.high for one in found]) >= 0.93
    assert np.median([one.ratio for one in found]) == pytest.approx(1.5, rel=0.02)


def test_shared_drift_cancels():
    rng = np.random.default_rng(0)
    verdicts = [speedup(*simulate(rng, 1.15, luck=0.005)).verdict for _ in range(100)]
    assert verdicts.count("faster") >= 70
    assert "slower" not in verdicts


@given(st.integers(0, 1000))
def test_swapping_the_sides_inverts_the_interval(seed):
    first, second = simulate(np.random.default_rng(seed), 2, 0.02)
    assert speedup(first, second).low * speedup(second, first).high == pytest.approx(1)


def test_too_few_generations_give_no_interval():
    found = speedup(*simulate(np.random.default_rng(0), 2, 0, generations=2))
    assert (found.low, found.high, found.verdict) == (None, None, "unclear")
    assert speedup([], []) is None


@pytest.mark.parametrize(
    ("low", "high", "verdict"),
    [(1.011, 1.02, "faster"), (0.5, 0.989, "slower"), (0.975, 1.025, "same"), (1.005, 1.2, "unclear")],
)
def test_verdicts(low, high, verdict):
    assert Speedup((low + high) / 2, low, high).verdict == verdict


@pytest.mark.parametrize(("percent", "needed"), [(50, 1), (90, 64), (99, 662)])
def test_percentiles_wait_for_enough_calls(percent, needed):
    samples = [Sample("", 0, 0, 0, 0, 2_000_000)] * needed
    assert percentile_ms(samples, percent) == 2
    assert percentile_ms(samples[1:], percent) is None


@given(st.lists(st.floats(1e-7, 100), min_size=1, max_size=5), st.floats(0.1, 1000), st.booleans())
def test_every_schedule_spans_three_generations(calls_s, restart_s, quick):
    schedule = schedule_for(calls_s, restart_s, quick)
    assert schedule.generations >= 3
    assert schedule.rounds >= 2


def test_only_quick_calls_are_warmed_before_each_turn():
    assert turn_for(0.016).warm_s > 0
    assert (turn_for(3).warm_s, turn_for(3).calls) == (0, 1)
