"""Timing that goes badly, against the scripted workers and load of conftest.py."""

import itertools

import pytest

from harness.core import protocol
from harness.results.stats import schedule
from harness.runner.host.gpu import Gpu

STEADY = itertools.repeat


@pytest.fixture
def timed(fake, monkeypatch):
    """Times eager at 20 ms and the others at 10, unless they are scripted, in three trials of 15 rounds."""
    monkeypatch.setattr(schedule, "pilot", lambda *_: [15] * 3)
    fake.script("eager", 20)
    return lambda *more, **flags: fake.run("inductor", *more, budget=0.001, precision="fp32", **flags)


@pytest.fixture
def on_gpu(fake, timed, nvml):
    fake.gpu = True
    return timed


def falling(turns, gain=1):
    return (gain * (30 - 20 * turn / turns) for turn in range(turns))


@pytest.mark.parametrize(
    ("times", "compiles", "loads"),
    [([90] * 15, (), (2, 2, 0)), ([90] * 15, (1,), ()), (falling(15), (), ())],
    ids=["load", "recompilation", "warm-up"],
)
def test_rounds_that_are_bad_for_a_while_are_timed_again(fake, timed, times, compiles, loads):
    fake.script("inductor", itertools.chain(times, STEADY(10)), compiles)
    fake.loads = iter(loads)
    result = timed()
    row = result.rows["inductor"]
    assert (row.speedup, row.verdict, result.warnings) == (pytest.approx(2, rel=0.01), "faster", "")


def test_others_warm_up_only_after_a_backend_that_traces(fake, timed):
    fake.script("inductor", first_call_s=10)
    timed("tvm")
    steps = [(backend, type(request)) for backend, request in fake.sent(protocol.LoadBackend, protocol.WarmUp)]
    for trial in (steps[3:9], steps[9:]):
        assert set(trial[-2:]) == {("eager", protocol.WarmUp), ("tvm", protocol.WarmUp)}
        assert ("inductor", protocol.WarmUp) in trial


def test_load_that_stays_leaves_no_speed_up(fake, timed):
    fake.loads = STEADY(2)
    result = timed()
    assert [(row.speedup, row.speedup_low, row.vs_fastest, row.verdict) for row in result.rows.values()] == [
        (None, None, None, "unclear")
    ] * 2
    assert "no speed-up is given" in result.warnings
    assert [(note.code, note.model) for note in result.run.manifest.warning_notes] == [("busy-machine", "resnet50")]


@pytest.mark.parametrize("said", ["recompiled", "was still warming up"])
@pytest.mark.parametrize("bad", ["eager", "inductor"])
def test_no_speed_up_rests_on_a_backend_that_never_settles(fake, timed, bad, said):
    fake.script("tvm", 5)
    fake.script(bad, *(10, STEADY(1)) if said == "recompiled" else (itertools.cycle(falling(15)),))
    result = timed("tvm")
    row = result.rows["inductor"]
    assert f"{bad} {said}" in result.warnings
    assert {name for name, row in result.rows.items() if row.speedup} == (set() if bad == "eager" else {"eager", "tvm"})
    assert (row.verdict, row.rank, row.latency_ms > 0) == ("unclear", None, True)


def test_a_drift_that_all_share_is_no_warm_up(fake, timed):
    fake.script("eager", itertools.cycle(falling(15, 2)))
    fake.script("inductor", itertools.cycle(falling(15)))
    assert timed().rows["inductor"].speedup == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({}, None),
        ({"reasons": 0x40}, "throttled by heat"),
        ({"processes": [(pid, None) for pid in (97, 98, 99)]}, "other processes"),
    ],
)
def test_a_throttled_or_shared_gpu_leaves_no_speed_up(on_gpu, nvml, state, said):
    vars(nvml).update(state)
    result = on_gpu()
    row = result.rows["inductor"]
    assert (row.verdict, row.speedup is None) == (("unclear", True) if said else ("faster", False))
    assert said in result.warnings if said else not result.warnings


@pytest.mark.parametrize(
    ("state", "said"),
    [
        ({"free": 50e9}, None),
        ({"free": 25e9}, "40.0 GB of GPU memory together, and 38.2"),
        ({"mode": 3}, "exclusive-process"),
    ],
)
def test_backends_take_turns_by_what_is_free_on_the_gpu_or_by_its_mode(on_gpu, nvml, monkeypatch, state, said):
    vars(nvml).update(state)
    monkeypatch.setattr(Gpu, "taken_mb", lambda *_: 20_000)
    result = on_gpu()
    assert result.rows["inductor"].speedup == pytest.approx(2, rel=0.01)
    assert said in result.warnings if said else not result.warnings


def test_a_case_that_waits_on_launches_has_a_note(on_gpu):
    rows = on_gpu().rows
    assert ("kernel launches" in rows["eager"].note, rows["inductor"].note) == (True, None)
    assert (rows["eager"].device_ms, rows["eager"].host_latency_ms) == (9, 30)


def test_calibrate_plants_exactly_the_slowdown_that_it_states(fake):
    first, again, slowed = fake.run(verb="calibrate", slowdown="10%").run.rows
    assert again.latency_ms == pytest.approx(first.latency_ms, rel=0.002)
    assert slowed.latency_ms == pytest.approx(1.1 * first.latency_ms, rel=0.002)


