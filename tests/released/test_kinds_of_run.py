"""Real runs of generation, end-to-end detection, ONNX files, tasks and data, and the folders that `save` makes."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

pytestmark = pytest.mark.slow

DATA = Path(__file__).parent / "data"
SMALL = "--device", "cpu", "--threads", "1", "--inputs", "2"
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijkl"]


class User:
    """A folder with the user's files, from which the command is called."""

    def __init__(self, sandbox):
        self.sandbox, self.folder = sandbox, sandbox.folder
        shutil.copytree(DATA / "user", self.folder, dirs_exist_ok=True)
        for package in ("harness", "suites"):
            sandbox.write(f"absent/{package}.py", "raise ImportError('torchderby is not installed')")

    def __call__(self, *arguments, status=0):
        path = os.pathsep.join(filter(None, [str(self.folder / "site"), os.environ.get("PYTHONPATH")]))
        return self.sandbox.call(*arguments, status=status, PYTHONPATH=path)

    def run(self, *arguments, status=0):
        """Makes a run, and gives its rows by model and backend, with all else that it printed and stored."""
        out, err = self(*arguments, "--json", status=status)
        answer = json.loads(out)
        folder = self.folder / "results" / answer["run"]
        rows = {(row["model"], row["backend"]): row for row in answer["results"]}
        info = json.loads((folder / "run.json").read_text())
        models = {model["name"]: model for model in info["plan"]["models"]}
        return SimpleNamespace(
            id=answer["run"], answer=answer, folder=folder, rows=rows, info=info, models=models, printed=err
        )

    def python(self, *arguments, status=0):
        """Runs a Python that cannot import torchderby, and gives the lines of JSON that it prints."""
        environment = os.environ | {"PYTHONPATH": str(self.folder / "absent")}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=self.folder, env=environment, capture_output=True, text=True
        )
        assert done.returncode == status, done.stdout + done.stderr
        return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


def offered(printed, verb):
    """Gives the arguments of the command with this verb that the output offers as the next step."""
    (line,) = set(re.findall(rf"(?<!')torchderby ({verb} .*)$", printed, re.MULTILINE))
    return shlex.split(line)


@pytest.fixture(scope="module")
def user(shared_sandbox):
    return User(shared_sandbox)


