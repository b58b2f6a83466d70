"""One real run, against backends that raise, crash, hang and lie."""

import json

import pandas as pd
import psutil
import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timed]

BACKENDS = {
    "honest": "print('noise on stdout'); return module",
    "slow": "return lambda x: (time.sleep(0.01), module(x))[1]",
    "raises": "raise ValueError('no such operator')",
    "exits": "os._exit(7)",
    "segfaults": "return lambda x: ctypes.string_at(0)",
    "hangs": "open('child.pid', 'w').write(str(subprocess.Popen(['sleep', '600']).pid)); time.sleep(600)",
    "greedy": "return lambda x: torch.empty(1 << 60, dtype=torch.uint8)",
    "killed": "os.kill(os.getpid(), 9)",
    "lies": "return lambda x: module(x) * 1.001",
    "tires": "n = itertools.count(); return lambda x: module(x) + (next(n) > 140)",
    "dies_late": "n = itertools.count(); return lambda x: module(x) if next(n) < 140 else os.abort()",
    "restless": "n = itertools.count(); f = torch.compile(lambda x: x + 0, backend='eager'); "
    "return lambda x: (next(n) % 100 or torch.compiler.reset(), f(module(x)))[1]",
    "hogs": "torch.set_num_threads(3); return module",
}


@pytest.fixture(scope="module")
def race(shared_sandbox):
    header = "import ctypes, itertools, os, subprocess, time, torch\ndef compile(module, example_inputs):\n    "
    files = [shared_sandbox.write(f"{name}.py", header + body) for name, body in BACKENDS.items()]
    shared_sandbox.write("suites/__init__.py", "raise ImportError('a folder of the user shadows the package')")
    folder, rows = shared_sandbox.race("run", "tiny.py", "--threads=1", "--timeout=10", "--budget=20", backends=files)
    return folder, {backend: row for (_, backend), row in rows.items()}


@pytest.mark.parametrize(
    ("backend", "stage", "symptom", "said"),
    [
        ("raises", "compile", "error", "no such operator"),
        ("exits", "compile", "crash", "status 7"),
        ("segfaults", "run", "crash", "SIGSEGV"),
        ("hangs", "compile", "timeout", "10 s"),
        ("greedy", "run", "out_of_memory", "allocate"),
        ("killed", "compile", "out_of_memory", "SIGKILL"),
        ("dies_late", "run", "crash", "SIGABRT"),
        ("hogs", "run", "error", "threads = 3"),
    ],
)
def test_a_fault_costs_one_row(race, backend, stage, symptom, said):
    folder, rows = race
    row = rows[backend]
    assert (row["status"], row["stage"], row["symptom"]) == ("failed", stage, symptom)
    assert said in row["reason"]
    assert said in (folder / row["log"]).read_text()
    assert (row["batch"], row["size"], row["threads"], row["latency_ms"], row["verdict"]) == (2, "12x10", 1, None, None)


def test_a_hung_backend_leaves_no_child(race):
    pid = int((race[0].parents[1] / "child.pid").read_text())
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("backend", "said"), [("lies", "output is"), ("tires", "At the end of timing")])
def test_a_wrong_backend_gets_no_time(race, backend, said):
    row = race[1][backend]
    assert (row["status"], row["speedup"], row["verdict"]) == ("wrong", None, None)
    assert row["error"] > row["error_budget"]
    assert said in row["reason"]


def test_the_others_finish(race):
    rows = race[1]
    for row in (rows[name] for name in ("eager", "honest", "slow")):
        assert (row["status"], row["baseline"]) == ("ok", rows["eager"]["case"])
        assert row["speedup_low"] <= row["speedup"] <= row["speedup_high"]
        assert min(row[cost] for cost in ("build_s", "first_call_ms", "build_memory_mb", "run_memory_mb")) > 0
    assert rows["slow"]["latency_ms"] >= 10
    assert (rows["eager"]["verdict"], rows["slow"]["verdict"], rows["slow"]["rank"]) == ("same", "slower", 3)


def test_a_backend_that_keeps_compiling_gets_no_speed_up(race):
    warnings = json.loads((race[0] / "run.json").read_text())["warnings"]
    assert [text.split()[1] for text in warnings if "recompiled" in text] == ["restless"]
    row = race[1]["restless"]
    assert (row["status"], row["speedup"], row["verdict"], row["rank"]) == ("ok", None, "unclear", None)


def test_rounds_are_shuffled_over_trials_and_never_overlap(race):
    folder, rows = race
    samples = pd.read_parquet(folder / "samples.parquet").sort_values("started_ns")
    assert list(samples) == ["case", "process", "round", "call", "started_ns", "duration_ns", "example", "worker"]
    assert samples.process.nunique() >= 3
    assert samples.process.is_monotonic_increasing
    assert (samples.started_ns.diff() >= samples.duration_ns.shift()).iloc[1:].all()
    assert samples.groupby("round").case.first().nunique() > 1
    median_ms = samples[samples.case == rows["slow"]["case"]].duration_ns.median() / 1e6
    assert rows["slow"]["latency_ms"] == pytest.approx(median_ms)


def test_what_is_stored_matches_and_names_no_folder(race):
    folder, rows = race
    assert dict(pd.read_parquet(folder / "cases.parquet")[["backend", "status"]].values) == {
        name: row["status"] for name, row in rows.items()
    }
    info = json.loads((folder / "run.json").read_text())
    assert (info["finished"], info["format_version"]) == (True, 15)
    assert "torch" in info["packages"]
    for file in (folder / "run.json", *folder.glob("logs/*")):
        assert str(folder.parents[1]) not in file.read_text()
        assert "site-packages" not in file.read_text()


def test_report_writes_the_page_again(race, shared_sandbox):
    out, _ = shared_sandbox.call("report", "--reports", "again")
    assert out.strip().startswith("tiny: ")
    page = shared_sandbox.folder / "again" / race[0].name / "index.html"
    assert "ValueError" in page.read_text()
    assert "no such operator" not in page.read_text()
    shared_sandbox.call("report", "--reports", "again", "--include-private")
    assert "no such operator" in page.read_text()
