"""Real runs of generation, end-to-end detection, ONNX files, tasks and data, and the folders that `save` makes."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import wave
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pyarrow.parquet as pq
import pytest
import torch
from onnx import helper, numpy_helper
from PIL import Image

import harness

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
    """Gives the arguments of the last command with this verb in the output, which is offered as the next step."""
    return shlex.split(re.findall(rf"(?<!')torchderby ({verb} .*)$", printed, re.MULTILINE)[-1])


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
    backends = [f"--backend={name}" for name in ("onnxruntime", "bolt", "bolt_chained")]
    return user.run("run", "hf:gpt", *flags, *backends, "--quick", *SMALL)


def test_a_generation_is_verified_and_timed(generation):
    assert {backend for _, backend in generation.rows} == {"eager", "onnxruntime", "bolt", "bolt_chained"}
    for row in generation.rows.values():
        assert row["status"] == "ok", row["reason"]
        assert set(row["dims"].split(",")) == {"length=12", "new_tokens=3"}
        assert row["error"] <= row["error_budget"] and (row["batch"], row["size"]) == (1, None)
        assert 0 < row["first_token_ms"] < row["latency_ms"] and row["tokens_per_s"] > 0
    assert "chained=True" in generation.rows["hf:gpt", "bolt"]["note"]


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
    # The status is 3 if another test disturbs the timing.
    return user.run("run", "detector.py", *flags, "--budget", "2", "--max-latency", "10000ms", *SMALL, status=(0, 3))


def test_an_end_to_end_detector_is_judged_by_its_boxes(end_to_end):
    for backend in ("eager", "onnxruntime"):
        row = end_to_end.rows["detector", backend]
        assert (row["status"], row["end_to_end"], row["postprocess_ms"]) == ("ok", True, None), row["reason"]
        assert row["boxes_compared"] > 0 and row["latency_ms"] > 0


def test_the_decision_of_max_latency(end_to_end):
    (decision,) = end_to_end.answer["decisions"]
    if decision["conclusion"] == "unknown":
        assert decision["case"] is None and end_to_end.info["warnings"]
    else:
        row = end_to_end.rows["detector", decision["backend"]]
        shared = "model size dims case backend precision batch threads p90_ms examples_per_s"
        assert decision.items() >= ({name: row[name] for name in shared.split()} | {"max_latency_ms": 10_000}).items()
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


def test_a_failure_leads_to_a_command_that_explains_it(end_to_end, user):
    explained = user.run(*(word for word in offered(end_to_end.printed, "explain") if word != "--json"))
    row = explained.rows["detector", "refuses"]
    assert (explained.info["kind"], row["status"], row["end_to_end"], row["threads"]) == ("explain", "failed", True, 1)
    assert {"detector.py", "refuses.py", "--end-to-end"} <= set(offered(explained.printed, "check"))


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


def test_a_check_leads_to_a_run_and_that_to_a_saved_plug_in(user):
    checked = user.run("check", "dense.py", "--backend", "bolt", "--results", "results", *SMALL)
    assert "chained=False" in checked.rows["dense", "bolt"]["note"]
    flags = "--budget", "1", "--max-latency", "0.000001ms"
    timed = user.run(*(word for word in offered(checked.printed, "run") if word != "--json"), *flags, status=(1, 3))
    assert timed.info["kind"] == "run" and timed.rows.keys() == checked.rows.keys()
    assert timed.rows["dense", "bolt"]["cached"] is True
    assert [(decision["case"], decision["p90_ms"]) for decision in timed.answer["decisions"]] == [(None, None)]

    answer = json.loads(user("save", "latest", "dense", "bolt", "bolted", "--json")[0])
    assert answer["run"] == timed.id and set(answer["files"]) >= {"backend.py", "interface.json", "runtime.py"}
    threads, inputs, outputs = json.loads((user.folder / "bolted" / "bolt.json").read_text())
    assert (threads, inputs, len(outputs)) == (1, ["values"], 1)
    assert re.search(r"^onnx==", (user.folder / "bolted" / "requirements.txt").read_text(), re.MULTILINE)
    np.savez(user.folder / "pair.npz", values=np.ones((2, 6), np.float32))
    assert [answer["shapes"] for answer in user.python("bolted/run.py", "pair.npz")] == [[[2, 4]]]


def test_a_plug_in_gets_a_reproduction(user):
    explained = user.run("explain", "layers.py", "--backend", "bolt_no_relu", *SMALL)
    row = explained.rows["layers", "bolt_no_relu"]
    assert (row["status"], row["blame"], row["culprit"], row["operator"]) == ("failed", "backend", "relu", "Relu")
    assert row["source_line"] == "layers.py:11"
    repro = explained.folder / row["repro"]
    assert {path.name for path in repro.iterdir()} >= {"repro.py", "model.onnx", "backend.py", "inputs.pt", "report.md"}
    user.python(repro / "repro.py", status=1)


TASKS = """
    precision = "int8"
    int8_budget = "20%"
    backends = ["bolt"]
    models = [
        { name = "classifies", model = "tasks.py:classifier", labels = "labelled.npz" },
        { name = "embeds", model = "tasks.py:embedder", data = "values.safetensors" },
        { name = "regresses", model = "tasks.py:plain", data = "values.pt", task = "regression" },
        { name = "segments", model = "tasks.py:segmenter", data = "planes", task = "segmentation" },
        { name = "measured", model = "tasks.py:plain", data = "values.npy", task = "tasks.py" },
        { name = "taskless", model = "tasks.py:plain", data = "values.npy" },
        { name = "dataless", model = "tasks.py:classifier" },
    ]
