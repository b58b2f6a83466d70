import fcntl
import json
import os
import time
from contextlib import ExitStack

import psutil
import pytest

from harness.runner.host.lock import MachineLock
from harness.runner.progress import Progress


class Impatient(Progress):
    def waiting(self, message):
        raise TimeoutError(message)


@pytest.mark.parametrize("held", ["building", "timing"])
@pytest.mark.parametrize("wanted", ["building", "timing"])
def test_only_builds_share_the_machine(tmp_path, held, wanted):
    first, second = (MachineLock(tmp_path / "new" / "lock", Impatient()) for _ in range(2))
    with getattr(first, held)(), ExitStack() as stack:
        if "timing" in (held, wanted):
            stack.enter_context(pytest.raises(TimeoutError, match=f"waiting for another run.*process {os.getpid()} "))
        with getattr(second, wanted)():
            pass
    with second.timing():
        assert (tmp_path / "new" / "lock").stat().st_mode & 0o777 == 0o444


def test_background_work_is_finished_only_for_a_run_that_is_waiting(tmp_path):
    finished = []
    lock = MachineLock(tmp_path / "lock", Progress(), lambda: finished.append(True))
    with lock.building():
        pass
    assert not finished
    with (tmp_path / "lock.queue").open() as queue, lock.building():
        fcntl.flock(queue, fcntl.LOCK_EX)
    assert finished


@pytest.mark.slow
@pytest.mark.fresh
def test_a_run_waits_and_says_so_then_finishes(sandbox):
    with MachineLock(sandbox.folder / "lock", Progress()).timing():
        process = sandbox.start("check", "tiny.py", "--backend=eager", "--device=cpu", "--json", "--lock=lock")
        assert "waiting for another run" in process.stderr.readline()
        time.sleep(1)
        assert not [child for child in psutil.Process(process.pid).children() if "harness.worker" in child.cmdline()]
    assert json.loads(process.communicate()[0])["results"][0]["status"] == "ok"
