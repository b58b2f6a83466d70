"""Check which builds are reused, with a plug-in backend that records each build."""

import json

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.own_cache]

PLUGIN = """
import pathlib, torch
from harness import Backend, Runnable

class Program(Runnable):
    def __init__(self, module): self.module = module
    def bind(self, inputs, kwargs): self.inputs = inputs
    def __call__(self): self.result = self.module(*self.inputs)
    def outputs(self): return [value + pathlib.Path("lie").exists() for value in self.result]
    def effective(self): return {}

class Replay(Backend):
    reads = "exported"
    def version(self): return "1"
    def build(self, source, settings, folder):
        with open("builds", "a") as builds: builds.write("+")
        if pathlib.Path("fail").exists(): raise OSError("not today")
        (folder / "copy.pt2").write_bytes(source.read_bytes())
    def load(self, source, settings, folder): return Program(torch.export.load(folder / "copy.pt2").module())
"""
MODEL = """
import torch
from neighbour import Net

def make():
    return Net().eval(), {"x": torch.randn(4, 4)}
"""
NEIGHBOUR = """
import torch

class Net(torch.nn.Linear):
    def __init__(self): super().__init__(4, 4)
    def forward(self, x): return super().forward(x).clamp(max=LIMIT)
"""


@pytest.fixture
def check(sandbox):
    sandbox.write("site/replay.py", PLUGIN)
    sandbox.write("site/replay-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: replay\nVersion: 1\n")
    sandbox.write("site/replay-1.dist-info/entry_points.txt", "[torchderby.backends]\nreplay = replay:Replay\n")
    sandbox.write("my modèls/net.py", MODEL)
    sandbox.write("my modèls/neighbour.py", NEIGHBOUR.replace("LIMIT", "98"))

    def check(status, **environment):
        arguments = {
            "backends": ["replay"],
            "status": status,
            "PYTHONPATH": str(sandbox.folder / "site"),
            **environment,
        }
        row = sandbox.race("check", "my modèls/net.py:make", **arguments)[1]["net:make", "replay"]
        return row, len((sandbox.folder / "builds").read_text())

    return check


def test_builds_are_cached_by_content_and_statuses_are_not(sandbox, check):
    (sandbox.folder / "fail").touch()
    failed, builds = check(status=1)
    assert (failed["status"], failed["stage"], builds) == ("failed", "compile", 1)

    (sandbox.folder / "fail").unlink()
    cold, builds = check(status=0)
    assert (cold["status"], cold["cached"], cold["latency_ms"], builds) == ("ok", False, None, 2)

    (sandbox.folder / "lie").touch()
    warm, builds = check(status=1)
    assert (warm["status"], warm["cached"], warm["build_s"], builds) == ("wrong", True, cold["build_s"], 2)

    # This changes neither the weights nor the example's output.
    sandbox.write("my modèls/neighbour.py", NEIGHBOUR.replace("LIMIT", "99"))
    assert check(status=1)[1] == 3


def test_two_runs_share_a_cache_and_a_results_folder_and_mend_a_truncated_entry(sandbox, check):
    command = "check", "my modèls/net.py:make", "--backend=replay", "--device=cpu", "--json"
    together = [sandbox.start(*command, PYTHONPATH=str(sandbox.folder / "site")) for _ in range(2)]
    answers = [json.loads(process.communicate()[0]) for process in together]
    assert [row["status"] for answer in answers for row in answer["results"]] == ["ok"] * 4
    assert {answer["run"] for answer in answers} == {folder.name for folder in (sandbox.folder / "results").iterdir()}
    assert (sandbox.folder / "builds").read_text() == "+"

    (artefact,) = sandbox.folder.glob("cache/**/copy.pt2")
    artefact.write_bytes(artefact.read_bytes()[:100])
    row, builds = check(status=0, TORCHDERBY_CACHE_LIMIT="1kB")
    assert (row["status"], row["cached"], builds) == ("ok", False, 2)
    assert not list(sandbox.folder.glob("cache/torchderby/*"))
