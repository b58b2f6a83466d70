import pytest

from harness.store.cache import Cache


def make(folder):
    (folder / "model").write_text("weights")
    return {"seconds": 3}


def test_an_entry_is_made_once_and_keeps_its_facts(tmp_path):
    assert not Cache(tmp_path).fetch("key", make).reused
    again = Cache(tmp_path).fetch("key", pytest.fail)
    assert (again.reused, again.facts) == (True, {"seconds": 3})


def test_a_failure_is_not_kept(tmp_path):
    with pytest.raises(ZeroDivisionError):
        Cache(tmp_path).fetch("key", lambda folder: (make(folder), 1 / 0))
    assert not list(tmp_path.rglob("model"))
    assert not Cache(tmp_path).fetch("key", make).reused


def test_a_truncated_entry_is_made_again(tmp_path):
    (Cache(tmp_path).fetch("key", make).folder / "model").write_text("wei")
    assert (Cache(tmp_path).fetch("key", make).folder / "model").read_text() == "weights"
