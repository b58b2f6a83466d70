"""A gate that runs `compare previous latest` night after night."""

import shutil

import pytest

from harness.results import runs


@pytest.fixture
def gate(command, tmp_path, monkeypatch):
    """Return a function that runs the gate, checks its exit status, and returns its changes by backend."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "expected.toml").write_text("")

    def gate(status, old="previous"):
        flags = old, "latest", "--expected", tmp_path / "expected.toml"
        answer = command.json("compare", *flags, status=status)
        assert answer["conclusion"] == {0: "passed", 1: "failed", 3: "unknown"}[status]
        for out in (command("compare", *flags, *more, status=status).out for more in ([], ["--markdown"])):
            assert ("No regression" in out, "Could not tell" in out) == (status == 0, status == 3)
        return {change["backend"]: change for change in answer["changes"]}

    return gate


def accept_as_told(command, tmp_path, status):
    """Copy the lines that `compare` prints into the file of --expected."""
    out = command("compare", "previous", "latest", status=status).out
    lines = out.partition("in the file of --expected:")[2].splitlines()
    (tmp_path / "expected.toml").write_text("\n".join(line for line in lines if line.startswith("  ")))


def test_a_slowdown_fails_until_it_is_mended(fake_runs, gate):
    good = fake_runs.add()
    for _ in range(3):
        fake_runs.add({"inductor": 13})
        change = gate(1)["inductor"]
        assert (change["change"], change["old_run"]) == ("slower", good.id)
    fake_runs.add()
    assert gate(0)["inductor"]["change"] == "same"


def test_an_accepted_time_is_the_new_good_time(fake_runs, gate, command, tmp_path):
    first, _ = fake_runs.add(), fake_runs.add({"inductor": 13})
    accepted = fake_runs.add({"inductor": 13})
    accept_as_told(command, tmp_path, 1)
    assert gate(0)["inductor"]["expected"]
    fake_runs.add({"inductor": 13})
    assert gate(0)["inductor"]["old_run"] == gate(0, first.id)["inductor"]["old_run"] == accepted.id
    fake_runs.add({"inductor": 16})
    for old in ("previous", first.id):
        assert gate(1, old)["inductor"]["ratio"] == pytest.approx(16 / 13, rel=0.03)


def test_a_time_that_was_once_better_is_the_one_to_keep(fake_runs, gate):
    for ms in (13, 10, 13, 13):
        fake_runs.add({"inductor": ms})
    assert gate(1)["inductor"]["old_run"] == fake_runs.runs[1].id


def test_a_wrong_night_does_not_hide_a_slowdown(fake_runs, gate):
    for result in (10, 14, "wrong", 20):
        fake_runs.add({"inductor": result})
    assert gate(1)["inductor"]["ratio"] == pytest.approx(2, rel=0.03)
    fake_runs.add({"inductor": "wrong"})
    fake_runs.add()
    change = gate(0)["inductor"]
    assert (change["change"], change["ratio"]) == ("fixed", pytest.approx(1, abs=0.03))


def test_a_lost_ok_fails_on_every_night(fake_runs, gate):
    fake_runs.add()
    for _ in range(2):
        fake_runs.add({"inductor": "unverified"})
        assert gate(1)["inductor"]["change"] == "broke"


def test_a_wide_interval_cannot_tell_and_is_no_good_time(fake_runs, gate):
    good = fake_runs.add(trials=9)
    fake_runs.add({"inductor": 11}, trials=3, scatter=0.09)
    change = gate(3)["inductor"]
    assert (change["change"], change["conclusion"], change["ratio"] > 1.05) == ("unclear", "unknown", True)
    fake_runs.add({"inductor": 12})
    assert gate(1)["inductor"]["old_run"] == good.id


def test_a_case_that_may_be_faster_and_is_surely_not_slower_passes(fake_runs, gate, command):
    fake_runs.add()
    fake_runs.add({"inductor": 9.58})
    change = gate(0)["inductor"]
    assert (change["change"], change["ratio_low"] < 1 / 1.05, change["ratio_high"] < 1.05) == ("unclear", True, True)
    assert "1 not slower" in command("compare", "previous", "latest").out


def test_a_case_that_vanishes_is_missed_until_that_is_accepted(fake_runs, gate, command, tmp_path):
    fake_runs.add({"tvm": 5, "tensorrt": "unavailable"})
    for _ in range(2):
        fake_runs.add()
        assert gate(3)["tvm"]["change"] == "removed"
    accept_as_told(command, tmp_path, 3)
    gate(0)
    fake_runs.add()
    assert "tvm" not in gate(0)


def test_two_commands_can_share_a_folder(fake_runs, gate):
    def night(backend):
        fake_runs.add({backend: 5}, command=["torchderby", "run", "net.py", "--backend", backend])

    night("tvm")
    night("openvino")
    gate(3)
    for backend in ("tvm", "openvino"):
        night(backend)
        gate(0)


def test_other_inputs_begin_a_new_history(fake_runs, gate):
    fake_runs.add()
    for status in (3, 0):
        fake_runs.add({"inductor": 30}, identity={"inputs": ["float32[1, 9, 8, 8]"]})
        gate(status)


def test_a_long_history_is_read_once_and_again_if_it_changes(fake_runs, gate, monkeypatch):
    for night in range(12):
        fake_runs.add({"inductor": 13 if night else 10}, trials=4)
    gate(1)
    opened, read = set(), runs.read
    monkeypatch.setattr(runs, "read", lambda folder: opened.add(folder.name) or read(folder))
    fake_runs.add({"inductor": 13})
    assert gate(1)["inductor"]["old_run"] == fake_runs.runs[0].id
    assert len(opened) <= 4
    shutil.rmtree(fake_runs.runs[0].folder)
    gate(0)


def test_an_accepted_run_must_be_an_id(command, tmp_path):
    (tmp_path / "e.toml").write_text('[net]\ntvm = { accept = "latest" }')
    assert "not the id of a run" in command("compare", "a", "b", "--expected", tmp_path / "e.toml", status=2).err
