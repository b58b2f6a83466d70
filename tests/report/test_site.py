import csv
import html
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from harness.report import asv_site, site


@pytest.fixture(autouse=True)
def no_asv(monkeypatch):
    """Replace asv's site with an empty page. Building it takes seconds, and test_asv.py covers it."""

    def write(records, series, folder):
        folder.mkdir(exist_ok=True)
        (folder / "index.html").write_text("")
        return {}

    monkeypatch.setattr(asv_site, "write", write)


def test_every_link_leads_somewhere(fake_runs, command):
    for times in ({}, {"tvm": "failed"}, {"inductor": 13}):
        run = fake_runs.add(times, rows={"tvm": {"log": "tvm.log"}}, trials=4)
        (run.folder / "tvm.log").write_text("the last words")
    command("publish")
    pages = list(fake_runs.reports.rglob("*.html"))
    assert len(pages) == 1 + 3 + 2 + 3 + 3  # the index, runs, changes, cases and asv
    for page in pages:
        for link in re.findall(r'(?:href|src)="(?!data:)([^"]*)"', page.read_text()):
            path, _, anchor = html.unescape(link).partition("#")
            target = page.parent / path if path else page
            assert target.is_file(), (page, link)
            assert anchor in ("", "site") or f'id="{anchor}"' in target.read_text()
    assert "Regression: 1 slower" in (fake_runs.reports / "index.html").read_text()


def test_only_what_changed_is_drawn_again(fake_runs, command):
    fake_runs.add(model="other", trials=3)
    first = fake_runs.add(trials=3)
    command("publish")
    times = {file: file.stat().st_mtime_ns for file in fake_runs.reports.rglob("*.html")}
    for file in fake_runs.results.rglob("*"):
        file.touch()
    assert command.json("publish")["drawn"] == []
    assert {file: file.stat().st_mtime_ns for file in times} == times

    second = fake_runs.add(trials=3)
    drawn = command.json("publish")["drawn"]
    histories = [page for page in drawn if page.startswith("history/here/net_")]
    assert drawn == [f"{second.id}/index.html", f"{second.id}/changes.html", *histories, "asv/index.html", "index.html"]
    assert len(histories) == 2

    (fake_runs.reports / first.id / "index.html").unlink()
    assert command.json("publish")["drawn"] == [f"{first.id}/index.html"]
    shutil.rmtree(fake_runs.runs[0].folder)
    command("publish")
    assert not list(fake_runs.reports.glob("history/*/other_*"))


def test_a_run_that_cannot_be_read_hides_no_other(fake_runs, command):
    good, newer, cut, odd, _ = (fake_runs.add(trials=3) for _ in range(5))
    newer.manifest.format_version = 99
    newer.save_manifest()
    (cut.folder / "samples.parquet").write_bytes(b"PAR1")
    odd.manifest.plan.models = [{"name": "net"}]
    odd.save_manifest()
    shutil.copytree(good.folder, fake_runs.results / "a copy")
    published = command.json("publish")
    assert published["runs"] == [good.id, fake_runs.runs[4].id]
    assert (
        f"cannot read {newer.id}/run.json: it has format 99, which needs a newer torchderby" in published["warnings"][0]
    )
    assert f"cannot read {cut.id}/samples.parquet: it is damaged" in published["warnings"][1]
    assert (fake_runs.reports / "index.html").read_text().count("that run is left out") == 3


def test_nothing_to_publish_is_bad_input(command):
    assert "no run in" in command("publish", status=2).err


def test_machines_stand_side_by_side(fake_runs, command):
    ids = fake_runs.add({"tvm": 5}).id, fake_runs.add({"tvm": 15}, machine={"name": "there", "cpu": "Slide rule"}).id
    page = Path(command.json("report", *ids)["report"]).read_text()
    top = page[: page.index("<article")]
    assert re.findall(r"<b>(Abacus|Slide rule)</b>.*?<strong>(\w+)", top, re.DOTALL) == [
        ("Abacus", "tvm"),
        ("Slide rule", "inductor"),
    ]
    anchors = re.findall(r' id="([^"]*)"', page)
    assert len(anchors) == len(set(anchors))
    assert re.search(r"net +there +\S+ +inductor", command("report", *ids).out)


def test_downloads_hold_the_rows_and_no_formula(fake_runs, command):
    run = fake_runs.add(
        {"+tvm": "failed"}, model="=SUM(A1)", rows={"+tvm": {"reason": '\t@x,"y"\nz'}, "eager": {"run_memory_mb": -1.5}}
    )
    command("report", "--include-private")
    with (fake_runs.reports / run.id / "cases.csv").open(newline="") as file:
        eager, _, failed = csv.DictReader(file)
    assert (failed["model"], failed["backend"], failed["reason"]) == ("'=SUM(A1)", "'+tvm", '\'\t@x,"y"\nz')
    assert (eager["run_memory_mb"], failed["latency_ms"]) == ("-1.5", "")
    for name in ("cases.parquet", "samples.parquet"):
        tables = (
            pd.read_parquet(folder / name).sort_values("case", kind="stable", ignore_index=True)
            for folder in (run.folder, fake_runs.reports / run.id)
        )
        pd.testing.assert_frame_equal(*tables)


