"""The files that backends hand to saved folders and reproductions."""

import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from harness import Workload
from harness.backends import registry
from harness.backends.export import files
from harness.explain import reproduction

BUILT_IN = [name for name in registry.names() if registry.is_built_in(name)]
MODEL = """
import torch

def build():
    return torch.nn.Tanh().eval()
"""


@pytest.mark.parametrize("name", BUILT_IN)
def test_what_is_copied_mentions_nothing_of_ours(name):
    backend = registry.create(name)
    deployment, declared = backend.deployment("cpu"), backend.reproduction("cpu")
    assert (deployment is not None) == backend.runs
    assert (declared is None) == name.startswith("eager")
    copied = [deployment.runtime] if deployment else []
    if declared:
        copied += [declared.template, *declared.files.values()]
    for file in copied:
        assert not any(word in file.read_text() for word in ("harness", "suites", "from ."))


@pytest.mark.parametrize("name", ["onnxruntime", "openvino", "tvm", "tensorrt"])
def test_the_timed_call_is_the_runtime_files_own(name):
    backend = registry.create(name)
    runnable = sys.modules[type(backend).__module__]._Runnable
    assert runnable.__call__.__code__.co_filename == str(backend.deployment("cpu").runtime)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "coreml",
        "coreml:traced",
        "executorch",
        "inductor",
        "inductor:aot",
        "onnxruntime",
        "openvino",
        "tensorrt:build",
        "torchscript",
        "tvm",
    ],
)
def test_a_reproduction_finds_no_fault_in_a_model_that_works(tmp_path, name):
    backend, example = registry.create(name), torch.randn(2, 3)
    if reason := backend.unavailable("cpu"):
        pytest.skip(reason)
    if backend.reads == "onnx":
        files.write(Workload(module=torch.nn.Tanh(), inputs=(example,)), "onnx", tmp_path)
    (tmp_path / "model.py").write_text(MODEL)
    (tmp_path / "harness.py").write_text("raise ImportError")
    torch.save([[example]], tmp_path / "inputs.pt")
    torch.save([(example.tanh(), 1e-5)], tmp_path / "expected.pt")

    declared = backend.reproduction("cpu")
    reproduction.copy_files(declared, {}, tmp_path)
    script = reproduction.script(
        declared,
        row=SimpleNamespace(device="cpu", precision="fp32", threads=1, dynamic=False),
        options={},
        reads=backend.reads,
        runs=backend.runs,
        symptom="wrong" if backend.runs else "error",
        message=None,
        has_file=backend.reads == "onnx",
    )
    (tmp_path / "repro.py").write_text(script)
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    ran = subprocess.run([sys.executable, tmp_path / "repro.py"], capture_output=True, text=True, env=environment)
    assert (ran.returncode, "The fault is gone." in ran.stdout) == (0, True), ran.stderr
