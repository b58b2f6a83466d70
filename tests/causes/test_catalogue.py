"""Every cause against a message of the real tool."""

import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness.causes import decoding, known, reading

HERE = Path(__file__).parent
QUOTED = tomllib.loads((HERE / "quoted.toml").read_text())
# These have no message of a tool's. tests/diagnose/test_compilers.py holds that each is met in a real search.
SEARCHED = {name for name, cause in known.causes().items() if "wrong answer" in cause.patterns[0].needle} | {"timeout"}
PROVOKED = [name for name in known.causes() if name not in {*QUOTED, *SEARCHED}]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    subprocess.run([sys.executable, HERE / "provocations.py", folder, *PROVOKED], check=True)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("name", PROVOKED)
def test_the_real_tools_message_is_recognised(logs, name):
    with (logs / f"{name}.log").open("rb") as log:
        found = reading.read(decoding.pieces(log, name))
    cause = known.causes()[name]
    if cause.kind == "notice":
        assert (found.findings, found.notes) == ([], [cause.cause])
        return
    of_its_kind = {
        one.cause for one in found.findings if one.kind == "failure" or cause.kind != "failure" or cause.refines
    }
    assert of_its_kind == {name}, (logs / f"{name}.log").read_text()
    assert all(re.search(r"\.py:\d+$", one.place) for one in found.findings if one.kind == "slowdown")


@pytest.mark.parametrize("name", QUOTED)
def test_a_quoted_message_is_recognised(name):
    assert [one.cause for one in reading.read([QUOTED[name]]).findings] == [name]


def test_our_own_time_out_is_recognised():
    assert reading.cause_of("It did not finish within 4 s; --timeout sets the limit.").cause == "timeout"


def test_each_entry_is_whole():
    for cause in known.causes().values():
        assert cause.source.startswith("https://") and cause.cause.endswith(".") and cause.fix.endswith(".")
        assert cause.blame in (None, "model", "exporter") and cause.refines in (None, *known.causes())
        for pattern in cause.patterns:
            assert len(pattern.needle) >= 8
            known.filled(cause.cause + cause.fix, dict.fromkeys(pattern.regex.groupindex, "x"))
