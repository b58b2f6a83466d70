"""Real small disks, in a mount namespace of the test's own."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.results import runs
from tools import local_index

pytestmark = pytest.mark.slow

SPOILS = """
import os, subprocess

def compile(module, example_inputs):
    if not os.path.exists("spoilt"):
        subprocess.run("touch spoilt; {}", shell=True)
    return module
"""


@pytest.fixture
def disk(sandbox):
    """Mount an 8 MB disk at `disk` for the sandbox's commands, and yield the path by which this process reaches it."""
    (folder := sandbox.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if not shutil.which("unshare"):
        pytest.skip("needs Linux")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces")
        sandbox.before = [
            "nsenter",
            f"--target={holder.pid}",
            "-U",
            "-m",
            "--preserve-credentials",
            f"--wdns={sandbox.folder}",
        ]
        yield Path(f"/proc/{holder.pid}/root{folder}")


def shell(sandbox, command):
    subprocess.run([*sandbox.before, "sh", "-c", command], check=True)


@pytest.mark.parametrize(
    ("spoil", "said", "mend"),
    [
        ("cat /dev/zero > disk/ballast", "there is no room to write", "rm disk/ballast"),
        ("mount --bind -o ro disk disk", "make it writable", "umount disk"),
    ],
)
def test_a_results_folder_that_fills_or_turns_read_only(sandbox, disk, spoil, said, mend):
    backend = sandbox.write("spoils.py", SPOILS.format(spoil))
    _, err = sandbox.call("check", "tiny.py", "--device=cpu", "--backend", backend, "--results=disk", status=3)
    (folder,) = disk.glob("[0-9]*")
    assert said in err
    assert err.endswith(f"finish the run with: torchderby check --resume disk/{folder.name}\n")
    assert {file.name for file in folder.iterdir()} == {"run.json", "resume.json", "cases.parquet", "samples.parquet"}
    (first,) = runs.read(folder).rows
    sandbox.wait_until(lambda: not sandbox.survivors())
    if "ro" in spoil.split():
        assert "no permission to write" in sandbox.call("check", "tiny.py", "--results=disk", status=2)[1]

    shell(sandbox, mend)
    sandbox.call("check", "--resume", f"disk/{folder.name}")
    assert [row == first or row.status for row in runs.read(folder).rows] == [True, "ok"]


def test_a_full_cache_is_not_blamed_on_a_compiler(sandbox, disk):
    sandbox.write(
        "wide.py", "import torch\ndef build(): return torch.nn.Linear(2000, 2000).eval(), (torch.randn(1, 2000),)"
    )
    _, err = sandbox.call("check", "wide.py", "--device=cpu", "--backend=onnxruntime", "--cache=disk", status=3)
    assert "there is no room to write" in err
    (folder,) = (sandbox.folder / "results").iterdir()
    assert "failed" not in {row.status for row in runs.read(folder).rows}

    shell(sandbox, "mount -o remount,size=500m disk")
    out, _ = sandbox.call("check", "--resume=latest", "--json")
    assert [row["status"] for row in json.loads(out)["results"]] == ["ok", "ok"]


def test_a_full_disk_is_not_blamed_on_the_release_that_was_being_installed(sandbox, disk):
    index = local_index.write(sandbox.folder / "acme", {"1.0": {}})
    shell(sandbox, "head -c 8380000 /dev/zero > disk/ballast")
    _, err = sandbox.call("check", "tiny.py", "--device=cpu", "--backend=acme==1.0", "--cache=disk", status=3, **index)
    assert "there is no room to write" in err
    assert not list(sandbox.folder.glob("results/*"))
