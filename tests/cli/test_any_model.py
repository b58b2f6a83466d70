"""Texts, named axes, ONNX files, TorchScript and the Python functions, through real workers and compilers."""

import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import harness
from tests import text_models

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def rows_of(sandbox, *arguments, status=0):
    out, _ = sandbox.call(*arguments, "--device=cpu", "--json", status=status)
    return json.loads(out)


def test_one_int8_build_serves_every_length_and_its_folder_embeds_a_new_text(sandbox):
    import transformers

    model = text_models.save_bert(sandbox.folder / "bert")
    sandbox.write("a.csv", "text,label\n" + "".join(f"{text},{topic}\n" for text, topic in text_models.sentences(160)))
    flags = "--labels=a.csv", "--dim=length=8,20", "--dynamic", "--task=embedding", "--precision=int8", "--inputs=3"
    rows = rows_of(sandbox, "check", model, *flags, "--backend=onnxruntime")["results"]
    ours = [row for row in rows if row["backend"] == "onnxruntime"]
    assert [(row["dims"], row["status"]) for row in ours] == [(f"length={n}", "ok") for n in (8, 20)]
    assert ours[0]["pictures"] < ours[1]["pictures"] == 160 - 64  # Only some of the texts fit in 8 tokens.
    assert ours[0]["build_s"] == ours[1]["build_s"] and ours[0]["metric"] == "nearest-neighbour accuracy"
    assert ours[0]["metric_change_low"] < ours[0]["metric_change"] < ours[0]["metric_change_high"]

    assert "run.py TEXT" in sandbox.call("save", "latest", "hf:bert", "onnxruntime", "deploy")[0]
    texts = ["cat", "soup rice salt bread oven cat dog fur paw tail cat"]
    printed = subprocess.check_output([sys.executable, "deploy/run.py", *texts], cwd=sandbox.folder, text=True)
    network, tokenizer = (
        kind.from_pretrained(model[3:]) for kind in (transformers.AutoModel, transformers.AutoTokenizer)
    )
    for text, line in zip(texts, printed.splitlines(), strict=True):
        wanted = network(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        assert torch.cosine_similarity(wanted, torch.tensor(json.loads(line)["embedding"]), 0) > 0.999


TWO_INPUTS = """
import torch

class Net(torch.nn.Module):
    def __init__(self, gain=1):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.gain = torch.nn.Linear(16, 16), gain

    def forward(self, signal, noise):
        return {"clean": self.layer(signal - self.gain * noise), "level": noise.mean(1)}

def build():
    return Net().eval(), (torch.randn(2, 16), torch.randn(2, 16))
"""


def test_onnx_files_are_matched_by_name_and_each_is_judged_at_its_own_precision(sandbox):
    from onnxruntime import quantization

    sandbox.write("net.py", TWO_INPUTS)
    exec(TWO_INPUTS, source := {})

    class Reordered(source["Net"]):
        def forward(self, noise, signal):
            return super().forward(signal.float(), noise)["clean"]

    example = torch.randn(2, 16), torch.randn(2, 16).double()
    files = {"good": (1, ["noise", "signal"]), "stale": (1.01, ["noise", "signal"]), "other": (1, ["noise", "sig"])}
    for name, (gain, inputs) in files.items():
        path = sandbox.folder / f"{name}.onnx"
        torch.onnx.export(Reordered(gain), example, path, input_names=inputs, output_names=["clean"], dynamo=False)
    # With all 8 bits, the sums overflow on x86 without VNNI, and the file is then wrong.
    quantization.quantize_dynamic(sandbox.folder / "good.onnx", sandbox.folder / "small.onnx", reduce_range=True)
    np.savez(sandbox.folder / "data.npz", signal=torch.randn(80, 16), noise=torch.randn(80, 16))

    backends = [f"--backend={name}.onnx" for name in ("good", "stale", "small")]
    rows = rows_of(sandbox, "check", "net.py", *backends, "--data=data.npz", "--task=regression", status=1)["results"]
    found = {row["backend"]: (row["precision"], row["status"]) for row in rows if row["backend"] != "eager"}
    assert found == {"good.onnx": ("fp32", "ok"), "stale.onnx": ("fp32", "wrong"), "small.onnx": ("int8", "ok")}
    assert "output level is not built" in rows[1]["note"]
    partial = rows_of(sandbox, "check", "net.py", "--backend=good.onnx", status=1)["results"][1]
    assert partial["status"] == "unverified"
    assert "lacks the model's level" in partial["reason"] and "--outputs clean" in partial["reason"]
    _, error = sandbox.call("check", "net.py", "--backend=other.onnx", status=2)
    assert "other.onnx does not fit it: it takes 'sig'" in error and "did you mean 'signal'" in error
    fixed = rows_of(sandbox, "check", "net.py", "--backend=good.onnx", "--batch=3", status=1)["results"][1]
    assert (fixed["status"], fixed["reason"]) == (
        "unavailable",
        "It takes 'noise' as [2, 16], and the model's is [3, 16].",
    )


def test_a_torchscript_file_runs_on_the_backends_that_can_take_it(sandbox):
    torch.jit.trace(nn.Sequential(nn.Linear(8, 4), nn.Tanh()).eval(), torch.randn(2, 8)).save(sandbox.folder / "net.pt")
    _, rows = sandbox.race("check", "net.pt", backends=["onnxruntime", "torchscript", "inductor"], status=1)
    assert [row["status"] for row in rows.values()] == ["ok", "ok", "ok", "unavailable"]


CACHED = """
import torch
from transformers import GPT2Config, GPT2LMHeadModel

def build():
    model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=100)).eval()
    with torch.no_grad():
        cache = model(input_ids=torch.randint(100, (1, 8))).past_key_values
    return model, {"input_ids": torch.tensor([[5]]), "past_key_values": cache}
"""


def test_a_causal_model_is_taken_with_its_cache_and_a_half_one_at_its_precision(sandbox):
    sandbox.write("half.py", "import torch\nbuild = lambda: (torch.nn.Linear(8, 4).half(), torch.randn(2, 8).half())")
    _, rows = sandbox.race("check", sandbox.write("step.py", CACHED), "--inputs=3", backends=["onnxruntime"])
    assert [row["status"] for row in rows.values()] == ["ok", "ok"]
    for flags, precision in (((), "fp16"), (("--precision=fp32",), "fp32")):
        (row,) = rows_of(sandbox, "check", "half.py", "--backend=eager", *flags)["results"]
        assert (row["precision"], row["status"]) == (precision, "ok")


def test_the_run_exits_1_if_nothing_is_within_the_latency(sandbox):
    process = sandbox.start("run", "tiny.py", "--backend=eager", "--budget=0.1", "--max-latency=1us", "--json")
    answer = json.loads(process.communicate()[0])
    # Another test may disturb the timing.
    assert (answer["decisions"][0]["conclusion"], process.returncode) in (("failed", 1), ("unknown", 3))
    assert [(one["max_latency_ms"], one["case"]) for one in answer["decisions"]] == [(0.001, None)]
    calls_ns = pd.read_parquet(sandbox.folder / "results" / answer["run"] / "samples.parquet").duration_ns
    assert answer["results"][0]["examples_per_s"] == pytest.approx(2e9 / calls_ns.mean())


def test_check_and_save_from_python_with_a_data_loader(sandbox, monkeypatch):
    monkeypatch.chdir(sandbox.folder)
    module, features = nn.Linear(6, 3).eval(), torch.randn(10, 6)
    labels = module(features).argmax(1)
    labels[:2] = (labels[:2] + 1) % 3
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(features, labels), batch_size=4)
    rows = harness.check(module, data=loader, labels=True, backends="onnxruntime", device="cpu", cache="cache")
    assert rows[["batch", "metric_value", "pictures"]].to_numpy().tolist() == [[4, 0.8, 10]] * 2
    assert (harness.save(rows, "Linear", "onnxruntime", "deploy", cache="cache") / "run.py").exists()

    doubling = sandbox.write("doubling.py", "def compile(module, inputs):\n    return lambda x: 2 * module(x)")
    with pytest.raises(AssertionError, match="Linear on doubling is wrong: On the example") as caught:
        harness.check(module, features, backends=doubling, device="cpu", cache="cache")
    assert list(caught.value.rows.status) == ["ok", "wrong"]


