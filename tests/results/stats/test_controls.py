import numpy as np
import pytest

from harness.results.stats import controls

TURNS = [(trial, 10 * trial + number) for trial in range(10) for number in range(10)]


def simulated(random, slowdown=0.0, follows=(0.7, 0.3), day=0.05):
    """Two things wander on the machine. A run ends with intervals of about ±2.3%, the default goal."""
    states = random.normal(0, day, (2, 1)) + np.repeat(random.normal(0, 0.1, (2, 10)), 10, axis=1)
    states += random.normal(0, 0.05, (2, 100))

    def seen(levels, between_processes, scatter):
        noise = np.repeat(random.normal(0, between_processes, 10), 10) + random.normal(0, scatter, 100)
        return dict(zip(TURNS, levels + noise, strict=True))

    busy = sum(follows)
    case = seen(np.log1p(slowdown) + np.array(follows) @ states, 0.022 * busy + 1e-3, 0.06 * busy + 1e-3)
    return controls.Timings(case, {name: seen(state, 0.01, 0.03) for name, state in zip("ab", states, strict=True)})


def alarms(pairs, **new):
    """As a gate with two cases would raise them for one."""
    random, count = np.random.default_rng(0), 0
    for _ in range(pairs):
        old = {name: value for name, value in new.items() if name != "slowdown"}
        change = controls.change(simulated(random, **old), simulated(random, **new)).as_ratio(0.01 / 2)
        count += change.ratio > 1.05 and change.low > 1
    return count / pairs


def test_the_gate_meets_its_design():
    assert alarms(500) <= 0.01 / 2
    assert alarms(500, slowdown=0.1) >= 0.97


def test_a_case_that_only_waits_is_not_adjusted():
    assert alarms(100, follows=(0, 0), day=0.2) == 0
    assert alarms(100, follows=(0, 0), day=0.2, slowdown=0.1) >= 0.97


def test_the_weights_find_what_a_case_follows():
    weights = controls.adjusted(simulated(np.random.default_rng(1), follows=(0.9, 0.1)))[1]
    assert weights == pytest.approx({"a": 0.9, "b": 0.1}, abs=0.15)


def test_one_stalled_process_does_not_blind_the_gate():
    random = np.random.default_rng(2)
    old, new = simulated(random), simulated(random, slowdown=0.1)
    old.case.update({turn: level + 0.7 for turn, level in old.case.items() if turn[0] == 4})
    assert controls.change(old, new).as_ratio(0.005).low > 1


def test_two_trials_give_no_interval():
    run = simulated(np.random.default_rng(3))
    assert controls.change(run, controls.Timings({turn: run.case[turn] for turn in TURNS[:20]}, run.controls)) is None


def test_the_interval_covers_the_truth_if_few_trials_differ_widely():
    generator = np.random.default_rng(0)

    def run(trials, scatter):
        turns = [(trial, number) for trial in range(trials) for number in range(10)]
        machine = generator.normal(0, 0.08, (trials, 1)) + generator.normal(0, 0.04, (trials, 10))
        offsets = generator.normal(0, scatter, (4, trials, 1)) + generator.normal(0, 0.02, (4, trials, 10))
        case, *others = (dict(zip(turns, (machine + own).ravel(), strict=True)) for own in offsets)
        return controls.Timings(case, dict(zip("abc", others, strict=True)))

    estimates = [controls.change(run(8, 0.008), run(3, 0.09)) for _ in range(200)]
    assert sum(abs(one.centre) <= one.half_width() for one in estimates) >= 176
