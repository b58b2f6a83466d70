import subprocess
import sys
import time

import psutil
import pytest

from harness.core.errors import Failure
from harness.runner import machine, neighbours
from harness.runner.workers import Crew, Worker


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
    assert machine.thread_budget(tmp_path) == threads


@pytest.mark.parametrize(("cpus", "others_s", "heavy"), [(2, 1, False), (2, 8, True), (8, 8, False)])
def test_load_is_heavy_when_it_takes_cores_that_we_need(monkeypatch, cpus, others_s, heavy):
    monkeypatch.setattr(machine, "usable_cpus", lambda: list(range(cpus)))
    monkeypatch.setattr(neighbours, "_others_s", lambda _, readings=iter([0, others_s]): next(readings))  # noqa: B008
    monkeypatch.setattr(neighbours, "time", type("Clock", (), {"monotonic": iter([0, 10]).__next__}))
    watch = neighbours.Neighbours(threads=2)
    with watch.watching([]):
        pass
    assert watch.heavy == heavy


def test_another_programs_work_is_counted():
    before = neighbours._others_s([])
    subprocess.run([sys.executable, "-c", "import time\nwhile time.process_time() < 0.5: pass"], check=True)
    assert neighbours._others_s([]) - before > 0.3


def test_a_paused_worker_is_stopped_until_it_is_asked():
    with Crew(threads=1) as crew:
        worker = Worker(crew, crew.scratch / "worker.log")
        worker.pause()
        deadline = time.monotonic() + 30
        while psutil.Process(worker.pid).status() != psutil.STATUS_STOPPED:
            assert time.monotonic() < deadline
        assert "commit" in worker.ask("describe_torch", "load", 60)
    assert not psutil.pid_exists(worker.pid)


def test_a_worker_that_fills_the_machine_is_stopped(monkeypatch):
    full = psutil.virtual_memory()._replace(total=200_000_000, available=1_000_000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: full)
    with Crew(threads=1) as crew, pytest.raises(Failure) as raised:
        Worker(crew, crew.scratch / "worker.log").ask("describe_torch", "compile", 60)
    assert (raised.value.stage, raised.value.symptom) == ("compile", "out_of_memory")
