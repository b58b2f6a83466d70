"""reports/ loses nothing of the user's, and shows nothing of theirs unless asked."""

import json
import re
import shutil
from dataclasses import replace
from itertools import chain
from pathlib import Path

import pandas as pd
import pytest

from harness.core.manifest import FORMAT_VERSION
from harness.core.rows import options_in_case
from harness.core.scope import Scope
from harness.report import asv_site

BUILT_IN = {"summary": "one of ours", "file": None, "weights": "synthetic", "pictures": "synthetic"}
JPEG = "TEVBS19waWN0dXJl"


@pytest.fixture(autouse=True)
def small_asv(monkeypatch):
    def write(records, series, site):
        for name in ("index.html", *(f"{record.summary.id}.json" for record in records)):
            (site / name).write_text("")
        return {}

    monkeypatch.setattr(asv_site, "write", write)


def contents(folder):
    files = filter(Path.is_file, folder.rglob("*"))
    return {
        str(file.relative_to(folder)): pd.read_parquet(file).to_csv() if file.suffix == ".parquet" else file.read_text()
        for file in files
    }


def put(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("mine")


@pytest.mark.parametrize(
    "name",
    ["index.html", "asv/index.html", "asv", "history", "{id}/cases.csv", "{id}/speedups.svg", "{id}/changes.html"],
)
def test_a_clash_is_refused_before_anything_is_touched(fake_runs, command, name):
    fake_runs.add(trials=3)
    put(fake_runs.reports, name := name.format(id=fake_runs.add(trials=3).id))
    assert "was not written by torchderby" in command("publish", status=2).err
    assert contents(fake_runs.reports) == {name: "mine"}


def test_a_deleted_runs_pages_go_and_the_users_files_stay(fake_runs, command):
    kept, gone = fake_runs.add(trials=3), fake_runs.add({"tvm": 5}, trials=3)
    command("publish")
    command("report", kept.id, gone.id)
    command("compare", kept.id, gone.id, f"--reports={fake_runs.reports}")
    theirs = ["notes.html", "history/2025/q1.html", "asv/notes.txt", f"{gone.id}/notes.txt", "q1/index.html"]
    put(fake_runs.reports, *theirs)
    shutil.copyfile(fake_runs.reports / "index.html", fake_runs.reports / "as it was.html")
    command("publish")
    assert len([*fake_runs.reports.glob("*-and-*"), *fake_runs.reports.glob("*-to-*")]) == 2
    shutil.rmtree(gone.folder)
    command("publish")
    left = {name: text for name, text in contents(fake_runs.reports).items() if not name.startswith(".stamps")}
    assert [left.pop(name) for name in theirs] == ["mine"] * len(theirs)
    assert [name for name, text in left.items() if gone.id in name + text or "tvm" in name] == ["as it was.html"]


@pytest.fixture(params=[11, FORMAT_VERSION])
def leaky(fake_runs, request):
    """A run in which everything of the user's holds the word LEAK. Before format 12, only its wording said that."""
    words = ["run", "LEAK_dir/net.py", "--weights", "LEAK.pt", "--images=LEAK_photos", "--backend=tvm@~/LEAK/python"]
    rows = {
        "mine": {"reason": "Denied: LEAK_message", "why": "Unknown: LEAK", "cause": "unknown", "log": "log"},
        "tvm": {"reason": "On LEAK 1.jpg, LEAK.png, output is 3 where the reference has 2.", "boxes_file": "boxes"},
        "openvino": {"reason": "The model itself cannot run in fp16: ValueError: LEAK"},
        "inductor": {
            "note": "It runs channels first (Error: LEAK (a). b).",
            "dropped_recipes": "It failed: LEAK.",
            "source_line": "LEAK.py:3",
            "diagnosis": "why",
        },
    }
    notes = []
    if request.param >= 12:  # These sentences have none of the forms that older runs are recognised by.
        rows["mine"] |= {"reason": "LEAK_message was denied", "public_reason": "It raised Denied."}
        rows["tvm"] |= {"reason": "LEAK.jpg gives 3.", "public_reason": "The output is 3 where 2 is right."}
        rows["openvino"] |= {"reason": "LEAK cannot run", "public_reason": None}
        rows["inductor"] |= {"note": "LEAK made it run channels first.", "public_note": "It runs channels first."}
        notes = [{"text": "LEAK.jpg has no label.", "redacted": "An image has no label.", "model": "net"}]
    fake_runs.add(trials=3)
    run = fake_runs.add(
        {"mine": "failed", "tvm": "wrong", "openvino": "unavailable"},
        trials=3,
        rows=rows,
        command=["torchderby", *words],
        format_version=request.param,
        warning_notes=notes,
        warnings=["net: pictures without labels are left out of the figure: LEAK.jpg."],
        identity={"remarks": ["In LEAK.jpg, the first of 2 pictures, eager finds a cat."]},
    )
    (run.folder / "log").write_text("password=LEAK_printed")
    (run.folder / "why").write_text(json.dumps({"code": "key = 'LEAK'", "remark": "LEAK"}))
    fault = {"kind": "missing", "wanted": [1, 2, 3, 4], "wanted_label": 1, "got": None, "got_label": None}
    boxes = {"input": "On LEAK.jpg", "picture": 0, "size": [8, 8], "jpeg": JPEG, "faults": [fault]}
    (run.folder / "boxes").write_text(json.dumps(boxes))
    return run


def leaks(fake_runs):
    return [name for name, text in contents(fake_runs.reports).items() if "LEAK" in text or JPEG in text]


def test_the_users_own_text_and_pictures_stay_out(fake_runs, command, leaky):
    command("report")
    command("report", fake_runs.runs[0].id, leaky.id)
    command("compare", "previous", "latest", f"--reports={fake_runs.reports}", status=1)
    assert not leaks(fake_runs)
    command("publish")
    assert not leaks(fake_runs)
    page = (fake_runs.reports / leaky.id / "index.html").read_text()
    assert all(text in page for text in ("It raised Denied.", "output is 3 where", "net.py --weights FILE"))
    assert '<rect class="missing' in page
    link = re.search(r'href="([^"]*)">The log', page)[1]
    assert (fake_runs.reports / leaky.id / link).read_text() == "password=LEAK_printed"


def test_a_published_scope_has_the_fixed_numbers_but_none_of_the_users_strings(fake_runs, command):
    scope = Scope(inputs=[], fixed={"prompt": "'LEAK'", "temperature": "0.75"})
    run = fake_runs.add(trials=3, rows={"inductor": {"scope": scope}})
    command("report")
    assert not leaks(fake_runs)
    published = pd.read_parquet(fake_runs.reports / run.id / "cases.parquet").set_index("backend").scope["inductor"]
    assert json.loads(published)["fixed"] == {"prompt": "…", "temperature": "0.75"}


def test_they_are_shown_when_asked_for_and_go_again(fake_runs, command, leaky):
    command("publish")
    command("report", "--include-private")
    command("report", fake_runs.runs[0].id, leaky.id, "--include-private")
    page = (fake_runs.reports / leaky.id / "index.html").read_text()
    assert all(text in page for text in ("LEAK_printed", "LEAK_message", JPEG))
    command("publish")
    assert not leaks(fake_runs)


@pytest.mark.parametrize(("backend", "shown"), [("tvm", True), ("mine", False)])
def test_a_built_in_model_on_a_built_in_backend_keeps_its_log(fake_runs, command, backend, shown):
    run = fake_runs.add({backend: "failed"}, trials=3, rows={backend: {"log": "log"}}, identity=BUILT_IN)
    (run.folder / "log").write_text("the last words")
    command("publish")
    assert ("the last words" in (fake_runs.reports / run.id / "index.html").read_text()) == shown


def test_a_site_of_the_first_release_is_updated_and_cleaned(fake_runs, command, leaky):
    """Its pages showed everything, and did not name their generator."""
    command("publish", "--include-private")
    command("report", fake_runs.runs[0].id, leaky.id, "--include-private")
    shutil.rmtree(fake_runs.reports / ".stamps")
    for page in fake_runs.reports.rglob("*.html"):
        page.write_text(re.sub(r'<meta name="generator".*\n', "", page.read_text()))
    assert leaks(fake_runs)
    command("publish")
    assert not leaks(fake_runs)


@pytest.mark.parametrize("text", ["{", "7", '{"builds": "<b>"}', '{"profile": [{"ms": 1}]}'])
def test_a_damaged_diagnosis_or_drawing_is_left_out(command, leaky, text):
    for name in ("why", "boxes"):
        (leaky.folder / name).write_text(text)
    assert "why is damaged" in command("report").out


def test_the_markdown_is_public_unless_asked(fake_runs, command):
    fake_runs.add(trials=3)
    fake_runs.add({"inductor": "failed"}, trials=3, rows={"inductor": {"reason": "LEAK_message was denied"}})
    assert "LEAK" not in command("compare", "previous", "latest", "--markdown", status=1).out
    assert "was denied" in command("compare", "previous", "latest", "--markdown", "--include-private", status=1).out


def test_an_exported_run_holds_nothing_private_and_compares_alike(fake_runs, command, leaky, tmp_path):
    def verdicts():
        changes = command.json("compare", "previous", "latest", status=1)["changes"]
        return [(change["case"], change["change"], change["ratio"]) for change in changes]

    before = verdicts()
    assert command.json("export", tmp_path / "shared")["runs"] == [run.id for run in fake_runs.runs]
    assert command.json("export", tmp_path / "shared")["runs"] == []
    assert [name for name, text in contents(tmp_path / "shared").items() if "LEAK" in text or JPEG in text] == []
    fake_runs.results = tmp_path / "shared"
    assert verdicts() == before
    assert command.json("publish")["warnings"] == []
    assert "are never replaced" in command("export", tmp_path / "shared", status=2).err


def test_an_options_text_is_hidden_and_its_case_keeps_one_history(fake_runs, command, tmp_path):
    options = {"level": 3, "session.debug_dir": "/srv/LEAK/client"}
    for ms in (10, 13):
        words = [
            "torchderby",
            "run",
            "net",
            "--option=inductor.level=3",
            "--option=inductor.session.debug_dir=/srv/LEAK",
        ]
        run = fake_runs.add({"inductor": ms}, identity=BUILT_IN, command=words)
        eager, row = run.rows
        run.rows = [eager, replace(row, case=row.case + options_in_case(options), options=options, log="log")]
        renamed = [call._replace(case=run.rows[1].case) for call in run.samples[row.case]]
        run.put_samples([*run.samples[eager.case], *renamed], [*chain(*run.control_samples.values())])
        run.put()
        (run.folder / "log").write_text("cannot write /srv/LEAK/client")
    command("export", tmp_path / "shared")
    for results in (fake_runs.results, tmp_path / "shared"):
        fake_runs.results = results
        command("publish")
        command("report", "--figures=svg")
        markdown = command("compare", "previous", "latest", "--markdown", status=1).out
        assert "inductor is slower" in markdown and "LEAK" not in markdown and not leaks(fake_runs)
        assert len(list(fake_runs.reports.glob("history/*/*"))) == 2
    assert "LEAK" not in str(contents(tmp_path / "shared"))
    assert "level=3" in (fake_runs.reports / run.id / "index.html").read_text()


@pytest.mark.parametrize("flags", [(), ("--include-private",)])
def test_an_address_keeps_only_its_host(fake_runs, command, flags):
    text = "Failed to fetch (https://me:LEAK@index.example:8443/LEAK/simple/?token=LEAK#LEAK), twice."
    rows = {"tvm": {"reason": text, "public_reason": text, "log": "log"}}
    run = fake_runs.add({"tvm": "failed"}, rows=rows, warnings=[text], identity=BUILT_IN, trials=3)
    (run.folder / "log").write_text(text)
    command("publish", *flags)
    assert not leaks(fake_runs)
    assert "(https://index.example:8443), twice." in (fake_runs.reports / run.id / "index.html").read_text()
