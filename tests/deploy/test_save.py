"""Check which inputs a saved folder takes, which packages it needs, and when `save` refuses a row."""

import json
import subprocess
import sys
from dataclasses import replace

import onnx
import pytest

from harness.results import runs

SERVICE = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.types = nn.Embedding(100, 8), nn.Embedding(2, 8)

    def forward(self, input_ids, attention_mask, token_type_ids):
        tokens = (self.words(input_ids) + self.types(token_type_ids)) * attention_mask[..., None]
        return {"embedding": tokens.sum(1), "tokens": [tokens, tokens]}

def build():
    torch.manual_seed(0)
    ids = torch.randint(100, (4, 12))
    return Net().eval(), {"input_ids": ids, "token_type_ids": 0 * ids, "attention_mask": torch.ones_like(ids)}
"""
CALLER = """
import json, resource, sys
import numpy as np
sys.modules |= dict.fromkeys(sys.argv[1:])
import runtime

model, ids = runtime.load(), np.arange(48).reshape(4, 12)
named = model(token_type_ids=0 * ids, input_ids=ids, attention_mask=1 + 0 * ids)
listed = model([ids, 1 + 0 * ids, 0 * ids])
assert np.array_equal(listed[0], named["embedding"]) and listed[0].any()
allocate = lambda: len([bytearray(1 << 20) for _ in range(40)])
allocate()
before = resource.getrusage(0).ru_minflt
allocate()
print(json.dumps([list(named), resource.getrusage(0).ru_minflt - before]))
"""


@pytest.mark.slow
def test_it_has_the_models_names_the_runs_allocator_and_only_what_it_needs(sandbox):
    backends = {"onnxruntime": ["numpy", "onnxruntime"], "openvino": ["numpy", "openvino"], "eager": None}
    sandbox.race("check", sandbox.write("net.py", SERVICE), backends=backends)
    for backend, needed in backends.items():
        sandbox.call("save", "latest", "net", backend, folder := sandbox.folder / backend)
        absent = ["harness", *["torch", "PIL"] * bool(needed)]
        names, faults = json.loads(subprocess.check_output([sys.executable, "-c", CALLER, *absent], cwd=folder))
        assert (names, faults < 1000) == (["embedding", "tokens_0", "tokens_1"], True)
        assert b"[4, 8]" in subprocess.check_output([sys.executable, folder / "run.py"])
        listed = [line.partition("==")[0] for line in (folder / "requirements.txt").read_text().split()]
        assert listed == needed if needed else "pillow" not in listed
    graph = onnx.load(sandbox.folder / "onnxruntime" / "artefact" / "optimised.onnx").graph
    assert {value.name for value in graph.input} == {"input_ids", "attention_mask", "token_type_ids"}
    assert [value.name for value in graph.output] == names
    assert "attention_mask" in (sandbox.folder / "openvino" / "artefact" / "model.xml").read_text()


@pytest.mark.parametrize("said", ["synthetic weights", "--quick", "where it is wrong", "another recipe"])
def test_what_nobody_would_deploy_is_refused_unless_forced(fake_runs, sandbox, said):
    run_changes = {"synthetic weights": {"identity": {"weights": "synthetic"}}, "--quick": {"plan": {"quick": True}}}
    run = fake_runs.add(trials=3, rows={"inductor": {"dynamic": True}}, **run_changes.get(said, {}))
    if "wrong" in said:
        run.put(replace(run.rows[1], case="other", heat="net, batch 9", status="wrong"))
    if "recipe" in said:
        run.put(replace(run.rows[1], case="other", heat="net, batch 9", recipe="freezing"))
    assert len(runs.read(run.folder).rows) == 2 + (said not in run_changes)
    saving = "save", "latest", "net", "inductor", "kept"
    assert said in sandbox.call(*saving, status=2)[1]
    assert "run it again" in sandbox.call(*saving, "--force", status=2)[1]  # A simulated run has no artefact.


def test_a_row_without_a_scope_is_refused_even_if_forced(fake_runs, sandbox):
    fake_runs.add(trials=3, rows={"inductor": {"scope": None}})
    said = sandbox.call("save", "latest", "net", "inductor", "kept", "--force", status=2)[1]
    assert "did not record which inputs" in said
