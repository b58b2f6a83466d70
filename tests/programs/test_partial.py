"""Tests of `--partial`, through the command."""

import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow

NET = """
    import time
    import torch
    from torch import nn

    class Layer(nn.Linear):
        def __init__(self, habit, width):
            super().__init__(8, width)
            self.habit, self.wait_s = habit, 0.004

        def forward(self, x):
            time.sleep(self.wait_s)
            return super().forward(x)[:, :8].tanh()

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(Layer("quick", 8), Layer("quick", 9))
            for width, habit in enumerate(("wrong", "raises", "crashes", "slow", "quick"), 10):
                self.add_module(habit, Layer(habit, width))

        def forward(self, x):
            for layer in self.children():
                x = x + layer(x)
            return x

    def build():
        torch.manual_seed(0)
        return Net().eval(), (torch.randn(4, 8),)
"""
# This backend treats each layer as the layer's habit says.
PICKY = """
    import os

    def compile(module, example_inputs):
        layers = [layer for layer in module.modules() if hasattr(layer, "habit")]
        habits = {layer.habit for layer in layers}
        if "raises" in habits:
            raise NotImplementedError("no kernel for this layer")
        if "crashes" in habits:
            os.abort()
        for layer in layers:
            layer.wait_s = 0.03 if layer.habit == "slow" else 0
            layer.bias.data += layer.habit == "wrong"
        return module
"""
CASCADE = """
    import numpy as np
    import torch
    from torch import nn

    def network(width):
        return nn.Sequential(nn.Linear(6, width), nn.Tanh(), nn.Linear(width, 3)).eval()

    class Cascade:
        def __init__(self, seed):
            torch.manual_seed(seed)
            self.first, self.second = network(16), network(32)

        def __call__(self, rows):
            scores = self.first(rows).numpy()
            unsure = np.flatnonzero(scores[:, 0] < np.quantile(scores[:, 0], 0.5))
            scores[unsure] = self.second(rows[unsure]).numpy()
            return scores

    def build(seed=0):
        return Cascade(seed), (torch.randn(10, 6),)

    def other():
        return build(1)
"""
PROGRAM = """
    import sys
    import numpy as np
    import torch
    from cascade import Cascade
    from one import runtime as first_runtime
    from two import runtime as second_runtime

    rows = torch.randn(10, 6, generator=torch.Generator().manual_seed(5))
    with torch.no_grad():
        for seed, runtime in enumerate((first_runtime, second_runtime)):
            application = Cascade(seed)
            expected, longer = application(rows), application(rows.repeat(3, 1))
            swap = runtime.swap(application)
            np.testing.assert_allclose(application(rows), expected, atol=1e-5)
            compiled = swap.compiled_calls
            assert compiled and not swap.pytorch_calls
            assert (application(rows.repeat(3, 1)) == longer).all() and swap.compiled_calls == compiled
            swap.undo()
            assert (application(rows) == expected).all() and swap.compiled_calls == compiled
    try:
        first_runtime.swap(Cascade(1))
    except ValueError as error:
        print(error)
    assert "harness" not in sys.modules
"""


def statuses(row):
    return {part["module"]: part["status"] for part in row["parts"]}


def test_the_search_descends_to_the_parts_that_are_right_and_faster(sandbox):
    model, backend = sandbox.write("net.py", NET), sandbox.write("picky.py", PICKY)
    _, rows = sandbox.race("check", model, "--keep=quick", backends=[backend])
    row = rows["net", "picky"]
    assert (row["status"], row["program"]) == ("ok", "partial"), row
    assert statuses(row) == {
        "": "unsuitable",
        "body": "compiled",
        "wrong": "wrong",
        "raises": "failed",
        "crashes": "failed",
        "slow": "slower",
        "quick": "kept",
    }
    assert 0.15 < row["compiled_share"] < 0.45  # Two of the seven layers are compiled.
    assert "no kernel for this layer" in next(part["reason"] for part in row["parts"] if part["module"] == "raises")
    page = next(sandbox.folder.glob("reports/*/index.html")).read_text()
    assert "It was named with --keep." in page and "no kernel for this layer" not in page


def test_a_failed_row_suggests_partial_and_stays_failed_without_it(sandbox):
    model, backend = sandbox.write("net.py", NET), sandbox.write("picky.py", PICKY)
    out, _ = sandbox.call("check", model, "--backend", backend, status=1)
    assert "To compile only the parts that work: torchderby check net.py --backend picky.py --partial" in out


def test_a_backend_that_compiles_no_part_fails(sandbox):
    backend = sandbox.write("refuses.py", "def compile(module, example_inputs):\n    raise NotImplementedError")
    row = sandbox.race("check", "tiny.py", "--partial", backends=[backend], status=1)[1]["tiny", "refuses"]
    assert row["status"] == "failed" and "no part of the model could be compiled" in row["reason"]


def test_an_unknown_module_to_keep_is_refused(sandbox):
    _, err = sandbox.call("check", sandbox.write("net.py", NET), "--keep=bodi", "--backend=eager", status=2)
    assert "no module 'bodi'" in err and "body" in err


def test_two_saved_applications_are_swapped_into_one_program(sandbox):
    model = sandbox.write("cascade.py", CASCADE)
    _, rows = sandbox.race("check", model, f"{model}:other", "--partial", backends=["onnxruntime"])
    for name, folder in (("cascade", "one"), ("cascade:other", "two")):
        assert rows[name, "onnxruntime"]["status"] == "ok"
        assert "runtime.swap(model)" in sandbox.call("save", "latest", name, "onnxruntime", folder)[0]
    program = [sys.executable, sandbox.write("program.py", PROGRAM)]
    done = subprocess.run(program, cwd=sandbox.folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "load the same weights" in done.stdout