def test_calls_are_compared_in_every_trial(fake, timed):
    result = timed()
    assert {row.timed_calls_compared for row in result.rows.values()} == {3 * 4}
    rounds = [bool(request.compared) for backend, request in fake.sent(protocol.TakeTurn) if backend == "eager"]
    assert all(any(rounds[start : start + 15]) for start in (0, 15, 30))


def test_a_row_whose_timed_calls_cannot_be_judged_keeps_its_time_and_has_no_verdict(fake, timed):
    fake.script("inductor", rechecks=["ok", "unverified"])
    row = timed().rows["inductor"]
    assert (row.status, row.latency_ms, row.verdict, row.rank) == ("unverified", pytest.approx(10, 0.01), None, None)


def test_the_time_is_that_of_the_users_mix(fake, timed):
    fake.script("eager", 20, work=[1] * 19 + [21])
    fake.script("inductor", 20, work=[1] * 20)
    rows = timed().rows
    assert (rows["eager"].latency_ms, rows["eager"].examples_timed) == (pytest.approx(40, rel=0.01), 20)
    inductor = rows["inductor"]
    assert 1.96 < inductor.speedup_low < inductor.speedup_high < 2.04


def test_many_examples_are_timed_by_an_even_sample_of_their_sizes(fake, timed):
    for backend in ("eager", "inductor"):
        fake.script(backend, 1, work=range(1, 244))
    result = timed()
    row = result.rows["inductor"]
    assert (row.examples_timed, row.latency_ms, row.verdict) == (27, pytest.approx(122, rel=0.01), "same")
    assert not result.warnings


def test_no_backend_is_timed_on_the_examples_if_one_remembers_answers(fake, timed):
    fake.script("eager", 20, work=[3] * 5)
    fake.script("inductor", 10, work=[0.01] * 5, remembers=True)
    result = timed()
    assert (result.rows["inductor"].speedup, result.rows["eager"].examples_timed) == (pytest.approx(2, rel=0.01), None)
    assert "inductor is much quicker on an input that it has seen" in result.warnings


def test_a_case_whose_worker_is_kept_has_exactly_its_own_speed(fake, timed):
    fake.script("eager", 20, first_call_s=10, info={"times_kernels": False})
    eager = timed().rows["eager"]
    assert (eager.speedup_low, eager.speedup_high) == (1, 1)


def test_a_worker_that_is_slow_to_start_serves_several_trials(fake, timed):
    fake.script("inductor", first_call_s=10, info={"times_kernels": False})
    result = timed("tvm")
    workers = {label: {call.worker for call in result.run.samples[row.case]} for label, row in result.rows.items()}
    assert (workers["inductor"], workers["tvm"]) == ({0}, {0, 1, 2})
    last = [request.is_last for backend, request in fake.sent(protocol.Recheck) if backend == "inductor"]
    assert last == [False, False, False, True]
    widths = {label: row.speedup_high / row.speedup - 1 for label, row in result.rows.items()}
    assert widths["tvm"] < 0.005 < 1.96 * 0.01 * (2 / 3) ** 0.5 < widths["inductor"] < 0.02


def test_a_kept_worker_is_replaced_in_a_long_timing(fake, monkeypatch):
    monkeypatch.setattr(schedule, "pilot", lambda *_: [30] * 12)
    fake.script("inductor", info={"times_kernels": False})
    result = fake.run("inductor", budget=0.001)
    assert 2 < len({call.worker for call in result.run.samples[result.rows["inductor"].case]}) < 12


def test_no_worker_is_kept_on_a_gpu(fake, on_gpu):
    fake.script("inductor", first_call_s=10, info={"times_kernels": False})
    result = on_gpu()
    assert {call.worker for call in result.run.samples[result.rows["inductor"].case]} == {0, 1, 2}


def test_a_kept_worker_that_goes_wrong_is_found_at_the_end(fake, timed):
    fake.script("inductor", first_call_s=10, info={"times_kernels": False}, rechecks=["ok"] * 3 + ["wrong"])
    row = timed().rows["inductor"]
    assert (row.status, row.speedup) == ("wrong", None)


def unsteady(ms):
    """The machine is 5% slower in each trial of 15 rounds than in the one before."""
    return (ms * 1.05 ** (turn // 15) for turn in itertools.count())


def test_an_unsteady_machine_widens_the_interval_between_unlike_backends(fake, timed):
    fake.script("eager", unsteady(20))
    fake.script("inductor", unsteady(10))
    row = timed().rows["inductor"]
    assert (row.speedup, row.verdict) == (pytest.approx(2, rel=0.01), "faster")
    assert 1.08 < row.speedup_high / row.speedup < 1.13


def test_an_unsteady_machine_slows_copies_of_a_backend_alike(fake, timed):
    fake.script("eager", (ms for ms in unsteady(20) for _ in range(3)))
    again = fake.run(verb="calibrate", budget=0.001).run.rows[1]
    assert (again.verdict, again.speedup_high / again.speedup < 1.01) == ("same", True)
