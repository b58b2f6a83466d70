import numpy as np
import onnx
import pytest

from harness.cluster import file_transfer
from harness.runner.options import run_options
from harness.runner.planning import plan
from harness.runner.progress import Progress
from harness.runner.resources import pool_for

pytestmark = pytest.mark.slow

BACKEND = """
def compile(module, example_inputs):
    from helpers import late
    return late.wrap(module, ".env", "settings.toml")
"""


@pytest.fixture
def packed(sandbox, monkeypatch):
    """Return a function that sends a model's files, and gives those that arrive by their paths in the sandbox."""
    monkeypatch.chdir(sandbox.folder)
    monkeypatch.setattr(file_transfer, "_CHUNK_BYTES", 100)

    def packed(model, **flags):
        options = run_options.make(
            verb="check", models=model, results="results", reports="reports", device="cpu", **flags
        )
        with pool_for(options, Progress()) as pool:
            loaded = plan.load_models(plan.survey_machine(options, pool, Progress()), pool, Progress())
        paths = file_transfer.of_model(list(loaded.cases), options.folder, pool.scratch)
        file_transfer.unpack(file_transfer.chunks(paths), node := sandbox.folder / "node")
        there = node / sandbox.folder.relative_to("/")
        arrived = {str(file.relative_to(there)): file.read_bytes() for file in node.rglob("*") if file.is_file()}
        assert arrived == {name: (sandbox.folder / name).read_bytes() for name in arrived}
        return set(arrived)

    return packed


def test_what_a_backend_imports_later_travels_and_no_file_that_is_only_named_does(sandbox, packed):
    needed = {"mine.py": BACKEND, "helpers/late.py": "from . import deep", "helpers/deep.py": ""}
    for name, text in (needed | {".env": "KEY=1", "helpers/unused.py": "", "settings.toml": ""}).items():
        sandbox.write(name, text)
    assert packed("tiny.py", backends=["mine.py"]) == {"tiny.py", *needed}


def test_an_onnx_file_brings_its_external_data(sandbox, packed):
    x, y = (onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [1, 64]) for name in "xy")
    weight = onnx.numpy_helper.from_array(np.eye(64, dtype=np.float32), "w")
    graph = onnx.helper.make_graph([onnx.helper.make_node("MatMul", ["x", "w"], ["y"])], "net", [x], [y], [weight])
    model = onnx.helper.make_model(graph, ir_version=10, opset_imports=[onnx.helper.make_opsetid("", 18)])
    onnx.save(model, sandbox.folder / "net.onnx", save_as_external_data=True, location="weights.bin")
    assert packed("net.onnx", backends=["onnxruntime"]) == {"net.onnx", "weights.bin"}
