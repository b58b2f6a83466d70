"""The manual's route to a cluster, between two network namespaces that have no route out. It needs root."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from harness.core.paths import ROOT
from harness.results import runs

pytestmark = [pytest.mark.zoo, pytest.mark.skipif(os.geteuid() or not shutil.which("ip"), reason="needs root and ip")]

RUNS, SET_UP = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "how-to" / "cluster.md").read_text(), re.DOTALL)
ONCE, EVERYWHERE, ON_THE_HEAD, ON_A_NODE = SET_UP.split("\n\n")


def ip(words):
    return subprocess.check_output(["ip", *words.split()], text=True)


class Host:
    """A network namespace with its own home and temporary folder."""

    def __init__(self, role):
        self.name = f"derby{os.getpid()}{role}"
        self.home = Path(tempfile.mkdtemp(dir="/tmp"))  # A socket's path must be short.
        ip(f"netns add {self.name}")

    def start(self, script):
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        variables = {"PATH": path, "HOME": self.home, "RAY_TMPDIR": self.home, "TORCHDERBY_LOCK": self.home / "lock"}
        command = ["ip", "netns", "exec", self.name, "bash", "-ec", f"{EVERYWHERE}\n{script}"]
        with (self.home / "out").open("w") as out, (self.home / "err").open("w") as err:
            return subprocess.Popen(command, cwd=self.home, env=variables, stdout=out, stderr=err)

    def call(self, script):
        assert self.start(script).wait(600) == 0, (self.home / "err").read_text()
        return (self.home / "out").read_text()

    def link(self, state):
        ip(f"-n {self.name} link set wire {state}")

    def kill_all(self):
        for pid in ip(f"netns pids {self.name}").split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), 9)


@pytest.fixture
def hosts():
    head, node = both = Host("h"), Host("n")
    try:
        ip(f"link add wire netns {head.name} type veth peer name wire netns {node.name}")
        for host, address in {head: "10.0.0.5", node: "10.0.0.6"}.items():
            ip(f"-n {host.name} address add {address}/24 dev wire")
            ip(f"-n {host.name} link set lo up")
            host.link("up")
            assert "default" not in ip(f"-n {host.name} route")
        yield both
    finally:
        for host in both:
            host.kill_all()
            ip(f"netns delete {host.name}")
            shutil.rmtree(host.home, ignore_errors=True)


def test_a_run_whose_node_is_cut_off_keeps_its_rows_and_can_be_finished(hosts, sandbox):
    head, node = hosts
    head.call(ONCE)
    shutil.copytree(head.home / ".ray", node.home / ".ray")
    head.call(ON_THE_HEAD)
    node.call(ON_A_NODE)
    process = head.start(RUNS.partition("#")[0] + "--quick --backend onnxruntime")

    def stored():
        return [runs.read(file.parent) for file in head.home.glob("results/*/cases.parquet")]

    sandbox.wait_until(lambda: any(len({row.model for row in run.rows}) > 2 for run in stored()), process)
    node.link("down")
    assert process.wait(300) == 3
    assert "--resume" in (head.home / "err").read_text()
    timed = {row.case: row.latency_ms for row in stored()[0].rows if row.latency_ms}
    assert 4 <= len(timed) < 8

    node.kill_all()
    node.link("up")
    node.call(ON_A_NODE)
    rows = json.loads(head.call("torchderby run --resume latest --cluster 10.0.0.5:6379 --json"))["results"]
    assert [row["status"] for row in rows] == ["ok"] * 8
    assert timed.items() <= {row["case"]: row["latency_ms"] for row in rows}.items()
