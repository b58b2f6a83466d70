"""Runs that the release stored, through the commands that read them. data/README.md says how they were made."""

import csv
import json
import re
import shlex
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import harness

ON_A_CLUSTER = Path(__file__).parents[1] / "fixtures" / "runs" / "format-6"
EXPLAINED = Path(__file__).parent / "data" / "explained"
KINDS = Path(__file__).parent / "data" / "kinds"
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
    flags = "--expected", "expected.toml", "--threshold", "10%", "--markdown", "--reports", "pages"
    markdown = torchderby("compare", released_run, next_night, *flags).out
    assert markdown.startswith("#") and released_run in markdown and next_night in markdown
    (page,) = (here / "pages").rglob("*.html")
    assert "onnxruntime" in page.read_text()


def test_compare_exits_3_when_no_case_is_in_common(torchderby, store, released_run):
    Path("expected.toml").write_text(EXPECTED)
    answer = torchderby.json("compare", store(EXPLAINED), released_run, "--expected", "expected.toml", status=3)
    assert answer["obstacles"]


def test_a_stored_generation_and_end_to_end_run_is_published_whole(torchderby, here, store, released_run):
    name = store(KINDS)
    assert set(torchderby.json("publish")["runs"]) == {name, released_run}
    text = (here / "reports" / name / "cases.csv").read_text(encoding="utf-8-sig")
    shown = {row["case"]: row for row in csv.DictReader(text.splitlines())}
    for row in pq.read_table(KINDS / "cases.parquet").to_pylist():
        published = shown.pop(row["case"])
        assert (published["run"], published["status"], published["dims"]) == (name, row["status"], row["dims"] or "")
        for field in ("latency_ms", "first_token_ms", "tokens_per_s", "examples_per_s"):
            assert float(published[field] or 0) == pytest.approx(row[field] or 0, rel=1e-3)
    assert not shown


@pytest.mark.parametrize("verb", ["report", "publish"])
def test_a_stored_runs_errors_are_private_unless_asked_for(torchderby, here, store, verb):
    def leaks():
        return any(
            b"no kernel for this model" in path.read_bytes() for path in here.glob("reports/**/*.*") if path.is_file()
        )

    store(KINDS)
    assert "no kernel for this model" in torchderby("report").out
    torchderby(verb)
    assert not leaks()
    torchderby(verb, "--include-private")
    assert leaks()


def test_a_stored_run_keeps_its_decisions(store):
    rows = harness.run(resume=store(KINDS))
    chosen = {decision["model"]: decision["backend"] for decision in rows.attrs["decisions"]}
    assert chosen == {"writer": "onnxruntime", "detector": "onnxruntime"}


def test_report_writes_figures(torchderby, here, store):
    name = store(KINDS)
    figures = torchderby.json("report", "--figures", "png,svg")["figures"]
    assert set(figures) >= {
        f"reports/{name}/{kind}.{form}" for kind in ("speedups", "calls") for form in ("png", "svg")
    }
    assert all((here / figure).stat().st_size for figure in figures)


def test_a_comparison_with_a_failure_leads_to_explain(torchderby, released_run, next_night):
    printed = torchderby("compare", "previous", "latest", status=1).out
    (command,) = re.findall(r"(?<!')torchderby (explain .*)$", printed, re.MULTILINE)
    assert {"detector.py", "refuses.py"} <= set(shlex.split(command))


def test_a_winner_that_cannot_be_saved_leads_elsewhere(torchderby, here, released_run):
    """A run that has finished is shown again when it is resumed, so the winner does not depend on today's timing."""
    path = here / "results" / released_run / "cases.parquet"
    cases = pq.read_table(path)
    rows = [row for row in cases.to_pylist() if row["backend"] in ("eager", "onnxruntime")]
    pq.write_table(pa.Table.from_pylist(rows, cases.schema), path)
    out = torchderby("run", "--resume", released_run).out
    assert "onnxruntime is fastest and correct" in out and f"torchderby report {released_run}" in out
    assert "torchderby save" not in out  # The run has no scope, so `save` would refuse it.


def test_a_build_that_is_not_in_the_cache_is_not_saved(torchderby, here, store):
    torchderby("save", store(KINDS), "writer", "onnxruntime", "deploy", status=2)
    assert not (here / "deploy").exists()
