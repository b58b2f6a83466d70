import json
import os
import signal

import pytest

from harness.cli.main import main
from harness.results.cache import BuildCost, Cache

KEYS = [f"build-{number:032x}" for number in range(3)]


def make(folder, weights="weights"):
    (folder / "model").write_text(weights)
    return BuildCost(seconds=3, memory_mb=5)


def test_an_entry_is_made_once_and_keeps_its_cost(tmp_path):
    assert not Cache(tmp_path).fetch("key", make).reused
    again = Cache(tmp_path).fetch("key", pytest.fail)
    assert (again.reused, again.cost) == (True, BuildCost(3, 5))


def test_a_failure_is_not_kept(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Cache(tmp_path).fetch("key", lambda folder: (make(folder), 1 / 0))
    assert not list(tmp_path.iterdir())
    assert not Cache(tmp_path).fetch("key", make).reused


@pytest.mark.parametrize(
    ("name", "damaged"),
    [("model", "wei"), ("model", "\0" * 7), *(("manifest.json", text) for text in ("", "{", "[1]", '{"folder": 1}'))],
)
def test_a_damaged_entry_is_made_again(tmp_path, name, damaged):
    Cache(tmp_path).fetch("key", make)
    next(tmp_path.rglob(name)).write_text(damaged)
    again = Cache(tmp_path).fetch("key", make)
    assert (again.reused, (again.folder / "model").read_text()) == (False, "weights")


def test_what_one_run_discards_another_can_go_on_reading(tmp_path):
    reader, discarder = Cache(tmp_path), Cache(tmp_path)
    read = reader.fetch("key", make)
    discarder.fetch("key", pytest.fail)
    discarder.discard("key")
    assert not discarder.fetch("key", make).reused
    assert (read.folder / "model").read_text() == "weights"


@pytest.fixture
def filled(tmp_path):
    """Three entries of a megabyte, the first the longest unused, beside something of the user's."""
    cache = Cache(tmp_path)
    for age, key in enumerate(KEYS, 1):
        entry = cache.fetch(key, lambda folder: make(folder, "w" * 10**6), "[b]net", "tvm")
        os.utime(entry.folder.with_name("manifest.json"), (age, age))
    cache.release()
    (tmp_path / "holiday-photos").mkdir()
    return cache


def test_the_longest_unused_go_first_and_what_is_in_use_stays(filled, tmp_path):
    filled.fetch(KEYS[0], pytest.fail)
    assert [item.key for item in Cache(tmp_path).prune(2.5)] == [KEYS[1]]
    assert [item.key for item in Cache(tmp_path).prune(0)] == [KEYS[2]]
    filled.release()
    Cache(tmp_path).prune(0)
    assert [path.name for path in tmp_path.iterdir()] == ["holiday-photos"]


def test_what_a_killed_build_left_goes_whatever_the_limit(filled, tmp_path):
    (tmp_path / KEYS[2] / "manifest.json").unlink()
    assert [item.key for item in filled.prune(1000)] == [KEYS[2]]


def test_what_is_being_built_stays(tmp_path):
    def make_while_another_run_prunes(folder):
        cost = make(folder)
        assert Cache(tmp_path).prune(0) == []
        return cost

    assert (Cache(tmp_path).fetch(KEYS[0], make_while_another_run_prunes).folder / "model").exists()


def test_the_command_shows_prunes_and_clears(filled, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def command(*arguments, status=0):
        assert main(["cache", *arguments, f"--cache={tmp_path}"]) == status
        return "".join(capsys.readouterr())

    shown = command("--cache-limit=1MB")
    assert "[b]net" in shown
    assert "holds 3 entries of 3.0 MB, and its limit is 1.0 MB" in shown
    monkeypatch.setenv("TORCHDERBY_CACHE_LIMIT", "0.0015 GB")
    pruned = json.loads(command("prune", "--json"))
    assert (pruned["removed"], [entry["key"] for entry in pruned["entries"]]) == (KEYS[:2], KEYS[2:])
    assert "Removed 1 entry" in command("clear")
    assert "must be a size above 0" in command("prune", "--cache-limit=-1", status=2)


def test_only_our_entries_are_removed_and_others_cannot_read_them(tmp_path):
    ours = Cache(tmp_path)
    assert ours.fetch(KEYS[0], make).folder.parent.stat().st_mode & 0o077 == 0
    ours.release()
    theirs = [tmp_path / name / "artifacts" / "model.pt" for name in (f"m-{1:032x}", KEYS[1])]
    for file in theirs:
        file.parent.mkdir(parents=True)
        file.write_text("mine")
    assert [item.key for item in ours.prune(0)] == [KEYS[0]]
    assert all(file.exists() for file in theirs)


@pytest.mark.parametrize(("kind", "links"), [("reference", 2), ("onnx", 1), ("exported", 1), ("build", 1)])
def test_only_files_that_no_compiler_reads_are_shared(tmp_path, kind, links):
    def make(folder):
        (folder / "weights").write_bytes(bytes(2 << 20))
        return BuildCost(0.0, 0.0)

    with Cache(tmp_path) as cache:
        entries = [cache.fetch(f"{kind}-{digit * 32}", make) for digit in "01"]
        assert [(entry.folder / "weights").stat().st_nlink for entry in entries] == [links] * 2
