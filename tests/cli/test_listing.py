"""`list` asks a worker only when something on the machine has changed."""

import json
import os

import pytest

from harness.backends import registry
from harness.cli import listing


@pytest.mark.parametrize("change", ["nothing", "variable", "program", "device", "plug-in", "damage"])
def test_the_answer_is_kept_until_something_changes(change, tmp_path, monkeypatch, capsys):
    def listed(device=None):
        listing.list_all(as_json=True, device=device)
        return json.loads(capsys.readouterr().out)["device"]

    answers = iter(["first", "second"])
    monkeypatch.setattr(listing, "_ask_worker", lambda *_: {"device": next(answers), "backends": []})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (programs := tmp_path / "bin").mkdir()
    os.utime(programs, (0, 0))
    monkeypatch.setenv("PATH", str(programs))
    assert listed() == "first"
    if change == "variable":
        monkeypatch.setenv("CXX", "clang++")
    elif change == "program":
        (programs / "g++").touch()
    elif change == "plug-in":
        monkeypatch.setattr(registry, "is_built_in", lambda name: name != "tvm")
    elif change == "damage":
        next(tmp_path.glob("cache/*/backends.json")).write_text("{")
    assert listed("cpu" if change == "device" else None) == ("first" if change == "nothing" else "second")