def test_every_unusable_model_is_named_at_once(sandbox):
    models = [sandbox.write(f"{name}.py", f"def build():\n    raise ValueError('no {name}')") for name in ("a", "b")]
    _, err = sandbox.call("check", models[0], "tiny.py", models[1], "--backend=eager", status=2)
    assert "2 models cannot be used" in err and "no a" in err and "no b" in err


def test_too_many_tensors_are_refused_before_they_are_read(sandbox):
    np.lib.format.open_memmap(sandbox.folder / "many.npy", "w+", "f4", (200_001, 3, 12, 10))
    _, err = sandbox.call("check", "tiny.py", "--data=many.npy", "--backend=eager", status=2)
    assert "more than 200,000 examples" in err


def test_labels_and_examples_that_are_both_left_over_are_refused(sandbox):
    (sandbox.folder / "data").mkdir()
    for name in ("a", "b"):
        np.save(sandbox.folder / "data" / f"{name}.npy", np.ones((3, 12, 10), np.float32))
    labels = sandbox.write("labels.csv", "file,label\na.npy,0\nc.npy,1\n")
    _, err = sandbox.call("check", "tiny.py", "--data=data", "--labels", labels, "--backend=eager", status=2)
    assert "labels without an example (c.npy)" in err and "without a label (b.npy" in err


@pytest.mark.fresh
def test_a_closed_pipe_ends_the_command_in_silence(sandbox):
    log = sandbox.write("build.log", "RuntimeError: CUDA out of memory\n")
    process = sandbox.start("explain", "--log", log)
    process.stdout.close()
    assert process.stderr.read() == ""
    process.wait()


def test_the_draft_of_a_killed_save_does_not_block_the_next(sandbox):
    sandbox.race("check", "tiny.py", backends=["onnxruntime"])
    sandbox.write("deploy/.saving-0123abcd/run.py", "")
    sandbox.call("save", "latest", "tiny", "onnxruntime", "deploy")
    assert (sandbox.folder / "deploy" / "run.py").exists() and not list(sandbox.folder.glob("deploy/.*"))
