import json
import math
import os
import shutil
import subprocess
import sys
from itertools import groupby
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_a_planted_step_is_listed_at_its_run(fake_runs, command):
    for day in range(14):
        upgraded = {"packages": {"torch": "2.15.0+cpu"}} if day >= 8 else {}
        times = {"inductor": 11.5 if day >= 8 else 10, "<b>": "failed" if day == 3 else 5}
        fake_runs.add(times, pace=1.4 if day >= 4 else 1, trials=4, **upgraded)
    fake_runs.add({"inductor": 50}, plan={"quick": True}, trials=3)
    assert command.json("publish")["warnings"] == []
    site = fake_runs.reports / "asv"
    index = json.loads((site / "index.json").read_text())
    ((name, graph, _, _, last, best, jumps),) = json.loads((site / "regressions.json").read_text())["regressions"]
    assert name == "net.t2.adjusted_latency(inductor)"
    assert last / best == pytest.approx(1.15, abs=0.03)
    assert [jump[:2] for jump in jumps] == [[None, 8]]
    assert index["tags"] == {"torch-2.15.0+cpu": 8}
    assert (
        f'{index["revision_to_hash"]["8"][:8]}</th><td class="text"><a href="../{fake_runs.runs[8].id}/'
        in (site / "runs.html").read_text()
    )
    assert "<b>" not in (site / "index.json").read_text()

    def values(metric):
        return dict(json.loads((site / graph.replace("adjusted_latency", metric)).read_text()))

    assert len(values("latency")) == 14
    assert values("latency")[3] == [pytest.approx(row.latency_ms / 1e3) for row in fake_runs.runs[3].rows[:2]] + [None]
    stored = json.loads(next(site.glob(f"results/here/{index['revision_to_hash']['8'][:8]}-*")).read_text())
    columns = dict(zip(stored["result_columns"], stored["results"]["net.t2.adjusted_latency"], strict=True))
    low, value, high = (columns[name][1] for name in ("stats_ci_99_a", "result", "stats_ci_99_b"))
    assert 0.9 * value < low < value < high < 1.1 * value
    assert (values("build_time")[0][1], values("run_memory")[0][1]) == (30.1, 1e8)


def test_a_thumbnail_joins_no_two_machines(fake_runs, command):
    for day in range(4):
        fake_runs.add(pace=1 + 9 * (day % 2), machine={"name": f"machine{day % 2}"}, trials=3)
    command("publish")
    points = json.loads((fake_runs.reports / "asv/graphs/summary/net.t2.latency.json").read_text())
    lines = [[x for x, _ in line] for drawn, line in groupby(points, lambda point: point[1] is not None) if drawn]
    assert lines == [[0, 2], [0, 2], [1, 3], [1, 3]]


def test_without_git_the_rest_is_published(fake_runs, command, monkeypatch):
    fake_runs.add(trials=3)
    monkeypatch.setenv("PATH", "")
    assert "there is no asv site: it needs git" in command("publish").err
    assert "asv/index.html" not in (fake_runs.reports / "index.html").read_text()


@pytest.mark.slow
def test_asv_runs_compares_and_publishes_this_repository(tmp_path):
    """Use the real runner, with fewer backends and a smaller input than the benchmark module asks for."""
    for name in ("asv.conf.json", "benchmarks/asv_suite/__init__.py", "benchmarks/asv_suite/races.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / name)
    module = tmp_path / "benchmarks/asv_suite/races.py"
    smaller = 'backends=["eager", "tensorrt"], device="cpu", size="32x32", quick=True,'
    module.write_text(module.read_text().replace("backends=_BACKENDS,", smaller))

    def call(*command):
        environment = os.environ | {"HOME": str(tmp_path), "ASV_PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    asv = (sys.executable, "-m", "asv")
    call("git", "init", "--initial-branch=main")
    call("git", "-c", "user.name=t", "-c", "user.email=", "commit", "--allow-empty", "--message=One")
    commit = call("git", "rev-parse", "HEAD").strip()
    call(*asv, "machine", "--yes")
    pattern = r"Proxylessnas.track_(latency|run_memory)\('(eager|tensorrt)'\)"
    call(*asv, "run", "--python=same", "--show-stderr", f"--set-commit-hash={commit}", f"--bench={pattern}")
    results = json.loads(next(tmp_path.glob(f".asv/results/*/{commit[:8]}-*.json")).read_text())["results"]
    eager, *_, tensorrt, _ = results["races.Proxylessnas.track_latency"][0]
    assert 1e-4 < eager < 5
    assert math.isnan(tensorrt)
    assert results["races.Proxylessnas.track_run_memory"][0][0] > 1e6
    assert "races.Proxylessnas.track_latency('eager')" in call(*asv, "compare", commit, commit)
    call(*asv, "publish")
    assert "races.Fcos.track_build_time" in (tmp_path / ".asv/html/index.json").read_text()
