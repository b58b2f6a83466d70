"""Backends that crash, hang, raise and lie, each on one layer, and where a correct backend's time goes."""

import pytest

pytestmark = pytest.mark.slow

DEEP = """
import torch
from torch import nn

def build():
    blocks = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()) for _ in range(24)]
    blocks[17].append(nn.Mish())
    blocks[20].append(nn.Softsign())
    for block in blocks:
        nn.init.orthogonal_(block[0].weight)
    return nn.Sequential(*blocks).eval(), (torch.randn(1, 4, 6, 6),)
"""
BACKEND = """
import ctypes, time, torch

def compile(module, example_inputs):
    for layer in reversed(list(module.modules())):
        if isinstance(layer, torch.nn.Softsign):
            {other}
        if isinstance(layer, torch.nn.Mish):
            {fault}
    return module
"""
FAULTS = {
    "crash": ("ctypes.string_at(0)", "pass", "17.2"),
    "timeout": ("time.sleep(999)", "pass", "17.2"),
    "lie": ("layer.register_forward_hook(lambda *given: given[-1] * 1.01)", "pass", "17.2"),
    "two_errors": ("raise ValueError('cannot lower Mish')", "raise ValueError('cannot lower Softsign')", "20.2"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_the_layer_is_found(explained, sandbox, name):
    fault, other, culprit = FAULTS[name]
    backend = sandbox.write("faulty.py", BACKEND.format(fault=fault, other=other))
    row = explained(sandbox.write("deep.py", DEEP), "--timeout=4", backends=[backend])["deep", "faulty"]
    assert (row["culprit"], row["blame"], len(row["parts"])) == (culprit, "backend", 1), row
    assert row["cause"] == (name if name in ("crash", "timeout") else "unknown")
    assert row["repro"] and row["builds"] <= 17


def test_a_fault_that_no_fresh_build_shows_gets_no_culprit(explained, sandbox):
    late = """
        def compile(module, example_inputs):
            calls = []
            return lambda x: calls.append(1) or module(x) + (len(calls) > 10)
    """
    row = explained("tiny.py", backends=[sandbox.write("late.py", late)])["tiny", "late"]
    assert (row["status"], row["culprit"], row["repro"]) == ("wrong", None, None)
    assert "built again" in row["remark"]


def test_a_backend_that_lies_about_everything_gets_no_culprit(explained, sandbox):
    liar = """
        import torch
        def compile(module, example_inputs):
            return lambda *inputs: torch.utils._pytree.tree_map(torch.sinh, module(*inputs))
    """
    row = explained("tiny.py", backends=[sandbox.write("liar.py", liar)])["tiny", "liar"]
    assert (row["status"], row["culprit"], row["blame"], bool(row["repro"])) == ("wrong", None, "backend", True)
    assert "no layer of yours" in row["remark"]


def test_time_is_mapped_to_modules_beside_eagers(explained):
    backends = ["onnxruntime", "openvino", "tvm"]
    rows = explained("tiny.py", backends=backends)
    for backend in backends:
        mapped = {one["module"]: one for one in rows["tiny", backend]["profile"]}
        assert all(mapped[module]["baseline_ms"] > 0 for module in ("0", "3")), (backend, mapped)
        assert rows["tiny", backend]["on_the_cpu"] == []


def test_graph_breaks_and_recompilations_have_source_lines(explained):
    row = explained("fcos_padding", "--quick", backends=["inductor"])["fcos_padding", "inductor"]
    assert row["status"] == "ok" and row["graph_breaks"] >= 2 and row["recompilations"] >= 1
    places = {one["cause"]: one["place"] for one in row["slowdowns"]}
    assert {"break-on-number", "recompiled"} <= places.keys()
    assert all(place.startswith("suites/pitfalls.py:") for place in places.values())
    assert {"stages.stem.conv", "stages.res2.conv"} <= {one["module"] for one in row["profile"]}


def test_a_custom_operator_that_fails_opcheck_is_blamed_on_the_model(explained, sandbox):
    model = sandbox.write(
        "clipping.py",
        """
        import torch

        @torch.library.custom_op("own::clip", mutates_args=())
        def clip(x: torch.Tensor) -> torch.Tensor:
            return x.clamp_(-0.1, 0.1) * 2

        clip.register_fake(torch.empty_like)

        class Net(torch.nn.Module):
            def forward(self, x):
                x = x.tanh()
                return clip(x) + x

        def build():
            return Net().eval(), (torch.randn(4, 8),)
        """,
    )
    trusting = sandbox.write(
        "trusting.py",
        """
        import torch
        from torch.utils._python_dispatch import TorchDispatchMode

        class CopiesArguments(TorchDispatchMode):
            def __torch_dispatch__(self, func, types, args=(), kwargs=None):
                return func(*(map(torch.clone, args) if func.namespace == "own" else args), **kwargs or {})

        def compile(module, example_inputs):
            def run(*inputs):
                with CopiesArguments():
                    return module(*inputs)

            return run
        """,
    )
    row = explained(model, backends=[trusting])["clipping", "trusting"]
    assert (row["status"], row["blame"], row["cause"]) == ("wrong", "model", "custom-operator-schema"), row
    assert "own.clip" in row["why"] and "mutates_args" in row["fix"]
    assert "own.clip fails torch.library.opcheck" in next(sandbox.folder.glob("results/*/run.json")).read_text()
