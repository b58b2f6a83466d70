import pandas as pd
import pytest

import harness
from harness.runner.host import conditions, machine

GREEDY = {
    "modest": "return module",
    "holds": "held = b'x' * 1_500_000_000; time.sleep(600)",
    "spikes": "len(b'x' * 1_500_000_000); return module",
    "delegates": "os.wait() if os.fork() else (bytearray([1]) * 1_500_000_000, time.sleep(600))",
}
# This backend creates the file "crowded" if another backend's process is alive while it compiles.
LONELY = """
import os, pathlib

def compile(module, example_inputs):
    others = [pid for file in pathlib.Path().glob("*.pid") if os.path.exists(f"/proc/{(pid := file.read_text())}")]
    pathlib.Path(__file__).with_suffix(".pid").write_text(str(os.getpid()))
    if others:
        pathlib.Path("crowded").touch()
    return module
"""


@pytest.mark.slow
@pytest.mark.fresh
def test_the_limit_holds_each_worker_with_its_compilers(sandbox):
    header = "import os, time\ndef compile(module, example_inputs):\n    "
    files = [sandbox.write(f"{name}.py", header + body) for name, body in GREEDY.items()]
    _, rows = sandbox.race("check", "tiny.py", "--memory-limit=1.3GB", "--timeout=100", backends=files, status=1)
    outcomes = {backend: row["symptom"] or row["status"] for (_, backend), row in rows.items()}
    assert outcomes == dict.fromkeys(GREEDY, "out_of_memory") | {"eager": "ok", "modest": "ok"}
    assert "--memory-limit is 1,300 MB" in rows["tiny", "holds"]["reason"]
    sandbox.wait_until(lambda: not sandbox.survivors())


def test_a_limit_that_no_worker_fits_in_is_bad_input(sandbox):
    assert (
        "--memory-limit is 50 MB"
        in sandbox.call("check", "tiny.py", "--backend=eager", "--memory-limit=50", status=2)[1]
    )


@pytest.mark.slow
def test_backends_that_do_not_fit_together_take_turns(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    monkeypatch.setattr(machine, "available_mb", lambda: 5.0)
    monkeypatch.setattr(conditions.Conditions, "heavy", False)  # other tests run beside this one
    files = [sandbox.write(f"{name}.py", LONELY) for name in ("one", "other")]
    with pytest.warns(UserWarning, match="timed in groups"):
        rows = harness.run("tiny.py", backends=files, device="cpu", quick=True, cache=sandbox.cache / "torchderby")
    assert not (sandbox.folder / "crowded").exists()
    assert (list(rows.status), rows.speedup_low.notna().all()) == (["ok"] * 3, True)
    assert any("timed in groups" in warning for warning in rows.attrs["warnings"])

    samples = pd.read_parquet(sandbox.folder / "results" / rows.attrs["run"] / "samples.parquet")
    orders = [list(calls.sort_values("started_ns").case.unique()) for _, calls in samples.groupby("process")]
    assert (len(orders), orders[0]) == (3, orders[1][::-1])


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "900000000", "memory.current": "700000000", "memory.stat": "anon 5\ninactive_file 100000000"},
        {
            "memory/memory.limit_in_bytes": "900000000",
            "memory/memory.usage_in_bytes": "700000000",
            "memory/memory.stat": "inactive_file 7\ntotal_inactive_file 60000000\ntotal_active_file 40000000",
        },
    ],
)
def test_a_containers_limit_counts_and_its_cached_files_do_not(sandbox, files):
    for name, text in files.items():
        sandbox.write(name, text)
    assert machine.available_mb(sandbox.folder) == 300
