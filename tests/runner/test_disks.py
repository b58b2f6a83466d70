"""Real small disks, in a mount namespace of the test's own."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.store import runs

pytestmark = pytest.mark.slow

SPOILS = """
import os, subprocess

def compile(module, example_inputs):
    if not os.path.exists("spoilt"):
        subprocess.run("touch spoilt; {}", shell=True)
    return module
"""


@pytest.fixture
def disk(desk):
    """The folder `disk` has 8 MB for the desk's commands. Returns how this process reaches it."""
    (folder := desk.folder / "disk").mkdir()
    script = 'mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && cat'
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, folder]
    if not shutil.which("unshare"):
        pytest.skip("needs Linux")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip("needs user namespaces")
        desk.before = [
            "nsenter",
            f"--target={holder.pid}",
            "-U",
            "-m",
            "--preserve-credentials",
            f"--wdns={desk.folder}",
        ]
        yield Path(f"/proc/{holder.pid}/root{folder}")


def shell(desk, command):
    subprocess.run([*desk.before, "sh", "-c", command], check=True)


@pytest.mark.parametrize(
    ("spoil", "said", "mend"),
    [
        ("cat /dev/zero > disk/ballast", "there is no room to write", "rm disk/ballast"),
        ("mount --bind -o ro disk disk", "make it writable", "umount disk"),
    ],
)
def test_a_results_folder_that_fills_or_turns_read_only(desk, disk, spoil, said, mend):
    backend = desk.write("spoils.py", SPOILS.format(spoil))
    _, err = desk.call("check", "tiny.py", "--device=cpu", "--backend", backend, "--results=disk", status=3)
    (folder,) = disk.glob("[0-9]*")
    assert said in err
    assert err.endswith(f"finish the run with: torchderby check --resume disk/{folder.name}\n")
    assert {file.name for file in folder.iterdir()} == {"run.json", "resume.json", "cases.parquet", "samples.parquet"}
    (first,) = runs.read(folder).rows
    desk.wait_until(lambda: not desk.survivors())
    if "ro" in spoil.split():
        assert "no permission to write" in desk.call("check", "tiny.py", "--results=disk", status=2)[1]

    shell(desk, mend)
    desk.call("check", "--resume", f"disk/{folder.name}")
    assert [row == first or row.status for row in runs.read(folder).rows] == [True, "ok"]


def test_a_full_cache_is_not_blamed_on_a_compiler(desk, disk):
    desk.write(
        "wide.py", "import torch\ndef build(): return torch.nn.Linear(2000, 2000).eval(), (torch.randn(1, 2000),)"
    )
    _, err = desk.call("check", "wide.py", "--device=cpu", "--backend=onnxruntime", "--cache=disk", status=3)
    assert "there is no room to write" in err
    (folder,) = (desk.folder / "results").iterdir()
    assert "failed" not in {row.status for row in runs.read(folder).rows}

    shell(desk, "mount -o remount,size=500m disk")
    out, _ = desk.call("check", "--resume=latest", "--json")
    assert [row["status"] for row in json.loads(out)["results"]] == ["ok", "ok"]