def test_known_secrets_are_scrubbed_even_from_private_pages(fake_runs, command, monkeypatch, tmp_path):
    private = {"HOME": str(tmp_path / "quarters"), "LOGNAME": "zebulon", "HF_TOKEN": "hf_s3cr3tvalue"}
    for name, value in private.items():
        monkeypatch.setenv(name, value)
    leak = (
        f"{' '.join(private.values())} /home/yolanda/n.py https://me:hunter22@example.org AWS_SECRET_ACCESS_KEY=wJalr"
    )
    fake_runs.add(trials=3)
    rows = {"inductor": {"reason": leak, "note": leak, "log": "log"}}
    run = fake_runs.add({"inductor": "failed"}, rows=rows, command=["torchderby", leak], warnings=[leak], trials=3)
    (run.folder / "log").write_text(json.dumps({"GITHUB_TOKEN": "ghp_other"}) + leak)
    command("publish", "--include-private")
    texts = [command("compare", "previous", "latest", "--markdown", status=1).out]
    for file in filter(Path.is_file, fake_runs.reports.rglob("*")):
        texts.append(pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_text())
    assert sum("[secret]" in text for text in texts) >= 5
    assert not re.findall("quarters|zebulon|s3cr3t|yolanda|hunter22|wJalr|ghp_other", "".join(texts))


def text_of(page):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", page.read_text().partition("<main>")[2])).split())


def test_the_front_page_leads_with_what_is_still_wrong(fake_runs, command):
    fake_runs.add({"mended": "failed", "tvm": 5}, trials=4)
    fake_runs.add({"mended": 9, "tvm": 7}, trials=4)
    fake_runs.add({"mine": "wrong", "theirs": "failed"}, model="other", kind="check")
    command("publish")
    top, _, cards = text_of(fake_runs.reports / "index.html").partition("Abacus")
    assert re.findall(r"(\w+ on \w+): (\w+)", top) == [
        ("other on mine", "wrong"),
        ("other on theirs", "failed"),
        ("net on tvm", "slower"),
    ]
    assert "cpu, fp32, batch 1, 8×8, 2 threads" in cards and re.search(r"Median call: tvm [\d.]+ ms", cards)


def test_times_from_other_hardware_are_not_said_to_be_unchanged(fake_runs, command):
    fake_runs.add({"tensorrt": "unavailable"}, trials=3)
    fake_runs.add({"tensorrt": "unavailable"}, trials=3, machine={"name": "there", "cpu": "Slide rule"})
    command("publish")
    assert "Times not compared: other hardware (2 unclear)" in text_of(fake_runs.reports / "index.html")


def test_a_history_states_its_last_change_and_leads_to_other_machines(fake_runs, command):
    def history(machine, backend):
        return fake_runs.reports / site.history_page(machine, f"net/{backend}/t2")

    for day in range(5):
        fake_runs.add({"inductor": 13 if day >= 2 else 10}, packages={"torch": f"2.{14 + (day >= 2)}"}, trials=5)
    command("publish")
    stepped = text_of(history("here", "inductor"))
    assert re.search(r"Got slower on 2026-01-03 Its time changed by \+[23]\d.*torch 2.15.*2 runs since", stepped)
    assert f"{fake_runs.runs[2].id}/changes.html" in history("here", "inductor").read_text()
    assert "No change found in 5 runs" in text_of(history("here", "eager"))

    fake_runs.add(trials=3, machine={"name": "there", "cpu": "Slide rule"})
    command("publish")
    assert site.history_page("there", "net/eager/t2") in history("here", "eager").read_text()
    alone = text_of(history("there", "eager"))
    assert "One run so far" in alone and "djusted" not in alone


def test_downloads_name_their_run_and_the_published_logs(fake_runs, command):
    run = fake_runs.add({"tvm": "failed"}, rows={"tvm": {"log": "tvm.log"}}, trials=3)
    (run.folder / "tvm.log").write_text("the last words")
    folder = fake_runs.reports / run.id
    command("report", "--include-private")
    failed = pd.read_csv(folder / "cases.csv").iloc[-1]
    assert (failed["run"], (folder / failed["log"]).read_text()) == (run.id, "the last words")
    command("report")
    assert pd.read_csv(folder / "cases.csv")["log"].isna().all()
