import json
import os
import signal

import pandas as pd
import pytest

from harness.cli.main import main

pytestmark = pytest.mark.slow

# In its second process, when the first trial's rounds are stored, this backend starts a child and hangs.
STALLS = """
import pathlib, subprocess, time

def compile(module, example_inputs):
    if pathlib.Path("compiled").exists() and not pathlib.Path("stalled").exists():
        subprocess.run("setsid sleep 600 &", shell=True)
        pathlib.Path("stalled").touch()
        time.sleep(600)
    pathlib.Path("compiled").touch()
    return module
"""


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 130), pytest.param(signal.SIGKILL, -9, marks=pytest.mark.fresh)]
)
def test_what_is_done_is_kept_and_no_process_stays(sandbox, capsys, number, status):
    (scratch := sandbox.folder / "tmp").mkdir()
    backend = sandbox.write("stalls.py", STALLS)
    process = sandbox.start("run", "tiny.py", "--quick", "--device=cpu", "--backend", backend, TMPDIR=str(scratch))
    sandbox.wait_until((sandbox.folder / "stalled").exists)
    (folder,) = (sandbox.folder / "results").iterdir()
    assert main(["run", "--resume", str(folder)]) == 2
    assert "it is still running" in capsys.readouterr().err

    os.killpg(process.pid, number)
    said = "".join(process.communicate())
    assert process.returncode == status
    assert "Traceback" not in said
    assert f"torchderby run --resume results/{folder.name}" in said
    sandbox.wait_until(lambda: not sandbox.survivors())
    assert not list(scratch.iterdir())

    rows, samples = (pd.read_parquet(folder / f"{name}.parquet") for name in ("cases", "samples"))
    assert list(rows.status) == ["ok", "ok"]
    assert rows.verdict.isna().all()
    assert rows.latency_ms.notna().all() == (number == signal.SIGINT)
    assert set(samples.case) == set(rows.case)
    assert not json.loads((folder / "run.json").read_text())["finished"]

    if number == signal.SIGINT:  # A case whose timing was cut short does not count as done.
        assert sandbox.race("run", "--resume=latest")[0] == folder
        again = pd.read_parquet(folder / "samples.parquet")
        assert (again.process.nunique(), again.started_ns.min() > samples.started_ns.max()) == (3, True)
        assert not json.loads((folder / "run.json").read_text()).get("cut_short")