"""


@pytest.fixture(scope="module")
def tasks(user):
    """It exits 1 because two rows are unverified."""
    from safetensors.torch import save_file

    random = torch.Generator().manual_seed(0)
    values = torch.randn(96, 8, generator=random)
    labels = runpy.run_path(str(user.folder / "tasks.py"))["classifier"]().module(values).argmax(1)
    np.savez(user.folder / "labelled.npz", values=values.numpy(), label=labels.numpy())
    np.save(user.folder / "values.npy", values.numpy())
    save_file({"values": values}, user.folder / "values.safetensors")
    torch.save({"values": values}, user.folder / "values.pt")
    (user.folder / "planes").mkdir()
    for number in range(64):
        np.save(user.folder / "planes" / f"{number}.npy", 3 * torch.randn(1, 8, 8, generator=random).numpy())
    return user.run("check", "--suite", user.sandbox.write("tasks.toml", TASKS), *SMALL, status=1)


@pytest.mark.parametrize(
    ("model", "task"),
    [
        ("classifies", "classification"),
        ("embeds", "embedding"),
        ("regresses", "regression"),
        ("segments", "segmentation"),
        ("measured", "own metric"),
    ],
)
def test_int8_is_judged_by_the_task(tasks, model, task):
    row = tasks.rows[model, "bolt"]
    assert (row["status"], row["precision"], row["task"]) == ("ok", "int8", task), row["reason"]
    assert row["error"] <= row["error_budget"] == pytest.approx(0.2)
    assert "Built by Integers" in row["note"]


@pytest.mark.parametrize("model", ["taskless", "dataless"])
def test_int8_without_a_task_or_without_data_is_unverified(tasks, model):
    assert tasks.rows[model, "bolt"]["status"] == "unverified"


def test_int8_is_scored_on_the_held_out_labels_against_fp32(tasks):
    row = tasks.rows["classifies", "bolt"]
    rows = tasks.answer["results"]
    (baseline,) = (one for one in rows if one["model"] == "classifies" and one["case"].endswith("baseline-for-int8"))
    assert (baseline["backend"], baseline["precision"], baseline["metric_value"]) == ("eager", "fp32", 1)
    assert (row["metric"], row["pictures"]) == ("top-1", 48)
    assert row["metric_change_low"] <= row["metric_change"] <= row["metric_change_high"]
    assert row["metric_change"] == pytest.approx(row["metric_value"] - 1)


def test_a_build_that_was_judged_by_its_task_is_saved_unless_unverified(tasks, user):
    user("save", tasks.id, "embeds", "bolt", "embeds")
    assert json.loads((user.folder / "embeds" / "interface.json").read_text())["precision"] == "int8"
    user("save", tasks.id, "taskless", "bolt", "refused", "--force", status=2)


READERS = """
    backends = ["eager"]
    models = [
        { name = "lines", model = "tasks.py:reader", data = "texts.txt", dims = { length = 4 } },
        { name = "table", model = "tasks.py:reader", labels = "texts.csv" },
        { name = "records", model = "tasks.py:reader", labels = "texts.jsonl" },
        { name = "sounds", model = "tasks.py:listener", data = "sounds", labels = "loudness.csv" },
        { name = "folders", model = "tasks.py:sorter", labels = "colours" },
        { name = "archive", model = "dense.pt2" },
    ]
