import json
import os
import signal
import time

import pandas as pd
import psutil
import pytest

# In its second process, when the first generation's rounds are stored, this starts a child and hangs.
STALLS = """
import pathlib, subprocess, time

def compile(module, example_inputs):
    if pathlib.Path("compiled").exists():
        subprocess.Popen(["sleep", "600"])
        pathlib.Path("stalled").touch()
        time.sleep(600)
    pathlib.Path("compiled").touch()
    return module
"""


def wait_until(condition):
    deadline = time.monotonic() + 180
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_what_is_done_is_kept_and_no_process_stays(desk, number, status):
    (scratch := desk.folder / "tmp").mkdir()
    backend = desk.write("stalls.py", STALLS)
    process = desk.start("run", "tiny.py", "--quick", "--device=cpu", "--backend", backend, TMPDIR=str(scratch))
    wait_until((desk.folder / "stalled").exists)
    family = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, number)
    _, err = process.communicate()
    assert process.returncode == status
    assert "Traceback" not in err
    wait_until(lambda: all(map(gone, family)))
    assert not list(scratch.iterdir())

    (folder,) = (desk.folder / "results").iterdir()
    rows = pd.read_parquet(folder / "cases.parquet")
    assert list(rows.status) == ["ok", "ok"]
    assert rows.verdict.isna().all()
    assert rows.latency_ms.notna().all() == (number == signal.SIGINT)
    assert set(pd.read_parquet(folder / "samples.parquet").case) == set(rows.case)
    assert not json.loads((folder / "run.json").read_text())["finished"]
