import json
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from harness import BadInput
from harness.core.rows import Row
from harness.store import files, paths, runs

AXES = {"model": "m", "backend": "b", "device": "cpu", "precision": "fp32", "batch": 1, "size": None, "threads": 2}
ROW = Row(case="m/b", machine="here", status="ok", **AXES)


def test_rows_come_back_whole(tmp_path):
    run = runs.create(tmp_path, kind="run")
    run.put(ROW)
    run.put(timed := replace(ROW, latency_ms=1.5, cached=False, options={"level": 3}))
    assert runs.read(run.id, tmp_path).rows == [timed]
    assert runs.read(str(run.folder), tmp_path / "elsewhere").id == run.id
    for name in ("cases", "samples"):
        assert pq.read_schema(run.folder / f"{name}.parquet").metadata[b"format_version"] == b"2"
    assert pq.read_schema(run.folder / "cases.parquet").field("speedup").type == "double"


def test_latest_is_the_newest_finished_run(tmp_path):
    with pytest.raises(BadInput, match="no finished run"):
        runs.read("latest", tmp_path)
    made = [runs.create(tmp_path, kind=kind) for kind in ("run", "run", "check", "run", "run")]
    for run in made[:3]:
        run.update(finished=True)
    (made[4].folder / "run.json").write_text("{")
    assert runs.read("latest", tmp_path).id == made[1].id


@pytest.mark.parametrize(
    ("change", "message"), [({"format_version": 99}, "newer torchderby"), ({"id": "../../x"}, "not a run's id")]
)
def test_a_run_that_cannot_be_read_says_why(tmp_path, change, message):
    run = runs.create(tmp_path, kind="run")
    (run.folder / "run.json").write_text(json.dumps(run.info | change))
    with pytest.raises(BadInput, match=message):
        runs.read(run.id, tmp_path)


def test_a_log_outside_the_run_is_not_read(tmp_path):
    (tmp_path / "secret").write_text("secret")
    assert runs.create(tmp_path).read_file("../secret") is None


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    files.write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        files.write_atomically(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_stored_text_names_no_folder_of_the_machine():
    text = f'File "{Path.home()}/nets/a.py", in /data/b/c.py'
    assert paths.without_folders(text, [Path("/data/b")]) == 'File "nets/a.py", in c.py'
    assert paths.portable(f"--cache={Path.cwd()}/c") == "--cache=c"
    assert paths.portable("/data/b/c.py:make") == "c.py:make"


def test_the_committed_run_opens():
    results = Path(__file__).parents[2] / "results"
    run_id = (results.parent / ".gitignore").read_text().split("!/results/")[1].split("/")[0]
    rows = runs.read(run_id, results).rows
    assert sum(row.status == "ok" and row.latency_ms > 0 for row in rows) == 16