"""
TEXTS = {"aaab": "first", "aaaab": "first", "zzzy": "last", "zzzzy": "last"}


@pytest.fixture(scope="module")
def readers(user):
    pytest.importorskip("transformers")
    pytest.importorskip("soundfile")
    write = user.sandbox.write
    write("texts.txt", "\n".join(TEXTS))
    write("texts.csv", "Sentence;Category\n" + "\n".join(map(";".join, TEXTS.items())))
    write("texts.jsonl", "\n".join(json.dumps({"text": text, "label": label}) for text, label in TEXTS.items()))
    (user.folder / "sounds").mkdir()
    levels = {f"{number}.wav": number / 8 for number in range(1, 5)}
    for name, level in levels.items():
        with wave.open(str(user.folder / "sounds" / name), "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(np.full(800, level * 2**15, "<i2").tobytes())
    write("loudness.csv", "file,target\n" + "\n".join(f"{name},{level**2}" for name, level in levels.items()))
    for colour in ("red", "blue"):
        (user.folder / "colours" / colour).mkdir(parents=True)
        for shade in (0, 40):
            picture = Image.new("RGB", (8, 8), colour).point(lambda value, shade=shade: abs(value - shade))
            picture.save(user.folder / "colours" / colour / f"{shade}.png")
    torch.export.save(torch.export.export(torch.nn.Linear(6, 4), (torch.ones(2, 6),)), user.folder / "dense.pt2")
    return user.run("check", "--suite", write("readers.toml", READERS), *SMALL)


@pytest.mark.parametrize(
    ("model", "metric"),
    [
        ("table", "nearest-neighbour accuracy"),
        ("records", "nearest-neighbour accuracy"),
        ("sounds", "R²"),
        ("folders", "top-1"),
    ],
)
def test_texts_sounds_and_pictures_reach_the_model_with_their_labels(readers, model, metric):
    row = readers.rows[model, "eager"]
    assert (row["status"], row["metric"], row["pictures"]) == ("ok", metric, 4)
    assert row["metric_value"] == pytest.approx(1, abs=1e-3)


def test_the_texts_that_fit_the_named_axis_are_used(readers):
    assert (readers.rows["lines", "eager"]["dims"], readers.models["lines"]["inputs"]) == ("length=4", ["int64[1, 4]"])
    assert any("2 of 4 texts are left out" in warning for warning in readers.info["warnings"])


def test_an_exported_program_runs_on_its_own_example(readers):
    assert (readers.rows["archive", "eager"]["status"], readers.rows["archive", "eager"]["batch"]) == ("ok", 2)


def test_a_saved_classifier_names_the_best_classes(readers, user):
    user("save", readers.id, "folders", "eager", "sorts")
    (answer,) = user.python("sorts/run.py", "colours/blue/0.png")
    assert answer["classes"][0].items() >= {"label": 2, "name": "blue", "output": pytest.approx(1)}.items()


def test_a_saved_regression_takes_a_sound(readers, user):
    user("save", readers.id, "sounds", "eager", "listens")
    (answer,) = user.python("listens/run.py", "sounds/4.wav")
    assert np.ravel(answer["values"]) == pytest.approx([0.25], abs=1e-3)


def test_a_saved_encoder_takes_a_text(readers, user):
    user("save", readers.id, "lines", "eager", "encodes")
    (answer,) = user.python("encodes/run.py", "abcd")
    assert answer["text"] == "abcd" and np.linalg.norm(answer["embedding"]) == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize(
    "arrays", [{"nonesuch": np.ones((2, 6)), "other": np.ones(2)}, {"values": np.full((2, 6), 200)}]
)
def test_tensors_that_do_not_fit_the_model_are_bad_input(user, arrays):
    np.savez(user.folder / "unfit.npz", **arrays)
    assert "unfit.npz" in user("check", "dense.py", "--backend=eager", "--data=unfit.npz", *SMALL, status=2)[1]


def test_check_and_save_from_python(here):
    """The backend is right at only one of its build's two shapes, which the run warns of."""
    (here / "baked.py").write_text(
        "def compile(module, example_inputs):\n    return lambda values: module(values) * (len(values) - 1)\n"
    )
    torch.manual_seed(0)
    module, data = torch.nn.Linear(6, 4).eval(), list(torch.randn(4, 2, 6))
    keywords = {"device": "cpu", "threads": 1, "batch": [2, 3], "dynamic": True, "backends": ["baked.py"]}
    with pytest.warns(Warning) as issued, pytest.raises(harness.CheckFailed) as failure:
        harness.check(module, data=data, **keywords)
    rows = failure.value.rows
    statuses = rows.set_index(["backend", "batch"])["status"].to_dict()
    assert statuses == {("eager", 2): "ok", ("eager", 3): "ok", ("baked", 2): "ok", ("baked", 3): "wrong"}
    assert set(rows["model"]) == {"Linear"} and all(reason in str(failure.value) for reason in rows["reason"].dropna())
    stored = json.loads((Path(rows.attrs["folder"]) / "run.json").read_text())["warnings"]
    assert stored == rows.attrs["warnings"] and any("baked" in warning for warning in stored)
    assert set(stored) <= {str(warning.message) for warning in issued}

    folder = harness.save(rows, "Linear", "eager", "deploy")
    assert isinstance(folder, Path) and folder.samefile(here / "deploy")
    (given,) = json.loads((folder / "interface.json").read_text())["inputs"]
    assert (given["least"], given["most"]) == ([2, 6], [3, 6])
    with pytest.raises(harness.BadInput):
        harness.save(rows, "Linear", "baked.py", "refused", force=True)
