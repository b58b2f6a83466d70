"""Real workers, forked from real servers."""

import os
import signal

import psutil
import pytest

from harness.causes import reading
from harness.core.errors import Failure
from harness.core.protocol import MARK, DescribeEnvironment
from harness.runner.processes.launcher import Interpreter
from harness.runner.processes.workers import WorkerPool

pytestmark = pytest.mark.slow


def started(pool, name, *libraries):
    worker = pool.start(pool.scratch / f"{name}.log", interpreter=Interpreter(1, libraries=libraries))
    assert "torch" in worker.call(DescribeEnvironment(), 60).packages
    return worker


@pytest.fixture
def pool():
    with WorkerPool(threads=1) as pool:
        yield pool


def test_workers_share_a_server_but_no_group_or_mark(pool):
    first, second = started(pool, "first"), started(pool, "second", "colorsys")
    processes = [psutil.Process(worker.pid) for worker in (first, second)]
    server = processes[0].parent()
    assert processes[1].parent().parent() == server
    assert [os.getpgid(process.pid) for process in processes] == [first.pid, second.pid]
    assert len({process.environ()[MARK] for process in (server, *processes)}) == 3

    first.close()
    assert second.call(DescribeEnvironment(), 60)


def test_a_server_that_fails_costs_no_row_but_those_of_its_workers(pool):
    started(pool, "unimportable", "no_such_library").close()
    worker = started(pool, "first")
    for pid in (psutil.Process(worker.pid).ppid(), worker.pid):
        os.kill(pid, signal.SIGKILL)
    with pytest.raises(Failure, match="SIGKILL") as raised:
        worker.call(DescribeEnvironment(), 60)
    assert reading.cause_of(raised.value.reason).cause == "out-of-memory"  # as `explain --log` would read the message
    assert started(pool, "second").alive


def test_a_server_whose_import_hangs_is_killed_and_its_workers_start_anew(pool, monkeypatch):
    (pool.scratch / "hangs.py").write_text("import time; time.sleep(3600)")
    pool.environment["PYTHONPATH"] = str(pool.scratch)
    bystander = started(pool, "first")
    monkeypatch.setattr("harness.runner.processes.launcher.START_TIMEOUT_S", 1)
    assert started(pool, "second", "hangs", "colorsys").alive
    pool.wait_until_idle()
    assert bystander.call(DescribeEnvironment(), 60)


READS_ITS_SETTINGS = """
import os
os.environ["TORCHDYNAMO_VERBOSE"] = "1"
import torch, torch._dynamo
assert torch._dynamo.config.verbose

def build():
    return torch.nn.Linear(4, 4).eval(), (torch.randn(2, 4),)
"""


@pytest.mark.fresh
def test_what_a_model_sets_before_its_imports_holds_in_every_worker(sandbox):
    _, rows = sandbox.race("check", sandbox.write("net.py", READS_ITS_SETTINGS), backends=["onnxruntime"])
    assert [row["status"] for row in rows.values()] == ["ok", "ok"]
