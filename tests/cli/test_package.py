import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

import harness
from tests.conftest import TINY

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_run_returns_the_rows(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    frame = harness.run("yolov7", backends="eager", device="cpu", batch=2, size="70x100", quick=True, cache="cache")
    row = frame.iloc[0]
    assert (len(frame), row["status"], row["batch"], row["size"], row["verdict"]) == (1, "ok", 2, "70x100", None)
    assert row["boxes_compared"] > 0
    assert (sandbox.folder / "reports" / frame.attrs["run"] / "index.html").exists()
    assert harness.plot(frame, kind="calls").axes[0].get_title(loc="left").startswith("yolov7")


def test_the_wheel_holds_every_source_file(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    packed = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    sources = [path for package in ("harness", "suites") for path in (ROOT / package).rglob("*")]
    assert {
        str(path.relative_to(ROOT)) for path in sources if path.suffix in (".py", ".jinja", ".css", ".js", ".toml")
    } <= packed


def installed_beside(tmp_path, requirement, without=()):
    """The program in a new environment, which has our packages except these, and has no other torchderby."""
    folder, uv = tmp_path / "env", [sys.executable, "-m", "uv", "--no-cache"]
    subprocess.run([*uv, "venv", "--python", sys.executable, folder], check=True)
    (site,) = folder.glob("lib/*/site-packages")
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if not re.search("|".join(["torchderby", "__pycache__", "_virtualenv", *without]), path.name):
            (site / path.name).symlink_to(path)
    install = ["pip", "install", "--python", folder, "--no-deps", "--no-build-isolation", requirement]
    subprocess.run([*uv, *install, "--no-index"], check=True)
    return folder / "bin" / "torchderby"


def statuses(program, folder, *arguments):
    (folder / "tiny.py").write_text(TINY)
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [program, *arguments, "--device=cpu", "--cache=cache", "--json"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return {row["backend"]: row["reason"] or row["status"] for row in json.loads(done.stdout)["results"]}


@pytest.mark.slow
def test_it_runs_from_a_wheel(tmp_path):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=ROOT, check=True)
    program = installed_beside(tmp_path, next(tmp_path.glob("*.whl")), without=["tvm", "^asv", "pycocotools"])
    found = statuses(program, tmp_path, "run", "tiny.py", "--quick", "--backend=onnxruntime", "--backend=tvm")
    assert found.pop("tvm").startswith("tvm is not installed; add it with: pip install 'apache-tvm<0.28'")
    assert found == {"eager": "ok", "onnxruntime": "ok"}
    assert list((tmp_path / "reports").glob("*/index.html"))


@pytest.mark.slow
def test_it_runs_from_a_git_url_with_nothing_but_torch(tmp_path):
    source = tmp_path / "source"
    for name in ("harness", "suites"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for words in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        subprocess.run([*git, *words], check=True)
    without = ["^onnx", "tvm", "^asv", "pycocotools", "^uv", "torchvision"]
    program = installed_beside(tmp_path, f"git+{source.as_uri()}", without)
    backends = (f"--backend={name}" for name in ("onnxruntime", "openvino", "onnxruntime==1.30.0"))
    assert statuses(program, tmp_path, "run", "tiny.py", "--quick", *backends) == {
        "eager": "ok",
        "onnxruntime": "onnxruntime is not installed; add it with: pip install onnxruntime",
        "openvino": "onnxscript is not installed; add it with: pip install onnxscript",
        "onnxruntime==1.30.0": "Another version needs uv, which is not installed; pip install uv.",
    }