@pytest.fixture(scope="module")
def generation(user):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32, "initializer_range": 0.3}
    config = transformers.GPT2Config(vocab_size=len(WORDS), pad_token_id=0, bos_token_id=2, eos_token_id=4, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(user.folder / "gpt")
    tokenizer = transformers.BertTokenizer(vocab={word: place for place, word in enumerate(WORDS)})
    tokenizer.save_pretrained(user.folder / "gpt")
    user.sandbox.write("prompts.txt", "a b c\nd e\nf g h i\n")
    flags = "--task", "generate", "--new-tokens", "3", "--dim", "length=12", "--data", "prompts.txt"
    return user.run("run", "hf:gpt", *flags, "--backend", "onnxruntime", "--quick", *SMALL)


def test_a_generation_is_verified_and_timed(generation):
    assert {backend for _, backend in generation.rows} == {"eager", "onnxruntime"}
    for row in generation.rows.values():
        assert row["status"] == "ok", row["reason"]
        assert set(row["dims"].split(",")) == {"length=12", "new_tokens=3"}
        assert row["error"] <= row["error_budget"] and (row["batch"], row["size"]) == (1, None)
        assert 0 < row["first_token_ms"] < row["latency_ms"] and row["tokens_per_s"] > 0


def test_a_saved_generation_writes_text(generation, user):
    save = "save", generation.id, "hf:gpt", "onnxruntime", "writes"
    user(*save, status=2)  # The run was quick.
    user(*save, "--force")
    names = {path.name for path in (user.folder / "writes").iterdir()}
    assert names >= {"prefill", "step", "decoding.py", "run.py", "requirements.txt"}
    (answer,) = user.python("writes/run.py", "a b c")
    assert answer["prompt"] == "a b c" and isinstance(answer["text"], str)
    assert 1 <= len(answer["tokens"]) <= 3 and set(answer["tokens"]) <= set(range(len(WORDS)))


def test_a_model_that_cannot_generate_is_bad_input(user):
    user("check", "tiny.py", "--task", "generate", "--backend", "eager", *SMALL, status=2)


@pytest.fixture(scope="module")
def end_to_end(user):
    (user.folder / "photos").mkdir()
    for number in (1, 2):
        pixels = np.random.default_rng(number).integers(256, size=(32, 32, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(user.folder / "photos" / f"secret-{number}.png")
    user.sandbox.write("photos/secret-notes.doc", "This is no picture.")
    flags = "--end-to-end", "--images", "photos", "--backend", "onnxruntime", "--backend", "refuses.py"
    return user.run("run", "detector.py", *flags, "--budget", "2", "--max-latency", "10000ms", *SMALL)


def test_an_end_to_end_detector_is_judged_by_its_boxes(end_to_end):
    for backend in ("eager", "onnxruntime"):
        row = end_to_end.rows["detector", backend]
        assert (row["status"], row["end_to_end"], row["postprocess_ms"]) == ("ok", True, None), row["reason"]
        assert row["boxes_compared"] > 0 and row["latency_ms"] > 0


def test_the_decision_of_max_latency(end_to_end):
    (decision,) = end_to_end.answer["decisions"]
    row = end_to_end.rows["detector", decision["backend"]]
    shared = "model", "size", "dims", "case", "backend", "precision", "batch", "threads", "p90_ms", "examples_per_s"
    assert decision.items() >= ({name: row[name] for name in shared} | {"max_latency_ms": 10_000}).items()
    assert end_to_end.info["plan"]["max_latency_ms"] == 10_000


def test_warnings_and_remarks_are_stored_as_sentences(end_to_end):
    warnings, remarks = end_to_end.info["warnings"], end_to_end.models["detector"]["remarks"]
    assert isinstance(warnings, list) and isinstance(remarks, list)
    assert all(isinstance(sentence, str) for sentence in (*warnings, *remarks))
    assert any("secret-notes.doc" in sentence for sentence in (*warnings, *remarks))
    assert "secret-notes.doc" in end_to_end.printed


def test_the_site_leaves_out_what_is_private(end_to_end, user, torchderby, store, here):
    def shown(*flags):
        torchderby("publish", *flags)
        files = [path for path in (here / "reports").rglob("*") if path.is_file()]
        tables = [str(pq.read_table(path).to_pylist()) for path in files if path.suffix == ".parquet"]
        text = "\n".join([*tables, *(path.read_text(errors="replace") for path in files)])
        assert "RuntimeError" in text and "refuses" in text and str(user.folder) not in text
        return {secret for secret in ("no kernel for this model", "secret-") if secret in text}

    store(end_to_end.folder)
    assert shown() == set()
    assert shown("--include-private") == {"no kernel for this model", "secret-"}
    assert shown() == set()


def test_a_saved_end_to_end_detector(end_to_end, user):
    user("save", end_to_end.id, "detector", "onnxruntime", "detects")
    (answer,) = user.python("detects/run.py", "photos/secret-1.png")
    assert answer["picture"] == "photos/secret-1.png" and answer["detections"]
    interface = json.loads((user.folder / "detects" / "interface.json").read_text())
    assert interface["outputs"] == ["count", "boxes", "scores", "classes"]


@pytest.mark.parametrize("backend", ["eager", "refuses.py"])
def test_only_an_ok_end_to_end_row_that_reads_onnx_can_be_saved(end_to_end, user, backend):
    user("save", end_to_end.id, "detector", backend, "refused", "--force", status=2)
    assert not (user.folder / "refused").exists()


def write_onnx(path, gain=1.0, name="values", batch="batch"):
    """Writes the model of dense.py as an ONNX file, with its weights multiplied by `gain`."""
    weight = numpy_helper.from_array(gain * np.sin(np.arange(24, dtype=np.float32) ** 2).reshape(6, 4), "weight")
    ends = [
        [helper.make_tensor_value_info(end, onnx.TensorProto.FLOAT, [batch, width])]
        for end, width in ((name, 6), ("scores", 4))
    ]
    graph = helper.make_graph([helper.make_node("MatMul", [name, "weight"], ["scores"])], "dense", *ends, [weight])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), path)


@pytest.fixture(scope="module")
def shipped(user):
    write_onnx(user.folder / "right.onnx")
    write_onnx(user.folder / "stale.onnx", gain=1.1)
    write_onnx(user.folder / "fixed.onnx", batch=5)
    flags = [f"--backend={name}.onnx" for name in ("right", "stale", "fixed")]
    return user.run("check", "dense.py", *flags, *SMALL, status=1)


def test_onnx_files_are_checked_against_the_model(shipped):
    statuses = {backend: row["status"] for (_, backend), row in shipped.rows.items()}
    assert statuses == {"eager": "ok", "right.onnx": "ok", "stale.onnx": "wrong", "fixed.onnx": "unavailable"}
    stale = shipped.rows["dense", "stale.onnx"]
    assert stale["stage"] == "verify" and stale["error"] > stale["error_budget"]


def test_an_onnx_file_as_a_backend_is_not_searched(shipped, user):
    explained = user.run("explain", "dense.py", "--backend", "stale.onnx", *SMALL)
    row = explained.rows["dense", "stale.onnx"]
    assert (row["status"], row["culprit"], row["repro"]) == ("wrong", None, None)


@pytest.fixture(scope="module")
def onnx_model(user):
    write_onnx(user.folder / "alone.onnx")
    flags = "--backend", "onnxruntime", "--backend", "inductor", "--batch", "3"
    return user.run("run", "alone.onnx", *flags, "--quick", *SMALL)


def test_an_onnx_file_as_the_model_has_its_own_baseline(onnx_model):
    rows = {backend: row for (_, backend), row in onnx_model.rows.items()}
    statuses = {backend: row["status"] for backend, row in rows.items()}
    assert statuses == {"onnxruntime:unoptimised": "ok", "onnxruntime": "ok", "inductor": "unavailable"}
    assert (rows["onnxruntime"]["baseline"], rows["onnxruntime"]["batch"]) == (
        rows["onnxruntime:unoptimised"]["case"],
        3,
    )


def test_a_saved_folder_is_called_by_the_models_own_names(onnx_model, user):
    (model,) = onnx_model.models
    save = "save", onnx_model.id, model, "onnxruntime", "named", "--force"
    user(*save)
    user(*save, status=2)  # The folder is no longer empty.
    interface = json.loads((user.folder / "named" / "interface.json").read_text())
    (given,) = interface["inputs"]
    assert given.items() >= {"name": "values", "shape": [3, 6], "least": [3, 6], "most": [3, 6]}.items()
    assert (given["dtype"], given["position"], interface["outputs"]) == ("float32", 0, ["scores"])
    values = np.random.default_rng(0).normal(size=(3, 6)).astype(np.float32)
    np.savez(user.folder / "call.npz", values=values)
    assert [answer["shapes"] for answer in user.python("named/run.py", "call.npz")] == [[[3, 4]]]
    program = """if True:
        import json, sys, numpy
        sys.path.insert(0, "named")
        import runtime
        model, values = runtime.load(), numpy.load("call.npz")["values"]
        print(json.dumps({"by name": model(values=values)["scores"].tolist(), "in order": model([values])[0].tolist()}))
    """
    (answer,) = user.python("-c", program)
    expected = values @ np.sin(np.arange(24, dtype=np.float32) ** 2).reshape(6, 4)
    for scores in answer.values():
        np.testing.assert_allclose(scores, expected, atol=1e-5)
