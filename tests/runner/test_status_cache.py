"""An `ok` status is reused while nothing that it depends on has changed."""

from types import SimpleNamespace

import pytest

from harness.core.protocol import Recheck, Verify
from harness.runner.host import surroundings


def verified(fake, *backends, verb="check", **flags):
    result = fake.run(*backends, verb=verb, **flags)
    names = set(dict(fake.sent(Verify)))
    assert {label for label, row in result.rows.items() if not row.status_cached} == names
    return names


def test_a_second_check_verifies_only_what_was_not_ok(fake):
    fake.script("tvm", verdicts=["wrong"] * 2)
    fake.script("openvino", verdicts=["unverified"] * 2)
    (file := fake.folder / "mine.py").write_text("def compile(module, example_inputs): return module")
    backends = "onnxruntime", "tvm", "openvino", file
    fake.run(*backends, verb="check")
    assert verified(fake, *backends) == {"tvm", "openvino", "mine"}


@pytest.mark.parametrize("change", ["variable", "package", "source tree", "build", "tolerance", "inputs"])
def test_any_change_is_verified_again(fake, monkeypatch, change):
    verified(fake, "tvm")
    assert not verified(fake, "tvm")
    if change == "variable":
        monkeypatch.setenv("ONEDNN_DEFAULT_FPMATH_MODE", "BF16")
    elif change == "package":
        fake.packages = {"torch": "2.1"}
    elif change == "source tree":
        monkeypatch.setattr(surroundings, "find_spec", lambda name: SimpleNamespace(origin=f"/src/{name}/__init__.py"))
    elif change == "build":
        next(fake.folder.glob("cache/build-*/*/content")).write_text("damaged")
    flags = {"tolerance": {"tolerance": 1e-9}, "inputs": {"inputs": 3}}.get(change, {})
    assert "tvm" in verified(fake, "tvm", **flags)


def test_a_second_run_times_and_rechecks_without_verifying(fake):
    fake.script("tvm", 5.0)
    assert verified(fake, "tvm", verb="run") == {"eager", "tvm"}
    fake.script("tvm", 2.5)
    row = fake.run("tvm").rows["tvm"]
    assert (fake.sent(Verify), row.status, row.status_cached) == ([], "ok", True)
    assert row.latency_ms == pytest.approx(2.5, rel=0.05)
    assert set(dict(fake.sent(Recheck))) == {"eager", "tvm"}


def test_a_fault_during_timing_discards_the_status(fake):
    verified(fake, "tvm")
    fake.script("tvm", rechecks=["wrong"] * 9)
    assert fake.run("tvm").rows["tvm"].status == "wrong"
    assert verified(fake, "tvm") == {"tvm"}


def test_calibrate_always_verifies(fake):
    verified(fake, "eager")
    assert not any(row.status_cached for row in fake.run("eager", verb="calibrate").rows.values())
