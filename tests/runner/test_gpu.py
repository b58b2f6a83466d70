"""Test the GPU readings against a fake driver, which has the signatures and errors of the real NVML bindings."""

import os
import subprocess
import sys
from types import SimpleNamespace
from unittest.mock import create_autospec

import pynvml
import pytest

from harness.core.errors import BadInput
from harness.runner.host import conditions, gpu, machine
from harness.runner.options import values
from harness.runner.processes.workers import WorkerPool

OURS = [SimpleNamespace(pid=os.getpid(), pids=lambda pid=pid: [pid]) for pid in (11, 12)]


def watched(card, turns=10):
    readings = gpu.GpuConditions(card)
    for _ in range(turns):
        readings.after_turn()
    readings.count_others(OURS)
    readings.measure_while_paused()
    return readings


def test_its_settings_are_described(nvml):
    assert vars(gpu.Gpu("a", 0).describe()) == {
        "driver": "580.1",
        "max_sm_mhz": 1980,
        "max_memory_mhz": 2619,
        "power_limit_w": 700,
        "mig": False,
        "compute_mode": "default",
    }


def test_a_mig_instance_has_its_own_memory_and_its_cards_settings(nvml, monkeypatch):
    nvml.handles = {"MIG-a": "instance"}
    parent = create_autospec(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, return_value="card")
    monkeypatch.setattr(pynvml, "nvmlDeviceGetDeviceHandleFromMigDeviceHandle", parent)
    card = gpu.Gpu("a", 0)
    assert (card.describe().mig, card.free_mb()) == (True, 70_000)
    pynvml.nvmlDeviceGetMemoryInfo.assert_called_with("instance")
    pynvml.nvmlDeviceGetEnforcedPowerLimit.assert_called_with("card")


def test_a_driver_that_tells_nothing_is_no_fault(nvml):
    nvml.handles = {}
    card = gpu.Gpu("a", 8000)
    assert (card.free_mb(), card.taken_mb(11, 8000), card.describe().power_limit_w) == (8000, None, None)
    assert not watched(card).heavy


@pytest.mark.parametrize(("processes", "taken_mb"), [([(11, 600e6), (99, 5e9)], 600), ([(99, 600e6)], 900), ([], 900)])
def test_a_workers_memory_is_known_even_where_its_id_is_hidden(nvml, processes, taken_mb):
    nvml.processes = processes
    assert gpu.Gpu("a", 0).taken_mb(11, free_before_mb=70_900) == pytest.approx(taken_mb)


@pytest.mark.parametrize(
    ("pids", "utilisation", "said"),
    [
        ([11, 12], 0, None),
        ([11, 12, os.getpid()], 0, None),  # harness.run, from a program that has used the GPU
        ([11, 12, 99], 0, "using the GPU (up to 1 at a time)"),
        ([11, 99], 0, "using the GPU (up to 1 at a time)"),
        ([901, 902], 3, None),  # in a container, with the host's ids
        ([901, 902, 903, 904], 0, "using the GPU (up to 2 at a time)"),
        ([], 60, "kept the GPU 60% busy"),
    ],
)
def test_another_user_is_noticed(nvml, monkeypatch, pids, utilisation, said):
    monkeypatch.setattr(gpu, "_has_context", lambda: False)
    nvml.processes, nvml.utilisation = [(pid, None) for pid in pids], utilisation
    readings = watched(gpu.Gpu("a", 0))
    assert [said in warning for warning in readings.warnings()] == ([True] if said else [])
    assert readings.heavy == bool(said)


@pytest.mark.parametrize(
    ("reason", "said"),
    [
        ("GpuIdle", None),
        ("ApplicationsClocksSetting", None),
        ("HwSlowdown", "a hardware slowdown"),
        ("HwThermalSlowdown", "heat"),
    ],
)
def test_throttling_is_told_by_its_cause(nvml, reason, said):
    nvml.reasons = getattr(pynvml, f"nvmlClocksThrottleReason{reason}")
    readings = watched(gpu.Gpu("a", 0))
    assert (readings.heavy, readings.describe().throttled) == (bool(said), {said: 1.0} if said else {})
    assert readings.describe().sm_mhz == [1980, 1980]


@pytest.mark.parametrize(
    ("mhz", "also", "cause", "withheld"),
    [
        (1485, 0, "its power limit", False),
        (700, 0, "a collapsed clock", True),
        (1485, pynvml.nvmlClocksThrottleReasonSwThermalSlowdown, "heat", True),
    ],
)
def test_the_power_limit_alone_is_reported_and_withholds_nothing(nvml, mhz, also, cause, withheld):
    nvml.reasons, nvml.clocks = pynvml.nvmlClocksThrottleReasonSwPowerCap | also, {pynvml.NVML_CLOCK_SM: mhz}
    readings = watched(gpu.Gpu("a", 0))
    assert (readings.heavy, readings.describe().throttled) == (withheld, {cause: 1.0})
    (warning,) = readings.warnings()
    assert (cause in warning, "no speed-up" in warning) == (True, withheld)


@pytest.mark.parametrize(("others", "ours", "heavy"), [(12, 1, False), (15.6, 1, True), (12, 8, True)])
def test_only_the_cores_that_a_gpu_run_uses_need_be_free(nvml, monkeypatch, others, ours, heavy):
    readings = iter([conditions.Counters(), conditions.Counters(wall_s=10, others_s=10 * others, ours_s=10 * ours)])
    monkeypatch.setattr(machine, "usable_cpus", lambda: list(range(16)))
    monkeypatch.setattr(conditions, "_read", lambda _: next(readings))
    watch = conditions.Conditions(16, gpu.Gpu("a", 0))
    with watch.watching([]):
        pass
    assert watch.heavy == heavy


@pytest.mark.parametrize(("visible", "index", "chosen"), [(None, 2, "2"), ("3, GPU-b", 1, "GPU-b"), ("3", 1, "")])
def test_a_gpu_is_counted_among_the_visible_ones(monkeypatch, visible, index, chosen):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    with WorkerPool(threads=1, gpu_index=values.device(f"cuda:{index}")[1]) as pool:
        assert pool.environment["CUDA_VISIBLE_DEVICES"] == chosen


@pytest.mark.parametrize("device", ["cuda:", "cuda:-1", "cpu:0", "gpu", "cuda:1,2"])
def test_a_device_that_is_none_is_refused(device):
    with pytest.raises(BadInput, match="cuda:N"):
        values.device(device)


def test_a_worker_does_without_nvml():
    """In another Python it has only what that one has installed."""
    code = "import sys; sys.modules['pynvml'] = None; from harness.worker.service import Service; "
    code += "from harness.core import protocol; "
    subprocess.run([sys.executable, "-c", code + "Service(print).answer(protocol.DescribeEnvironment())"], check=True)
