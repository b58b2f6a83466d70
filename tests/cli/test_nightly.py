import importlib.util
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from harness.results import runs

ROOT = Path(__file__).parents[2]
SLOWED = """
import os, time, torch

class Net(torch.nn.Linear):
    def forward(self, x):
        time.sleep(float(os.environ["NAP_S"]))
        return super().forward(x)

def build():
    return Net(4, 4).eval(), (torch.randn(2, 4),)
"""
BREAKS = """
import torch

def compile(module, example_inputs):
    def call(x):
        x = x * 1
        torch._dynamo.graph_break()
        return torch.nn.functional.linear(x, module.weight, module.bias)
    return torch.compile(call, backend="eager")
"""


@pytest.mark.slow
def test_real_runs_hold_what_compare_needs(sandbox):
    model, flags = sandbox.write("net.py", SLOWED), ("--threads=1", "--budget=1")
    folder, rows = sandbox.race("run", model, *flags, backends=[sandbox.write("breaks.py", BREAKS)], NAP_S="0.001")
    assert [row["graph_breaks"] for row in rows.values()] == [None, 1]
    run = runs.read(folder)
    rounds = {(call.process, call.round) for call in run.samples[rows["net", "eager"]["case"]]}
    assert len(run.control_samples) == 5
    assert all({(call.process, call.round) for call in calls} == rounds for calls in run.control_samples.values())
    sandbox.race("check", model, backends=["eager"], NAP_S="0.002")
    first, second = (runs.read(one).manifest.plan.models[0] for one in sorted(folder.parent.iterdir()))
    asked = {"cache": None, "named_backends": None}  # a key holds the threads too
    assert replace(first, **asked) == replace(second, **asked)
    assert first.inputs == ["float32[2, 4]"]


def test_the_workflow_keeps_its_runs_and_gates(fake_runs, tmp_path):
    """Its own shell steps, for three fake_runs on fresh clones, with simulated runs in place of the race."""
    workflow = yaml.safe_load((ROOT / ".github/workflows/nightly.yml").read_text())
    jobs = workflow["jobs"]
    uploads = [step["with"]["name"] for step in jobs["race"]["steps"] if "upload" in step.get("uses", "")]
    assert len(uploads) == 2 and all("run_attempt" in name for name in uploads)
    assert jobs["race"]["permissions"] == {"contents": "read"}
    assert "nox" not in str(jobs["keep"])
    settings = {"GITHUB_STEP_SUMMARY": str(tmp_path / "summary"), "GITHUB_RUN_ID": "1", "HOME": str(tmp_path)}
    settings |= workflow["env"]

    def shell(script, folder):
        return subprocess.run(
            ["bash", "-eo", "pipefail", "-c", script], cwd=folder, env=os.environ | settings, check=False
        ).returncode

    commit = "git add .; git -c user.name=t -c user.email= commit -qm One"
    assert shell(f"git init -q origin; cd origin; cp {ROOT}/expected.toml .; {commit}", tmp_path) == 0
    for night, (times, gate) in enumerate([({}, 0), ({}, 0), ({"inductor": 13}, 1)]):
        clone = tmp_path / f"night-{night}"
        assert shell(f"git clone -q --depth=1 file://{tmp_path}/origin {clone}", tmp_path) == 0
        assert shell(f"mkdir .nox; ln -s {sys.prefix} .nox/env", clone) == 0
        run = fake_runs.add(times, rows={"inductor": {"note": "LEAK", "log": "log"}})
        (run.folder / "log").write_text("LEAK")
        race = f"mkdir tonight; cp -r {run.folder} tonight/"
        scripts = [
            (race if step["name"] == "Race" else step["run"], step.get("working-directory", ""))
            for step in jobs["race"]["steps"]
            if "run" in step and (step["name"] != "Write the site" or gate)  # Drawing the site takes seconds.
        ]
        assert [shell(script, clone / folder) for script, folder in scripts] == [0] * (len(scripts) - 1) + [gate]
        assert shell(f"git clone -q --depth=1 file://{tmp_path}/origin {clone}-keep", tmp_path) == 0
        for _attempt in range(2):
            assert shell(f"RUNNER_TEMP={clone}; {jobs['keep']['steps'][-1]['run']}", f"{clone}-keep") == 0
        assert not any("LEAK" in str(runs.read(folder).rows) for folder in (clone / "new").iterdir())
        assert not list((clone / "new").rglob("log*"))
    kept = subprocess.check_output(["git", "ls-tree", "--name-only", "results"], cwd=tmp_path / "origin", text=True)
    assert kept.split() == [run.id for run in fake_runs.runs]
    assert "### Regression: 1 slower" in (tmp_path / "summary").read_text()


def test_an_overlay_adds_no_compiler_and_replaces_nothing():
    spec = importlib.util.spec_from_file_location("overlay", ROOT / "tools" / "overlay.py")
    spec.loader.exec_module(overlay := importlib.util.module_from_spec(spec))
    wanted = ["torch>=2.14", "onnxruntime-gpu>=1; sys_platform == 'linux'", "Nvidia_ML.py>=12", "rich>=13"]
    assert overlay.lacking(wanted, {"nvidia-ml-py": "1"}) == ["rich>=13"]


def test_an_environment_without_torch_is_refused(tmp_path):
    done = subprocess.run(
        [sys.executable, "-S", ROOT / "tools/overlay.py", tmp_path / "over"],
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, "has no torch" in done.stderr, list(tmp_path.iterdir())) == (1, True, [])
