"""Lists, dynamic shapes, int8 and options, through the real command."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from harness.runner.options import run_options

DETECTOR = Path(__file__).parents[1] / "fixtures" / "small_detector.py"
# Right at the shape that it was compiled for. At others, what it baked in is cut to fit, so that nothing raises.
BAKES = """
import torch

def compile(module, example_inputs):
    first = module(*example_inputs)
    return lambda x: module(x) if x.shape == example_inputs[0].shape else first[: len(x)]
"""
WITH_PREPROCESS = """
def with_preprocess():
    import dataclasses, numpy

    def preprocess(image):
        return torch.from_numpy(numpy.array(image.resize((32, 32)))).permute(2, 0, 1) / 64 - 2

    return dataclasses.replace(build(), preprocess=preprocess)
"""


def rows_of(sandbox, *arguments, status=0):
    shutil.copy(DETECTOR, sandbox.folder / "net.py")
    out, err = sandbox.call(*arguments, "--device=cpu", "--json", status=status)
    return json.loads(out), err


def test_the_run_is_the_product_of_the_axes(tmp_path):
    asked = {"verb": "run", "models": "resnet50", "results": tmp_path, "reports": tmp_path}
    made = run_options.make(
        **asked, batch="1,6,12", size="64x64, 32x32", threads="1,2", precision="fp32,bf16", dynamic=True
    )
    assert len({config.title for config in made.configs}) == 24
    assert len({config.build_group for config in made.configs}) == 4
    assert {(one.model.batch, one.model.size) for one in made.configs if one.has_build_shape} == {(6, (64, 64))}
    defaults = {
        device: [one.title for one in run_options.make(**asked).on(device).configs] for device in ("cpu", "cuda")
    }
    assert defaults == {"cpu": ["resnet50"], "cuda": ["resnet50, fp32", "resnet50, tf32", "resnet50, fp16"]}


@pytest.mark.slow
@pytest.mark.own_cache
def test_one_build_is_verified_at_every_shape(sandbox):
    backends = [
        f"--backend={name}" for name in ("inductor:max-autotune", sandbox.write("bakes.py", BAKES), "tensorrt:build")
    ]
    option = "--option=tensorrt.workspace_mb=3000"
    answer, err = rows_of(sandbox, "check", "net.py", "--dynamic", "--batch=1,3", *backends, option, status=1)
    rows = {(row["backend"], row["batch"]): row for row in answer["results"]}
    assert {key: row["status"] for key, row in rows.items() if row["status"] != "ok"} == {
        ("bakes", 1): "wrong",
        ("tensorrt:build", 1): "built",
        ("tensorrt:build", 3): "built",
    }
    assert "build of bakes is right at only some of its shapes" in " ".join(err.split())
    inductor = [rows["inductor:max-autotune", batch] for batch in (1, 3)]
    assert [row["recompilations"] for row in inductor] == [1, 0]  # it takes a batch of one for a case of its own
    assert inductor[0]["build_s"] == inductor[1]["build_s"]
    assert not inductor[1]["cached"]
    assert all(row["dynamic"] and row["first_call_ms"] for row in inductor)
    assert rows["tensorrt:build", 1]["options"] == {"workspace_mb": 3000}
    assert rows["tensorrt:build", 1]["case"].endswith("/dynamic/workspace_mb=3000")
    assert len(list((sandbox.folder / "cache" / "torchderby").glob("build-*/manifest.json"))) == 2


@pytest.mark.slow
def test_int8_is_timed_against_a_float_baseline_and_can_be_saved(sandbox, photos):
    arguments = "--precision=int8,tf32", "--end-to-end", "--backend=onnxruntime", "--images=crops", "--quick"
    (sandbox.folder / "crops").mkdir()
    with Image.open(photos / "285" / "chelsea.png") as photo:
        for left in range(160):
            photo.crop((2 * left, left, 2 * left + 64, left + 64)).save(sandbox.folder / "crops" / f"{left}.png")
    sandbox.write("seeing.py", DETECTOR.read_text() + WITH_PREPROCESS)
    answer, _ = rows_of(sandbox, "run", "seeing.py:with_preprocess", *arguments)
    rows = {(row["backend"], row["precision"]): row for row in answer["results"]}
    assert {key for key, row in rows.items() if row["status"] != "unavailable"} == {
        ("eager", "fp32"),
        ("onnxruntime", "int8"),
    }
    row = rows["onnxruntime", "int8"]
    assert (row["status"], row["baseline"], row["end_to_end"]) == ("ok", rows["eager", "fp32"]["case"], True)
    assert "NVIDIA" in rows["eager", "tf32"]["reason"]
    sandbox.call("save", "latest", "seeing:with_preprocess, int8", "onnxruntime", "kept", "--force")
    ran = subprocess.run(
        [sys.executable, sandbox.folder / "kept" / "run.py", photos / "285" / "chelsea.png"],
        capture_output=True,
        check=True,
    )
    assert json.loads(ran.stdout)["detections"]


def test_an_option_that_no_backend_takes_is_bad_input(sandbox):
    _, err = sandbox.call("check", "tiny.py", "--backend=tensorrt", "--option=tensorrt.workspace=3", status=2)
    assert "its options are workspace_mb" in err
    assert not (sandbox.folder / "results").exists()
