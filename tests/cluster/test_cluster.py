"""A real Ray cluster on loopback, with token authentication."""

import itertools
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
from safetensors.torch import save_file

from harness.results import runs
from harness.results.stats import intervals

pytestmark = pytest.mark.slow

Loopback = runpy.run_path(str(Path(__file__).parents[2] / "tools" / "loopback.py"))["Loopback"]

NET = """
import json, pathlib, torch
from safetensors.torch import load_file
from parts.layers import Net

def build():
    here = pathlib.Path(__file__).parent
    net = Net(json.loads((here / ("shape" + ".json")).read_text()))
    net.first.load_state_dict(load_file(here / "first.safetensors"))
    return net.eval(), (torch.rand(1, 3, 16, 16),)
"""
LAYERS = """
import torch

class Net(torch.nn.Sequential):
    def __init__(self, width):
        super().__init__()
        self.first, self.last = torch.nn.Conv2d(3, width, 3), torch.nn.Conv2d(width, 2, 1)
"""
# This backend records where it ran, in the test's own folder.
NOTES = """
import os, pathlib, time

def compile(module, example_inputs):
    name, sandbox = pathlib.Path(__file__).stem, pathlib.Path({sandbox!r})
    assert not pathlib.Path(__file__).is_relative_to(sandbox) and "secret" not in str(os.listdir())
    with (sandbox / f"{{name}}.nodes").open("a") as nodes:
        print(os.environ["NODE_NAME"], file=nodes)
    {body}
    return module
"""
STALL = """if not (sandbox / "go").exists():
        (sandbox / "stalled").write_text(f"{os.environ['NODE_NAME']} {os.getpid()}")
        time.sleep(600)"""
SLEEPERS = """
import json, os, sys, time, pathlib
from harness.cluster import connection, dispatch

def work(send, node, name):
    started = time.monotonic()
    if name == "doomed":
        os._exit(1)
    if name == "freezes" and not os.path.exists(sys_argv[2] + "/frozen"):
        pathlib.Path(sys_argv[2], "frozen").write_text(os.environ["NODE_NAME"])
        time.sleep(600)
    time.sleep(0.3)
    send([os.environ["NODE_NAME"], started, time.monotonic()])

sys_argv = list(sys.argv)
with connection.joined(sys.argv[1], pathlib.Path(sys.argv[2])):
    jobs = {dispatch.Task(work, lambda name=name: (name,), dispatch.alive()): name for name in sys.argv[3:]}
    for job, message in dispatch.Dispatch(list(jobs), silence_s=20):
        print(json.dumps([jobs[job], type(message).__name__, message]), file=sys.__stdout__)
"""


@pytest.fixture(scope="module")
def head():
    with Loopback() as cluster:
        yield cluster


