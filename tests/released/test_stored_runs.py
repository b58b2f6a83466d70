"""Runs that the release stored, through the commands that read them. data/README.md says how they were made."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

ON_A_CLUSTER = Path(__file__).parents[1] / "fixtures" / "runs" / "format-6"
EXPLAINED = Path(__file__).parent / "data" / "explained"
CHANGE = """case model backend machine change ratio ratio_low ratio_high raw_ratio control reason expected old new"""
SIDE = "status reason latency_ms build_s build_memory_mb run_memory_mb error error_budget graph_breaks"
EXPECTED = '[detector]\nrefuses = "failed"\n\n["my_model:small"]\nonnxruntime = "wrong"\n'


@pytest.fixture
def next_night(here, released_run):
    """The same run again, as if a day had passed."""
    (here / "expected.toml").write_text(EXPECTED)
    old = here / "results" / released_run
    info = json.loads((old / "run.json").read_text())
    info |= {"id": "21000101T000000Z-abcdef", "started": "2100-01-01T00:00:00+00:00"}
    (new := here / "results" / info["id"]).mkdir()
    for table in old.glob("*.parquet"):
        (new / table.name).write_bytes(table.read_bytes())
    (new / "run.json").write_text(json.dumps(info))
    return info["id"]


def test_report(torchderby, here, released_run):
    for names in ([], ["latest"], [released_run], [here / "results" / released_run]):
        answer = torchderby.json("report", *names)
        assert (answer["runs"], answer["report"]) == ([released_run], f"reports/{released_run}/index.html")
    assert "onnxruntime" in (here / answer["report"]).read_text()
    assert "fastest and correct" in torchderby("report").out


def test_report_of_what_explain_found(torchderby, store):
    printed = " ".join(torchderby("report", store(EXPLAINED)).out.split())
    assert "conv conv2d 0.0484 0.0612 relu relu 0.00394 0.00481 all 0.0523 0.0660" in printed
    assert "layers.py:11: return self.relu(self.conv(pictures))" in printed
    assert "aten.relu(float32[1, 4, 6, 6]), found in 4 builds" in printed


def test_report_of_a_clusters_platform_beside_another_run(torchderby, here, store, released_run):
    platform = next(iter(json.loads((ON_A_CLUSTER / "run.json").read_text())["cluster"]["platforms"]))
    names = [released_run, f"{store(ON_A_CLUSTER)}-{platform}"]
    answer = torchderby.json("report", *names, "--reports", "pages")
    assert answer["runs"] == names
    assert answer["report"].startswith("pages/") and "onnxruntime" in (here / answer["report"]).read_text()


def test_publish(torchderby, here, released_run, next_night):
    answer = torchderby.json("publish")
    assert (sorted(answer["runs"]), answer["site"]) == ([released_run, next_night], "reports/index.html")
    assert answer["drawn"] and answer["warnings"] == []
    site = here / "reports"
    files = {path.name for path in (site / released_run).iterdir()}
    assert files >= {"index.html", "cases.csv", "cases.parquet", "samples.parquet", "speedups.svg"}
    assert (site / next_night / "changes.html").is_file()
    assert any((site / "history").iterdir()) and any((site / "asv" / "results").iterdir())
    rows = csv.DictReader((site / released_run / "cases.csv").read_text(encoding="utf-8-sig").splitlines())
    assert {row["backend"] for row in rows if row["status"] == "ok"} == {"eager", "onnxruntime", "traced", "shifted"}
    assert torchderby.json("publish")["drawn"] == []


def test_compare(torchderby, released_run, next_night):
    answer = torchderby.json("compare", "previous", "latest", "--expected", "expected.toml", "--threshold", "10%")
    assert answer.keys() >= {"old", "new", "threshold", "status_only", "warnings", "notes", "versions", "changes"}
    assert (answer["old"], answer["new"]) == (released_run, next_night)
    assert (answer["threshold"], answer["status_only"], answer["versions"]) == (0.1, False, {})
    assert answer["obstacles"] == []
    changes = {change["backend"]: change for change in answer["changes"]}
    for change in changes.values():
        assert change["old_run"] == released_run
        assert change.keys() >= set(CHANGE.split())
        assert change["old"] == change["new"] and change["new"].keys() >= set(SIDE.split())
    assert {name for name, change in changes.items() if change["expected"]} == {"refuses"}
    timed = changes["onnxruntime"]
    assert timed["ratio_low"] < timed["ratio"] == timed["raw_ratio"] == 1 < timed["ratio_high"]
    assert timed["change"] in ("same", "unclear")
    assert timed["control"] in ("yardstick", "eager", "eager and yardstick")


def test_compare_since_names_the_first_bad_run(torchderby, here, released_run, next_night):
    path = here / "results" / next_night / "cases.parquet"
    cases = pq.read_table(path)
    rows = [row | {"status": "wrong"} if row["backend"] == "shifted" else row for row in cases.to_pylist()]
    pq.write_table(pa.Table.from_pylist(rows, cases.schema), path)
    changes = torchderby.json("compare", "--since", released_run, status=1)["changes"]
    (broke,) = (change for change in changes if change["change"] == "broke")
    assert (broke["backend"], broke["last_good"], broke["first_bad"]) == ("shifted", released_run, next_night)
    assert broke.keys() >= {"versions", "torch_commits"}


def test_compare_as_markdown_and_as_a_page(torchderby, here, released_run, next_night):
    flags = "--expected", "expected.toml", "--markdown", "--reports", "pages"
    markdown = torchderby("compare", released_run, next_night, *flags).out
    assert markdown.startswith("#") and released_run in markdown and next_night in markdown
    (page,) = (here / "pages").rglob("*.html")
    assert "onnxruntime" in page.read_text()
