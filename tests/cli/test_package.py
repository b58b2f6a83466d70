import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import harness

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
