import platform
import subprocess
import sys
import time

import psutil
import pytest

from harness.core.errors import Failure
from harness.core.notes import Note
from harness.core.protocol import DescribeEnvironment
from harness.runner.host import conditions, machine
from harness.runner.processes.workers import WorkerPool


@pytest.mark.parametrize(
    ("files", "threads"),
    [
        ({"cpu.max": "250000 100000\n"}, 2),
        ({"cpu.max": "50000 100000\n"}, 1),
        ({"cpu.max": "max 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "300000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 8),
    ],
)
def test_threads_follow_affinity_and_quota(tmp_path, monkeypatch, files, threads):
    monkeypatch.setattr(machine, "usable_cpus", lambda: list(range(8)))
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert machine.usable_threads(tmp_path) == threads


@pytest.mark.parametrize(
    ("cpus", "counted", "said", "heavy"),
    [
        (2, {"others_s": 0.3}, None, False),
        (2, {"others_s": 3}, "busy: other programs took 0.30 cores", False),
        (2, {"others_s": 8}, "no speed-up", True),
        (8, {"others_s": 8}, None, False),
        (2, {"stolen_s": 2}, "stole 10%", False),
        (2, {"throttled_s": 4}, "throttled the run for 0.40 s", False),
        (2, {"overheats": 7}, "heat 7 times", False),
    ],
)
def test_what_the_machine_did_is_told_with_its_number(monkeypatch, cpus, counted, said, heavy):
    readings = iter([conditions.Counters(), conditions.Counters(wall_s=10, **counted)])
    monkeypatch.setattr(machine, "usable_cpus", lambda: list(range(cpus)))
    monkeypatch.setattr(conditions, "_read", lambda _: next(readings))
    watch = conditions.Conditions(threads=2)
    with watch.watching([]):
        pass
    assert [said in Note.of(warning).text for warning in watch.warnings()] == ([True] if said else [])
    assert watch.heavy == heavy


def test_another_programs_work_is_counted():
    before = conditions._read([])
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert conditions._read([]).others_s - before.others_s > 0.3


@pytest.mark.parametrize(
    ("name", "text"),
    [("cpu.stat", "nr_throttled 9\nthrottled_usec 2500000\n"), ("cpu/cpu.stat", "throttled_time 2500000000")],
)
def test_throttling_is_read_from_either_kind_of_control_group(tmp_path, name, text):
    (tmp_path / "cpu").mkdir()
    (tmp_path / name).write_text(text)
    assert machine.throttled_s(tmp_path) == pytest.approx(2.5)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the settings are glibc's")
def test_workers_do_not_fault_freed_memory_in_again():
    script = """
import resource
def call(): return len([bytearray(1 << 20) for _ in range(40)])
call()
before = resource.getrusage(0).ru_minflt
call()
print(resource.getrusage(0).ru_minflt - before)
"""
    with WorkerPool(threads=1) as pool:
        assert int(subprocess.check_output([sys.executable, "-c", script], env=pool.environment)) < 1000


def test_a_paused_worker_is_stopped_until_it_is_asked():
    with WorkerPool(threads=1) as pool:
        worker = pool.start(pool.scratch / "worker.log")
        worker.pause()
        deadline = time.monotonic() + 30
        while psutil.Process(worker.pid).status() != psutil.STATUS_STOPPED:
            assert time.monotonic() < deadline
        assert "torch" in worker.call(DescribeEnvironment(), 60).packages
    assert not psutil.pid_exists(worker.pid)


def test_a_worker_that_fills_the_machine_is_stopped(monkeypatch):
    full = psutil.virtual_memory()._replace(total=200_000_000, available=1_000_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)
    with WorkerPool(threads=1) as pool, pytest.raises(Failure) as raised:
        pool.start(pool.scratch / "worker.log").call(DescribeEnvironment(), 60)
    assert (raised.value.stage, raised.value.symptom) == ("load", "out_of_memory")
