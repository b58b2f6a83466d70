"""A run that is killed again and again still ends as if it had not been."""

import json
import os
import random
import shutil
import signal
import subprocess

import pandas as pd
import pytest

from harness.cli.main import main
from harness.core.notes import Note
from harness.results import runs
from harness.runner.storing import resume

pytestmark = pytest.mark.slow

DETACHES = """
import subprocess

def compile(module, example_inputs):
    subprocess.run("setsid sleep 600 &", shell=True)
    return module
"""
FAILS = """
def compile(module, example_inputs):
    with open("tries", "a") as tries:
        tries.write(f"{len(example_inputs[0])}")
    raise ValueError("no such operator")
"""
KILLS = (
    "import os, psutil\ndef compile(module, example_inputs):\n"
    "    command = next(one for one in psutil.Process().parents() if 'resume.json' in str(one.open_files()))\n"
    "    if not os.path.exists('spare'): command.kill()\n"
)
START = ("run", "tiny.py", "--batch=1,2", "--quick", "--device=cpu", "--backend=detaches.py", "--backend=fails.py")


def done(folder):
    return {row.case: row for row in runs.read(folder).rows if row.latency_ms or row.status == "failed"}


def require_whole(folder):
    readers = {".json": lambda file: json.loads(file.read_bytes()), ".parquet": pd.read_parquet}
    for file in (file for file in folder.rglob("*") if file.is_file() and not file.match(".*.draft")):
        if reader := next((reader for suffix, reader in readers.items() if suffix in file.suffixes), None):
            reader(file)
        else:
            assert file.read_text().endswith("no such operator\n")


def test_twenty_kills_at_random_moments_lose_nothing_and_repeat_nothing(sandbox):
    sandbox.write("detaches.py", DETACHES)
    tries, results = sandbox.folder / sandbox.write("tries", ""), sandbox.folder / "results"
    sandbox.write("fails.py", FAILS)
    draw, kills, finished, folder, kept = random.Random(0), 0, [], None, {}
    while kills < 20 or folder:
        before = tries.read_text()
        process = sandbox.start(*(["run", "--resume", folder.name] if folder else START))
        # Wait for some lines of progress and then a little longer, so that the machine's speed does not matter.
        for _ in range(draw.randrange(8)):
            process.stderr.readline()
        try:
            process.wait(draw.uniform(0, 2) if kills < 20 else None)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            kills += 1
        assert "Traceback" not in process.communicate()[1]
        assert process.returncode in (0, -9)
        sandbox.wait_until(lambda: not sandbox.survivors())
        if not (folder := next(iter(set(results.glob("[0-9]*")) - set(finished)), None)):
            continue
        require_whole(folder)
        assert done(folder).items() >= kept.items()
        assert not {str(row.batch) for row in kept.values() if row.log} & set(tries.read_text().removeprefix(before))
        kept = done(folder)
        if runs.read(folder).manifest.finished:
            finished, folder, kept = [*finished, folder], None, {}

    for run in map(runs.read, finished):
        assert [row.status for row in run.rows] == ["ok", "ok", "failed"] * 2
        for row in (row for row in run.rows if row.status == "ok"):
            calls = pd.DataFrame(run.samples[row.case])
            assert not calls.duplicated(["process", "round", "call"]).any()
            assert (calls.process.nunique(), row.latency_ms) == (3, pytest.approx(calls.duration_ns.median() / 1e6))


@pytest.fixture(scope="module")
def stopped(shared_sandbox):
    """Return a check that was killed after its first row, of files outside the working folder."""
    model = str(
        shared_sandbox.folder
        / shared_sandbox.write("my modèls/net.py", (shared_sandbox.folder / "tiny.py").read_text())
    )
    shared_sandbox.call(
        "check",
        model,
        "--device=cpu",
        "--backend",
        shared_sandbox.write("kills.py", KILLS + "    return module"),
        status=-9,
    )
    return shared_sandbox


@pytest.fixture
def moved(stopped, sandbox, monkeypatch, capsys):
    """Copy the killed check and its files to another folder, and return a function that resumes it there."""
    shutil.copytree(stopped.folder, sandbox.folder, dirs_exist_ok=True)
    monkeypatch.chdir(sandbox.folder / "my modèls")
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    (folder,) = (sandbox.folder / "results").iterdir()

    def resume(*arguments, status):
        places = f"--cache={sandbox.folder}/cache/torchderby", f"--reports={sandbox.folder}/reports"
        assert main(["check", "--resume", str(folder), *places, *arguments]) == status
        return "".join(capsys.readouterr())

    return folder, resume


def test_it_goes_on_from_any_folder_and_then_there_is_nothing_left(moved, sandbox, stopped):
    folder, resume = moved
    assert str(stopped.folder) not in (folder / "resume.json").read_text()
    (first,) = runs.read(folder).rows
    sandbox.write("spare", "")
    resume("--device=cpu", status=0)
    run = runs.read(folder)
    assert (run.rows[0], run.rows[1].status, run.manifest.finished) == (first, "ok", True)
    assert {file.name for file in folder.iterdir()} == {"run.json", "cases.parquet", "samples.parquet"}
    stored = {file: file.read_bytes() for file in folder.iterdir()}
    assert "nothing to resume" in resume(status=0)
    assert stored == {file: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("file", "old", "new", "said"),
    [
        ("my modèls/net.py", "nn.ReLU", "nn.SiLU", "the source or weights of net changed"),
        ("kills.py", "return module", "return module.eval()", "the backend kills changed"),
        ("results/*/run.json", '"numpy": "', '"numpy": "0.', "versions have changed (numpy 0."),
        ("results/*/run.json", '"cpus": ', '"cpus": 99', "the hardware has changed (usable CPUs 99"),
        ("results/*/resume.json", '"configs"', "", "its resume.json cannot be read"),
        ("results/*/resume.json", '"has_build_shape": true', '"has_build_shape": "yes"', "its resume.json is damaged"),
        ("results/*/resume.json", "net.py", "gone.py", "a file of net is gone"),
    ],
)
def test_a_change_is_named_and_nothing_is_touched(moved, sandbox, file, old, new, said):
    folder, resume = moved
    (path,) = sandbox.folder.glob(file)
    path.write_text(path.read_text().replace(old, new))
    stored = {file: file.read_bytes() for file in folder.iterdir()}
    assert said in resume(status=2)
    assert stored == {file: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize(
    ("flag", "said"),
    [("--batch=4", "--batch is not what"), ("resnet50", "the models are not what"), ("--cluster=auto", "without one")],
)
def test_the_options_cannot_be_changed(moved, flag, said):
    assert said in moved[1](flag, status=2)


def test_a_warning_is_dropped_by_its_model_and_not_by_its_wording(fake_runs):
    rows = fake_runs.add(trials=3).rows
    about_it, about_another = Note("It was busy.", model="net"), Note("net: This one only starts alike.", model="other")
    assert resume.warnings_left([about_it, about_another], rows, kept=[]) == [about_another]
    assert resume.warnings_left([about_it], rows, kept=rows) == [about_it]
