import csv
import html
import json
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest

from harness.report import asv_site, page, site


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
    for file in pages:
        for link in re.findall(r'(?:href|src)="(?!data:)([^"]*)"', file.read_text()):
            path, _, anchor = html.unescape(link).partition("#")
            target = file.parent / path if path else file
            assert target.is_file(), (file, link)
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
    histories = [path for path in drawn if path.startswith("history/here/net_")]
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
    text = Path(command.json("report", *ids)["report"]).read_text()
    top = text[: text.index("<article")]
    assert re.findall(r"<b>(Abacus|Slide rule)</b>.*?<strong>(\w+)", top, re.DOTALL) == [
        ("Abacus", "tvm"),
        ("Slide rule", "inductor"),
    ]
    anchors = re.findall(r' id="([^"]*)"', text)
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
    texts = [command("compare", "previous", "latest", "--markdown", "--include-private", status=1).out]
    for file in filter(Path.is_file, fake_runs.reports.rglob("*")):
        texts.append(pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_text())
    assert sum("[secret]" in text for text in texts) >= 5
    assert not re.findall("quarters|zebulon|s3cr3t|yolanda|hunter22|wJalr|ghp_other", "".join(texts))


def text_of(file):
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", file.read_text().partition("<main>")[2])).split())


def test_the_front_page_lists_what_is_still_wrong(fake_runs, command):
    fake_runs.add({"mended": "failed", "tvm": 5}, trials=4)
    fake_runs.add({"mended": 9, "tvm": 7}, trials=4)
    fake_runs.add({"mine": "wrong", "theirs": "failed"}, model="other", kind="check")
    command("publish")
    cards, _, top = text_of(fake_runs.reports / "index.html").partition("Needs attention")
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
    assert "Could not tell (other hardware): 2 unclear" in text_of(fake_runs.reports / "index.html")


def test_a_history_states_its_last_change_and_leads_to_other_machines(fake_runs, command):
    def history(machine, backend):
        return fake_runs.reports / page.history_path(machine, f"net/{backend}/t2")

    for day in range(5):
        fake_runs.add({"inductor": 13 if day >= 2 else 10}, packages={"torch": f"2.{14 + (day >= 2)}"}, trials=5)
    command("publish")
    stepped = text_of(history("here", "inductor"))
    assert re.search(
        r"Got slower on 2026-01-03 00:00 UTC Its time changed by \+[23]\d.*torch 2.15.*On 2026-01-05", stepped
    )
    assert f"{fake_runs.runs[2].id}/changes.html" in history("here", "inductor").read_text()
    assert "No change found in 5 runs" in text_of(history("here", "eager"))

    fake_runs.add(trials=3, machine={"name": "there", "cpu": "Slide rule"})
    command("publish")
    assert page.history_path("there", "net/eager/t2") in history("here", "eager").read_text()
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


def history_of(fake_runs, backend="inductor"):
    return text_of(fake_runs.reports / page.history_path("here", f"net/{backend}/t2"))


def test_disturbed_runs_say_nothing_about_a_change(fake_runs, command):
    fake_runs.add()
    for ms in (40, 100, 330):
        fake_runs.add_disturbed({"inductor": ms})
    command("publish")
    assert "Could not tell" in history_of(fake_runs) and "disturbed in 3 of its 4 runs" in history_of(fake_runs)
    front = text_of(fake_runs.reports / "index.html")
    assert "No change" not in front + history_of(fake_runs) and "No regression" not in front
    assert re.search(r"inductor, [\d.]+× eager.*Measured 2026-01-01 00:00 UTC. A later run was too disturbed", front)


def test_a_case_that_was_never_ok_is_not_called_unchanged(fake_runs, command):
    for _ in range(3):
        fake_runs.add({"inductor": "wrong"})
    command("publish")
    assert "Not ok in any of 3 runs" in history_of(fake_runs)


@pytest.mark.parametrize("results", [(10, 13, 13, 13), (10, 14, "wrong", 20), (10, 13, "disturbed")])
def test_a_slowdown_needs_attention_until_it_is_accepted(fake_runs, command, tmp_path, results):
    for result in results:
        fake_runs.add_disturbed() if result == "disturbed" else fake_runs.add({"inductor": result})
    command("publish")
    assert "net on inductor: slower than its last good time" in text_of(fake_runs.reports / "index.html")
    assert "Got slower on 2026-01-02" in history_of(fake_runs)
    (tmp_path / "e.toml").write_text(f'[net]\ninductor = {{ accept = "{fake_runs.add({"inductor": 13}).id}" }}')
    command("publish", "--expected", tmp_path / "e.toml")
    assert "attention" not in text_of(fake_runs.reports / "index.html")
    assert "A new time was accepted" in history_of(fake_runs)


def test_a_slowdown_that_is_mended_is_said_to_have_ended(fake_runs, command):
    for ms in (10, 13, 10, 10):
        fake_runs.add({"inductor": ms})
    command("publish")
    assert "A slowdown ended on 2026-01-03" in history_of(fake_runs)


def test_the_front_page_has_every_models_answer_and_a_sweeps_choice(fake_runs, command):
    fake_runs.add({"tvm": 5}, model="first")
    fake_runs.add(model="second", plan={"max_latency_ms": 50})
    fake_runs.add(model="first", kind="check")
    command("publish")
    front = text_of(fake_runs.reports / "index.html")
    assert re.search(r"tvm is fastest and correct, [\d.]+× eager \(95% interval .*?Measured 2026-01-01", front)
    assert re.search(r"second, 8×8, within 50 ms inductor, fp32, batch 1, 2 threads .*? Measured 2026-01-02", front)


def test_a_runs_page_names_its_job_and_leads_to_its_histories(fake_runs, command):
    run, explained = fake_runs.add(), fake_runs.add(kind="explain")
    command("publish")
    html = (fake_runs.reports / run.id / "index.html").read_text()
    assert "<title>net: run of 2026-01-01 00:00 UTC" in html and page.history_path("here", "net/eager/t2") in html
    assert "fastest" not in re.search("<h1>.*</h1>", (fake_runs.reports / explained.id / "index.html").read_text())[0]


def test_a_draft_from_a_killed_publish_is_removed(fake_runs, command):
    fake_runs.add(trials=3)
    (draft := fake_runs.reports / "asv" / ".runs.html.0123abcd.draft").parent.mkdir(parents=True)
    draft.write_text("half a page")
    command("publish")
    assert not draft.exists()


def test_many_runs_are_drawn_in_several_processes_with_the_same_result(fake_runs, tmp_path, monkeypatch):
    for _ in range(4):
        fake_runs.add(trials=3)
    monkeypatch.setattr(site, "usable_threads", lambda: 2)
    alone = site.publish(fake_runs.results, tmp_path / "alone", print)
    monkeypatch.setattr(site, "_RUNS_PER_PROCESS", 2)
    drawn_here, draw = [], site._Site._draw_run
    monkeypatch.setattr(site._Site, "_draw_run", lambda *given: drawn_here.append(given) or draw(*given))
    assert (site.publish(fake_runs.results, tmp_path / "shared", print).drawn, drawn_here) == (alone.drawn, [])
    assert len({(tmp_path / name / alone.drawn[0]).read_bytes() for name in ("alone", "shared")}) == 1
