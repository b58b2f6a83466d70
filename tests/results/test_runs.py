import json
import re
import shutil
import struct
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from harness import BadInput
from harness.core.manifest import FORMAT_VERSION, as_json
from harness.results import files, privacy, runs
from harness.results.run_index import RunIndex

FIXTURES = Path(__file__).parents[1] / "fixtures" / "runs"


def holds(read, stored):
    """Whether every stored value is there. What was read may have more keys."""
    if isinstance(stored, dict):
        return all(key in read and holds(read[key], value) for key, value in stored.items())
    if isinstance(stored, list):
        return len(read) == len(stored) and all(map(holds, read, stored))
    return read == stored and type(read) is type(stored)


def test_the_present_format_is_saved_as_it_was_read(tmp_path):
    folder = shutil.copytree(FIXTURES / f"format-{FORMAT_VERSION}", tmp_path / "run")
    stored = json.loads((folder / "run.json").read_text())
    (run := runs.read(folder)).save_manifest()
    assert json.loads((folder / "run.json").read_text()) == stored
    assert run.manifest.platform.name == run.rows[0].platform


def test_a_package_without_a_version_does_not_make_a_run_unreadable(fake_runs):
    file = (run := fake_runs.add(trials=3)).folder / "run.json"
    file.write_text(file.read_text().replace('"2.4.0"', "null"))
    assert runs.read(run.folder).manifest.packages == {"torch": "2.14.1", "numpy": ""}


def test_rows_come_back_whole(fake_runs):
    run = fake_runs.add(trials=3)
    run.put(changed := replace(run.rows[1], cached=False, options={"level": 3}))
    assert runs.read(run.folder).rows == [run.rows[0], changed]
    for name in ("cases", "samples", "yardstick"):
        assert pq.read_schema(run.folder / f"{name}.parquet").metadata[b"format_version"] == b"15"
    assert pq.read_schema(run.folder / "cases.parquet").field("gpu_memory_mb").type == "double"


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_every_format_opens_whole(version, fake_runs, command):
    folder = shutil.copytree(FIXTURES / f"format-{version}", fake_runs.results / "copied in")
    run = runs.read(folder)
    assert holds(as_json(run.manifest), json.loads((folder / "run.json").read_text()))
    assert run.manifest.format_version == version
    renamed = {(row.backend, run.present_backend(row)) for row in run.rows if run.present_backend(row) != row.backend}
    assert renamed == ({("eager", "eager:channels-last")} if version in (4, 5, 6) else set())
    assert {model.pictures for model in run.manifest.plan.models} == {"own"}
    for row, stored in zip(run.rows, pq.read_table(folder / "cases.parquet").to_pylist(), strict=True):
        if images_per_s := stored.pop("pictures_per_s", None):
            assert row.examples_per_s == images_per_s
        assert json.loads(runs.flat(row)["scope"] or "null") == json.loads(stored.pop("scope", None) or "null")
        assert {name: getattr(row, name) for name in stored} == stored | {"options": json.loads(stored["options"])}
        assert all(run.read_file(name) for name in (row.log, row.boxes_file) if name)
    for file in {*folder.glob("*.parquet")} - {folder / "cases.parquet"}:
        attribute = {"samples": "samples", "yardstick": "control_samples"}[file.stem]
        samples = [sample for calls in getattr(run, attribute).values() for sample in calls]
        stored = pq.read_table(file).to_pylist()
        assert sorted(sample[:6] for sample in samples) == sorted(tuple(item.values())[:6] for item in stored)
        for part in run.parts:
            own = sum(item.get("platform") == part.platform for item in stored)
            assert sum(map(len, getattr(part, attribute).values())) == own
    assert {row.status for row in run.rows} >= {"ok", "wrong", "failed"}
    assert "is fastest and correct" in command("report", run.id).out
    assert 1 in [change["ratio"] for change in command.json("compare", folder, "latest", status=1)["changes"]]


def test_titles_and_labels_are_shown(fake_runs, command):
    folder = shutil.copytree(FIXTURES / "format-3", fake_runs.results / "copied in")
    out = command("report", folder).out
    assert "detector, 2 threads: onnxruntime is fastest" in out
    assert len(re.findall(r"shifted +45.79% +-18.32", out)) == 2
    assert next(fake_runs.reports.glob("*/index.html")).read_text().count(">45.79%<") == 2


def test_latest_and_previous(fake_runs, command):
    index = RunIndex(fake_runs.results, (warnings := []).append)
    with pytest.raises(BadInput, match="no finished run"):
        index.find("latest")
    kinds = [
        {},
        {"model": "other"},
        {"machine": {"name": "there"}},
        {"plan": {"quick": True}},
        {},
        {"kind": "check"},
        {"finished": False},
        {},
    ]
    made = [fake_runs.add(trials=3, **kind) for kind in kinds]
    (made[7].folder / "run.json").write_text("{")
    made[0].folder.rename(fake_runs.results / "renamed")
    assert index.find("latest").id == made[4].id
    assert index.find(made[0].id).id == made[0].id
    assert len(warnings) == 1
    assert "run.json: it is damaged" in warnings[0]
    assert command.json("compare", "previous", made[4].id)["old"] == made[0].id
    assert command.json("compare", "previous", made[2].id, status=3)["old"] == made[0].id  # on another machine


