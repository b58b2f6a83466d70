"""NAME==VERSION and `bisect`, through the real command and uv, on an index in a folder."""

import json
import signal

import pytest
from packaging.version import Version

from harness.runner.processes import environments
from tools import local_index

RELEASES = {
    "1.0": {},
    "1.1": {},
    "1.2": {"tag": "py3-none-win32"},
    "1.10": {"offset": 1},
    "1.11": {"offset": 1},
    "2.0rc1": {},
    "2.0": {"reports": "1.0"},
    "2.1": {"passes": 40},
}


@pytest.fixture
def index(tmp_path):
    return local_index.write(tmp_path / "acme", RELEASES)


def test_releases_are_listed_in_order_for_any_platform(index, monkeypatch):
    for name, value in index.items():
        monkeypatch.setenv(name, value)
    found = environments.releases_between("acme-runtime<9", Version("1.1"), Version("2.1"))
    assert list(map(str, found)) == ["1.1", "1.2", "1.10", "1.11", "2.0", "2.1"]


@pytest.mark.parametrize("oldest", ["1.0+cu128", "1.1", "1.2rc1"], ids=["labelled", "yanked", "candidate"])
def test_an_end_need_not_be_an_ordinary_release(tmp_path, monkeypatch, oldest):
    releases = {"1.0+cu128": {}, "1.1": {"yanked": True}, "1.2rc1": {}, "1.2": {}, "1.3rc1": {}, "1.3": {}}
    for name, value in local_index.write(tmp_path / "acme", releases).items():
        monkeypatch.setenv(name, value)
    found = environments.releases_between("acme-runtime", Version(oldest), Version("1.3"))
    assert list(map(str, found)) == [oldest, "1.2", "1.3"]


@pytest.mark.parametrize(("asked", "pinned"), [("11.4", "11.4.0.77"), ("11.5", "11.5"), ("12", "12")])
def test_a_version_with_fewer_parts_than_the_releases_is_found_and_keeps_its_extras(
    tmp_path, monkeypatch, asked, pinned
):
    for name, value in local_index.write(tmp_path, {"11.4.0.77": {}, "11.4.1.5": {}, "11.5": {}, "11.5.1": {}}).items():
        monkeypatch.setenv(name, value)
    assert environments._pinned("acme-runtime[cuda,cudnn]<13", asked) == f"acme-runtime[cuda,cudnn]=={pinned}"


@pytest.mark.parametrize(
    ("reported", "wanted", "same"),
    [
        ("2.14.1+cu130", "2.14.1", True),
        ("2.14.1+cu130", "2.14.1+cpu", False),
        ("11.4.0.77", "11.4", True),
        ("11.40.0.1", "11.4", False),
        ("RTX 1.7.0", "1.7", True),
        ("0.27.0.post1", "0.27.0", False),
        ("2.15.0.dev1", "2.15.0", False),
        ("unknown", "1", False),
    ],
)
def test_the_version_is_read_back(reported, wanted, same):
    assert environments.is_version(reported, wanted) == same


@pytest.mark.slow
@pytest.mark.fresh
@pytest.mark.own_cache
def test_versions_share_rounds_and_the_cache(sandbox, index):
    backends = [f"--backend=acme{pin}" for pin in ("==1.0", "==1.2", "==2.0", "")]
    out, err = sandbox.call("run", "tiny.py", *backends, "--quick", "--device=cpu", "--json", **index)
    rows = {row["backend"]: row for row in json.loads(out)["results"]}
    assert "For acme-runtime==1.0, uv will download acme-runtime==1.0" in err
    assert (rows["acme==1.0"]["status"], rows["acme==1.0"]["version"]) == ("ok", "1.0")
    assert rows["acme==1.0"]["latency_ms"] > 0
    assert {rows[name]["status"] for name in ("acme==1.2", "acme==2.0", "acme")} == {"unavailable"}
    assert "no wheels with a matching platform tag" in rows["acme==1.2"]["reason"]
    assert "reports the version 1.0" in rows["acme==2.0"]["reason"]
    assert rows["acme"]["reason"].endswith("add it with: pip install acme-runtime")
    listed = json.loads(sandbox.call("cache", "--json")[0])["entries"]
    held = {one["model"] for one in listed if one["content"] == "environment"}
    assert held == {"acme-runtime==1.0", "acme-runtime==2.0"}
    sandbox.call("cache", "prune", "--cache-limit=0.001MB")
    assert not list(sandbox.cache.rglob("acme_runtime*"))


@pytest.mark.slow
@pytest.mark.fresh
def test_an_interrupted_bisection_resumes_and_ends_with_a_range(sandbox, index):
    arguments = "bisect", "tiny.py", "--backend=acme", "--good", "1.0", "--bad=1.11", "--device=cpu", "--json"
    process, results = sandbox.start(*arguments, **index), sandbox.folder / "results"

    def stored():
        return [run for file in results.glob("*/unfinished.json") for run in json.loads(file.read_text())["runs"]]

    sandbox.wait_until(lambda: len(stored()) == 2, process)
    process.send_signal(signal.SIGINT)
    assert "give the same command to go on" in process.communicate()[1]
    assert stored()[1] == "check acme==1.1, 1"
    out, err = sandbox.call(*arguments, **index)
    found = json.loads(out)
    assert "checking acme==1.1\n" not in err
    assert (found["last_good"], found["skipped"], found["first_bad"]) == ("acme==1.1", ["acme==1.2"], "acme==1.10")
    assert found["explain"] == "torchderby explain tiny.py --device cpu --backend acme==1.10"
    (folder,) = results.iterdir()
    assert (folder / "steps.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((folder / "bisection.json").read_text())["steps"] == found["steps"]
    assert not stored()


@pytest.mark.slow
@pytest.mark.fresh
@pytest.mark.timed
def test_a_slowdown_is_bisected(sandbox, tmp_path):
    index = local_index.write(tmp_path / "acme", {"3.0": {}, "3.1": {"passes": 40}})
    arguments = "bisect", "tiny.py", "--backend=acme", "--good=3.0", "--bad=3.1", "--budget=1", "--threads=1"
    out, _ = sandbox.call(*arguments, "--device=cpu", **index)
    assert "acme==3.1 is the first version that is slower, and acme==3.0 the last good one." in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("bisect tiny.py --good 1 --bad 2", "needs one --backend"),
        ("bisect tiny.py --backend tvm==1 --good 1 --bad 2", "by its name alone"),
        ("bisect tiny.py --backend tvm --good 1", "needs --good VERSION and --bad VERSION"),
        ("bisect tiny.py --backend tvm --good 1 --bad 1.0", "are both 1"),
        ("bisect tiny.py --backend tvm --good 1 --bad 2 --batch 1,2", "takes one case"),
        ("bisect tiny.py --backend tvm --python nowhere --python else", "neither a Python"),
        ("run tiny.py --backend tvm==1.*", "is no version of tvm"),
    ],
)
def test_bad_input_names_its_cause(sandbox, arguments, message):
    assert message in sandbox.call(*arguments.split(), status=2)[1]
