import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

TINY = """
import torch
from torch import nn

def build():
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Conv2d(8, 4, 1)
    return nn.Sequential(*layers).eval(), (torch.randn(2, 3, 12, 10),)
"""


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(scope="session", autouse=True)
def private_lock(tmp_path_factory):
    os.environ["TORCHDERBY_LOCK"] = str(tmp_path_factory.mktemp("lock") / "lock")


class Desk:
    """A user's folder, with a small model in tiny.py, from which the real command is run."""

    def __init__(self, folder: Path):
        self.folder = folder
        self.write("tiny.py", TINY)

    def write(self, name, source):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
        return name

    def start(self, *arguments, **environment):
        return subprocess.Popen(
            [Path(sys.executable).with_name("torchderby"), *arguments],
            cwd=self.folder,
            env=os.environ | {"XDG_CACHE_HOME": str(self.folder / "cache")} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )

    def call(self, *arguments, status=0, **environment):
        process = self.start(*arguments, **environment)
        out, err = process.communicate()
        assert process.returncode == status, out + err
        return out, err

    def race(self, *arguments, backends=(), device="cpu", status=0, **environment):
        """The run's folder, and its rows by model and backend."""
        flags = [f"--backend={backend}" for backend in backends]
        out, _ = self.call(*arguments, *flags, "--device", device, "--json", status=status, **environment)
        answer = json.loads(out, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))
        return self.folder / "results" / answer["run"], {(r["model"], r["backend"]): r for r in answer["results"]}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path)


@pytest.fixture(scope="module")
def shared_desk(tmp_path_factory):
    return Desk(tmp_path_factory.mktemp("desk"))