def test_compare_reads_the_history_only_once(fake_runs, command, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for day in range(1000):
        (fake_runs.results / f"2025{day:04}T000000Z-abcdef").mkdir(parents=True)  # reading one would give a warning
    fake_runs.add()
    fake_runs.add()
    assert "left out" in command("compare", "previous", "latest").err
    fake_runs.add()
    assert command("compare", "previous", "latest").err == ""


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 99}, "format 99, which needs a newer torchderby"),
        ({"id": "../../x"}, "not a run's id"),
        ({"plan": {"models": 3}}, "damaged.*plan.models"),
        ({"started": "yesterday"}, "damaged"),
    ],
)
def test_a_run_that_cannot_be_read_says_why(fake_runs, change, message):
    file = (run := fake_runs.add(trials=3)).folder / "run.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(BadInput, match=message):
        runs.read(run.folder)


@pytest.mark.parametrize("name", ["cases.parquet", "samples.parquet", "yardstick.parquet"])
def test_a_table_that_cannot_be_read_says_why(fake_runs, command, name):
    file = (run := fake_runs.add(trials=3)).folder / name
    pq.write_table(pq.read_table(file).replace_schema_metadata({"format_version": "99"}), file)
    assert f"{name}: it has format 99" in command("compare", run.id, run.id, status=2).err
    file.write_bytes(file.read_bytes()[:-20])
    assert f"{name}: it is damaged" in command("compare", run.id, run.id, status=2).err


def test_a_log_outside_the_run_is_not_read(fake_runs):
    run = fake_runs.add(trials=3)
    (fake_runs.results / "secret").write_text("secret")
    assert run.read_file("../secret") is None


def test_a_failed_write_leaves_the_old_file(tmp_path, monkeypatch):
    files.write_atomically(tmp_path / "file", "old")
    monkeypatch.setattr("os.fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        files.write_atomically(tmp_path / "file", "new")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_stored_text_names_no_folder_of_the_machine():
    text = f'File "{Path.home()}/nets/a.py", in /data/b/c.py'
    assert privacy.Scrubber([Path("/data/b")])(text) == 'File "nets/a.py", in c.py'
    assert privacy.portable(f"--cache={Path.cwd()}/c") == "--cache=c"
    assert privacy.portable("/data/b/c.py:make") == "c.py:make"


def test_ordinary_words_are_not_taken_for_secrets(monkeypatch):
    monkeypatch.setenv("LOGNAME", "root")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "square")
    text = "KeyError: 'root mean square' at /model/root/Conv, in docs/home/page; see https://example.org/a@b"
    assert privacy.Scrubber()(text) == text


def test_precisions_shapes_and_options_are_shown(fake_runs, command):
    folder = shutil.copytree(FIXTURES / "format-4", fake_runs.results / "copied in")
    out = command("report", folder).out
    assert "narrow, int8: onnxruntime is fastest and correct, 3.95× eager in fp32" in out
    assert "eager: of 433 boxes in fp32, 4 lost, 0 extra, 9 moved." in out
    assert "tensorrt:build on detector had the options workspace_mb=3000." in out
    assert "onnxruntime, batch 4: 26,878" in next(fake_runs.reports.glob("*/index.html")).read_text()


def test_facts_that_older_runs_kept_in_ids_and_sentences_become_fields():
    run = runs.read(Path(__file__).parents[1] / "released" / "data" / "kinds")
    assert {(row.task == "generate", bool(row.end_to_end), row.program) for row in run.rows} == {
        (True, False, "generation"),
        (False, True, "end-to-end"),
    }
    assert run.manifest.arguments.words("run")[2:] == run.manifest.command[2:]
    assert all(bool(row.public_reason) == bool(row.reason) for row in run.rows)


def test_an_older_baseline_in_fp32_is_known_by_its_case(fake_runs):
    case = "net/eager/cpu/fp32/t2/baseline-for-int8"
    rows = {"eager": {"case": case}, "inductor": {"baseline": case, "precision": "int8"}}
    eager, inductor = runs.read(fake_runs.add(trials=3, rows=rows, format_version=11).folder).rows
    assert (eager.group_precision, eager.label, inductor.baseline_label) == ("int8", "eager in fp32", "eager in fp32")


def test_a_flipped_bit_is_found(fake_runs):
    run = fake_runs.add(trials=3)
    content = bytearray((file := run.folder / "cases.parquet").read_bytes())
    content[content.index(struct.pack("<d", run.rows[0].latency_ms)) + 6] ^= 0x40
    file.write_bytes(content)
    with pytest.raises(BadInput, match=r"cases\.parquet: it is damaged"):
        runs.read(run.folder)