@pytest.fixture
def cluster(head, request):
    """Start two new nodes. The second of an `unlike` pair has one CPU, and no ONNX Runtime."""
    unlike = getattr(request, "param", None) == "unlike"
    if unlike and len(os.sched_getaffinity(0)) < 2:
        pytest.skip("needs two CPUs")
    (head.folder / "lacking").mkdir(exist_ok=True)
    (head.folder / "lacking" / "sitecustomize.py").write_text("import sys; sys.modules['onnxruntime'] = None")
    pinned = ["taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))]
    head.add("a")
    head.add("b", pinned, PYTHONPATH=str(head.folder / "lacking")) if unlike else head.add("b")
    yield head
    head.stop_nodes()


def backend(sandbox, name, body=""):
    return "--backend=" + sandbox.write(f"{name}.py", NOTES.format(sandbox=str(sandbox.folder), body=body))


def nodes_of(sandbox, name):
    return (sandbox.folder / f"{name}.nodes").read_text().split()


def stalled(sandbox, process):
    sandbox.wait_until(
        lambda: (sandbox.folder / "stalled").exists() and (sandbox.folder / "stalled").read_text(), process
    )
    node, pid = (sandbox.folder / "stalled").read_text().split()
    sandbox.write("go", "")
    return node, Path("/proc", pid)


def test_a_model_with_its_files_survives_the_death_of_its_node(cluster, sandbox, photos):
    sandbox.write("models/net.py", NET)
    sandbox.write("models/parts/layers.py", LAYERS)
    sandbox.write("models/shape.json", "4")
    sandbox.write("secret.txt", "not the model's")
    sandbox.write("suites/__init__.py", "raise ImportError('a folder of the user shadows the package')")
    save_file(torch.nn.Conv2d(3, 4, 3).state_dict(), sandbox.folder / "models/first.safetensors")
    flags = backend(sandbox, "crashes", "os.abort()"), backend(sandbox, "stalls", STALL), f"--images={photos}"
    process = sandbox.start(
        "run", "models/net.py", *flags, "--quick", "--cluster", cluster.address, "--json", **cluster.environment
    )
    node, worker = stalled(sandbox, process)
    (folder,) = (sandbox.folder / "results").iterdir()
    sandbox.wait_until(lambda: len(runs.read(folder).rows) == 2)
    crash = runs.read(folder).rows[1]
    assert "SIGABRT" in (folder / crash.log).read_text()
    cluster.kill(node)

    out, err = process.communicate()
    assert process.returncode == 0, err
    run = runs.read(folder)
    assert [row["status"] for row in json.loads(out)["results"]] == ["ok", "failed", "ok"]
    assert (run.rows[1], nodes_of(sandbox, "crashes")) == (crash, [node])
    assert set(nodes_of(sandbox, "stalls")[1:]) == {"a", "b"} - {node}
    assert (run.manifest.finished, worker.exists()) == (True, False)
    assert any("went to another node" in warning for warning in run.manifest.warnings)
    (model,) = run.manifest.plan.models
    assert (model.file, model.pictures) == ("models/net.py", "own")
    samples = pd.read_parquet(folder / "samples.parquet")
    assert list(samples) == ["case", "process", "round", "call", "started_ns", "duration_ns", "example", "worker"]
    assert run.rows[2].latency_ms == pytest.approx(intervals.latency_ms(run.samples[run.rows[2].case]))
    assert run.manifest.cluster.platforms[crash.platform].packages["torch"] == run.rows[0].version.partition("+")[0]
    for file in (folder / "run.json", folder / crash.log, sandbox.folder / "reports" / run.id / "index.html"):
        assert not any(private in file.read_text() for private in (str(sandbox.folder), cluster.address))


def test_a_killed_run_is_resumed_without_its_finished_unit(cluster, sandbox):
    sandbox.write("other.py", (sandbox.folder / "tiny.py").read_text().replace("randn(2", "randn(1"))
    flags = (
        backend(sandbox, "stalls", f"if len(example_inputs[0]) == 2: return module\n    {STALL}"),
        "--cluster",
        cluster.address,
    )
    process = sandbox.start("check", "tiny.py", "other.py", *flags, **cluster.environment)
    _, worker = stalled(sandbox, process)
    (folder,) = (sandbox.folder / "results").iterdir()
    sandbox.wait_until(lambda: len(runs.read(folder).rows) == 3)
    before = runs.read(folder).rows
    os.killpg(process.pid, signal.SIGKILL)
    assert "--resume" in process.communicate()[1]
    sandbox.wait_until(lambda: not worker.exists())
    assert sorted(nodes_of(sandbox, "stalls")) == ["a", "b"]

    stored = (folder / "run.json").read_text()
    (folder / "run.json").write_text(stored.replace('"numpy": "', '"numpy": "0.').replace(before[0].platform, "old"))
    assert (
        "versions have changed (numpy 0."
        in sandbox.call("check", "--resume=latest", status=2, **cluster.environment)[1]
    )
    (folder / "run.json").write_text(stored)
    sandbox.call("check", "--resume=latest", **cluster.environment)
    rows = runs.read(folder).rows
    assert [(row.model, row.status) for row in rows] == [("tiny", "ok")] * 2 + [("other", "ok")] * 2
    assert (all(row in rows for row in before), len(nodes_of(sandbox, "stalls"))) == (True, 3)


@pytest.mark.parametrize("cluster", ["unlike"], indirect=True)
def test_on_each_kind_of_machine(cluster, sandbox):
    flags = "--backend=onnxruntime", "--quick", "--on=each", "--cluster", cluster.address
    out, _ = sandbox.call("run", "tiny.py", *flags, **cluster.environment)
    (run,) = map(runs.read, (sandbox.folder / "results").iterdir())
    statuses = {part.manifest.machine.cpus == 1: [row.status for row in part.rows] for part in run.parts}
    assert statuses == {False: ["ok", "ok"], True: ["ok", "unavailable"]}
    page = (sandbox.folder / "reports" / run.id / "index.html").read_text()
    assert "The fastest correct backend on each machine" in page
    for part in run.parts:
        eager, calls = part.rows[0], pd.DataFrame(part.samples[run.rows[0].case])
        assert (eager.machine, eager.case) == (part.manifest.machine.name, run.rows[0].case)
        assert eager.latency_ms == pytest.approx(calls.duration_ns.median() / 1e6)
        assert eager.machine in page
        assert eager.platform in out


def test_a_reproduction_comes_back(cluster, sandbox):
    lies = sandbox.write(
        "lies.py", "def compile(module, example_inputs):\n    return lambda *given: module(*given) + 1"
    )
    folder, rows = sandbox.race(
        "explain", "tiny.py", "--cluster", cluster.address, backends=[lies], **cluster.environment
    )
    row = rows["tiny", "lies"]
    assert (row["status"], (folder / row["diagnosis"]).exists()) == ("wrong", True)
    assert subprocess.run([sys.executable, "repro.py"], cwd=folder / row["repro"], check=False).returncode == 1


def test_units_never_share_a_node_and_one_that_is_lost_gets_one_more_try(cluster, sandbox):
    def dispatch(*names):
        command = [
            sys.executable,
            sandbox.folder / sandbox.write("sleepers.py", SLEEPERS),
            cluster.address,
            sandbox.folder,
            *names,
        ]
        return subprocess.Popen(command, env=os.environ | cluster.environment, stdout=subprocess.PIPE, text=True)

    def heard(told, name, message_type):
        return [message for *about, message in map(json.loads, told.splitlines()) if about == [name, message_type]]

    together = [dispatch(*["sleeps"] * 6), dispatch("doomed", *["sleeps"] * 6)]
    told = "".join(process.communicate()[0] for process in together)
    spans = sorted(heard(told, "sleeps", "list"))
    assert (len(spans), {node for node, *_ in spans}) == (12, {"a", "b"})
    assert all(first[0] != second[0] or first[2] <= second[1] for first, second in itertools.pairwise(spans))
    assert [again for _, again in heard(told, "doomed", "Lost")] == [True, False]

    process, frozen = dispatch("freezes"), sandbox.folder / "frozen"
    sandbox.wait_until(lambda: frozen.exists() and frozen.read_text())
    cluster.signal(frozen.read_text(), signal.SIGSTOP)
    ((node, *_),) = heard(process.communicate()[0], "freezes", "list")
    assert node != frozen.read_text()


def test_a_cluster_that_cannot_be_joined_is_bad_input(head, sandbox):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        assert "Connection refused" in sandbox.call("run", "--cluster", address, status=2, **head.environment)[1]
    stranger = head.environment | {"RAY_AUTH_TOKEN": "wrong"}
    assert "token" in sandbox.call("run", "--cluster", head.address, status=2, **stranger)[1]
    assert "can run models" in sandbox.call("run", "--cluster", head.address, status=2, **head.environment)[1]
    assert not (sandbox.folder / "results").exists()


def test_a_cluster_without_a_token_is_refused(sandbox):
    with Loopback(token=False) as cluster:
        assert (
            "without a token" in sandbox.call("run", "--cluster", cluster.address, status=2, **cluster.environment)[1]
        )
