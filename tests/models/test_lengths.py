"""Examples keep their own lengths, in a run and in a saved folder. They are padded only if that is harmless."""

import itertools
import json
import subprocess
import sys

import numpy as np
import onnx
import onnx.parser
import pytest
import soundfile
import torch

from harness import BadInput
from harness.backends.export import given_file
from harness.data import lengths, sounds, texts
from harness.models import inputs, live_data
from harness.models.dataset import Dataset, Loader
from harness.models.readers.sounds import Sounds
from harness.models.readers.texts import Texts
from harness.models.restoring import fresh_workload
from harness.programs.onnx_file.module import graph_of
from harness.verify import length_probe
from tests import text_models
from tests.conformance import tiny_models

MODELS = """
import numpy as np
import torch
from harness import Workload

class Letters:
    def __call__(self, texts, max_length, padding=None, **_):
        rows = [[ord(letter) - 96 for letter in text][:max_length] for text in texts]
        ids = np.array([row + [0] * (max_length - len(row)) for row in rows] if padding else rows, int)
        return {"input_ids": ids, "attention_mask": (ids > 0).astype(int)}

class Net(torch.nn.Module):
    def __init__(self, answer):
        super().__init__()
        self.table, self.answer = torch.nn.Embedding(27, 2, padding_idx=0), answer

    def forward(self, ids):
        return self.answer(self.table(ids))

class Masked(Net):
    def forward(self, input_ids, attention_mask, position_ids):
        return self.answer(self.table(input_ids) * (1 + position_ids[..., None]))

class Counting(Net):
    calls = 0

    def forward(self, ids):
        self.calls += 1
        return super().forward(ids) * self.calls

IDS = torch.tensor([[1, 2, 3, 4]])

def of_text(answer, kind=Net, example=(IDS,), tokenizer=None):
    return Workload(module=kind(answer).eval(), inputs=example, tokenizer=tokenizer or Letters())

def total():
    return of_text(lambda vectors: vectors.sum(1))

def mean():
    return of_text(lambda vectors: vectors.mean(1))

def each_token():
    return of_text(lambda vectors: vectors)

def masked():
    return of_text(lambda vectors: vectors, Masked, (IDS, torch.ones_like(IDS), torch.arange(4)[None]))

def fixed():
    return of_text(lambda vectors: vectors.flatten(1) @ torch.ones(8, 2))

def two_to_six():
    return of_text(lambda vectors: (vectors + torch.ones(6, 2)[: vectors.shape[1]])[:, 1])

def own_maximum():
    tokenizer = Letters()
    tokenizer.model_max_length = 6
    return of_text(lambda vectors: vectors.mean(1), tokenizer=tokenizer)

def counting():
    return of_text(lambda vectors: vectors.sum(1), Counting)

class Peak(torch.nn.Module):
    def forward(self, steps):
        return steps.amax(1)

def peak():
    return Workload(module=Peak(), inputs=(torch.randn(1, 4),), axes={"steps": ("batch", "time")})

class Level(torch.nn.Module):
    def forward(self, input_values):
        return input_values.square().mean(1, keepdim=True)

def level():
    import transformers

    processor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    return Workload(module=Level(), inputs=(torch.randn(1, 800),), processor=processor)
"""
TEXTS = ["abc", "a", "abcdefgh", "abcde", "cba"]


@pytest.fixture
def load(sandbox, load_job):
    sandbox.write("models.py", MODELS)
    sandbox.write("texts.txt", "\n".join(TEXTS))
    return lambda function, data="texts.txt", **flags: load_job(f"models.py:{function}", data=data, **flags)


def batches(job):
    loader = Loader.open(job, fresh_workload(job))
    return [loader.reader.batch(names).tensors for names in loader.groups(loader.names)]


def spelt(job):
    """Return each batch's texts, with a dot for each token of padding."""
    return [["".join(".abcdefgh"[token] for token in row) for row in ids] for ids, *_ in batches(job)]


def saved_inputs(job, reader, argument, least, most):
    """Run the code with which the saved script of a build for this range reads its argument."""
    workload = fresh_workload(job)
    names = {"lengths": lengths, "texts": texts, "sounds": sounds, "argument": argument}
    names |= {"INPUTS": inputs.input_names(workload), "example": inputs.example_of(workload)}
    names["preprocess"] = reader.preprocess_of(workload)
    reading = reader.saved_reading(workload, least, most, length_probe.for_saved_script(job, reader))
    exec(f"{reading.definitions}\n{reading.code}", names)
    return [values.tolist() for values in names["inputs"].values()]


def test_texts_keep_their_lengths_and_give_the_range(load):
    job, info = load("mean")
    assert spelt(job) == [[text] for text in TEXTS]
    assert (info.shapes, info.data_shapes, info.examples) == (((1, 3),), (((1, 1),), ((1, 8),)), 5)
    assert "length 1 to 8" in info.remarks[0] and not info.warnings


def test_the_example_is_never_of_length_one_if_the_length_varies(load, sandbox):
    assert load("mean", data=sandbox.write("short.txt", "a\nb\nc\nabc"))[1].shapes == ((1, 3),)


def test_texts_of_one_length_need_no_range(load, sandbox):
    _, info = load("mean", data=sandbox.write("equal.txt", "abcdef\nfedcba"))
    assert (info.shapes, info.data_shapes) == (((1, 6),), ())


@pytest.mark.parametrize("function", ["total", "masked"])
def test_a_batch_is_padded_to_its_longest_text_if_the_answer_stays_the_same(load, function):
    job, info = load(function, batch=2)
    assert spelt(job) == [["abc", "a.."], ["abcdefgh", "abcde..."], ["cba", "cba"]]
    assert [call[0] for call in info.data_shapes] == [(2, 1), (2, 8)]


@pytest.mark.parametrize("function", ["mean", "each_token"])
def test_otherwise_a_batch_holds_texts_of_one_length(load, function):
    job, _ = load(function, batch=2)
    assert spelt(job) == [["abc", "cba"], ["a", "a"], ["abcdefgh"] * 2, ["abcde"] * 2]


def test_positions_that_the_tokeniser_does_not_make_go_on_counting(load):
    assert batches(load("masked")[0])[2][2].tolist() == [list(range(8))]


def test_dim_leaves_out_what_does_not_fit_and_cuts_nothing(load):
    job, info = load("total", dims="length=5")
    assert spelt(job) == [["abc.."], ["a...."], ["abcde"], ["cba.."]]
    assert (info.examples, info.data_shapes) == (5, ())
    left_out = "1 of 5 texts are left out, since they are longer than --dim length=5 allows"
    assert (info.warnings[0].text, info.warnings[0].public) == (f"{left_out}: line 3.", f"{left_out}.")

    job, info = load("mean", dims="length=5")
    assert spelt(job) == [["abcde"]] and "padding changes the model's answer" in info.warnings[1].public
    with pytest.raises(BadInput, match=r"none of the texts, which have length 1 to 8, can be used: .* --dim length=6"):
        load("mean", dims="length=6")


def test_labels_in_order_stay_with_their_texts_when_some_are_left_out(load, sandbox):
    labels = sandbox.write("labels.csv", "label\n0\n0\n0\n1\n0\n")
    data = Dataset.read(load("mean", dims="length=5", labels=labels)[0])
    assert [data.truth[name] for name in data.names] == [1]


def test_only_the_models_own_pipeline_cuts_a_text(load):
    job, info = load("fixed")
    assert spelt(job) == [["abc."], ["a..."], ["abcd"], ["abcd"], ["cba."]]
    assert "2 of the texts are cut" in info.remarks[1] and not info.data_shapes
    job, info = load("own_maximum")
    assert spelt(job)[2] == ["abcdef"] and "1 of the texts are cut" in info.remarks[1]


def test_a_length_on_which_the_model_fails_is_left_out(load, sandbox):
    job, info = load("two_to_six")
    assert spelt(job) == [["abc"], ["abcde"], ["cba"]] and "2 of 5 texts are left out" in info.warnings[0].text
    with pytest.raises(BadInput, match="cannot run any of the texts, which have length 7 to 8: RuntimeError"):
        load("two_to_six", data=sandbox.write("long.txt", "abcdefg\nabcdefgh"))


def test_probing_does_not_advance_a_models_state(load):
    calls_without_data = fresh_workload(load("counting", data=None)[0]).module.calls
    assert fresh_workload(load("counting")[0]).module.calls == calls_without_data


def test_tensors_are_not_padded_if_that_changes_one_answer_in_many(load, sandbox):
    (sandbox.folder / "data").mkdir()
    for number in range(40):
        np.save(sandbox.folder / "data" / f"{number:02}.npy", np.full(2 + number % 5, number + 1.0))
    job, info = load("peak", data="data", batch=2)
    assert batches(job)[0][0].tolist() == [[1, 1, 0], [2, 2, 2]] and info.data_shapes == (((2, 2),), ((2, 6),))
    np.save(sandbox.folder / "data" / "33.npy", np.full(5, -1.0))
    assert all(steps.all() for (steps,) in batches(load("peak", data="data", batch=2)[0]))


def test_an_onnx_files_axis_follows_the_data_and_is_fixed_if_that_does_not_vary(load_job, sandbox):
    graph = "net (float[batch,time] x) => (float[batch,1] y) { a = Constant<value_ints=[1]>() y = ReduceSum(x, a) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {graph}'), sandbox.folder / "net.onnx")
    (sandbox.folder / "data").mkdir()
    for length in (2, 3, 5):
        np.save(sandbox.folder / "data" / f"{length}.npy", np.ones(length))
    job, info = load_job("net.onnx", data="data")
    assert (info.shapes, info.data_shapes) == (((1, 3),), (((1, 2),), ((1, 5),)))
    for calls, size in ((info.data_shapes, 0), ([info.shapes], 3)):
        exported = onnx.load_from_string(graph_of(fresh_workload(job)).fixed_for(calls))
        assert exported.graph.input[0].type.tensor_type.shape.dim[1].dim_value == size
    job, _ = load_job("net.onnx", data="data", dims="time=3")
    assert [x.tolist() for (x,) in batches(job)] == [[[1, 1, 0]], [[1, 1, 1]]]


def test_sounds_keep_their_lengths_in_a_run_and_in_its_folder(load, sandbox):
    (sandbox.folder / "sounds").mkdir()
    for length in (500, 900, 1200):
        soundfile.write(sandbox.folder / "sounds" / f"{length:04}.wav", np.full(length, 0.5), 16_000)
    job, _ = load("level", data="sounds", batch=2)
    assert [wave.shape for (wave,) in batches(job)] == [(2, 500), (2, 900), (2, 1200)]
    sound = sandbox.folder / "sounds" / "0900.wav"
    assert saved_inputs(job, Sounds, sound, [2, 500], [2, 1200]) == [[[0.5] * 900] * 2]
    with pytest.raises(ValueError, match=r"has 900 samples, and this build takes 1,000\. Padding"):
        saved_inputs(job, Sounds, sound, [1, 1000], [1, 1000])


def test_a_given_onnx_file_of_one_length_is_unavailable_for_a_range():
    text = '<ir_version: 9, opset_import: ["": 18]> net (float[1,3] x) => (float[1,3] y) { y = Relu(x) }'
    model, match = onnx.parser.parse_model(text), given_file.Match(inputs={"x": 0}, outputs={"y": 0})
    assert given_file.misfit(model, match, [((1, 3),)]) is None
    assert "--dim" in given_file.misfit(model, match, [((1, 3),), ((1, 5),)])


def test_a_prompt_is_never_cut(load_job, sandbox):
    model = text_models.save_generator(sandbox.folder / "gpt", "GPT2LMHeadModel")
    prompts = sandbox.write("prompts.txt", "\n".join(["cat", "cat dog soup", "rice " * 70]))
    job, info = load_job(model, task="generate", new_tokens=3, data=prompts, batch=2)
    ((_, mask, _),) = batches(job)
    assert mask.tolist() == [[0, 0, 1, 1, 1], [1] * 5] and "1 of 3 texts are left out" in info.warnings[0].text


def test_a_library_model_cuts_at_its_own_maximum(load_job, sandbox):
    model = text_models.save_bert(sandbox.folder / "bert")
    data = sandbox.write("a.txt", "cat\n" + "rice " * 70)
    assert load_job(model, data=data)[1].data_shapes[1][0] == (1, 64)
    tiny_models.with_steps(sandbox.folder / "bert", {}, network={"max_seq_length": 20})
    assert load_job(model, data=data)[1].data_shapes[1][0] == (1, 20)


@pytest.mark.parametrize("data", [None, "texts.txt"])
def test_a_saved_folder_pads_only_if_the_answer_stays_the_same_and_cuts_nothing(load, data):
    job, _ = load("total", data=data)
    assert saved_inputs(job, Texts, "ab", [1, 3], [1, 5]) == [[[1, 2, 0]]]
    assert saved_inputs(job, Texts, "abcd", [1, 3], [1, 5]) == [[[1, 2, 3, 4]]]
    with pytest.raises(ValueError, match=r"has 6 tokens, and this build takes 3 to 5\. Cutting"):
        saved_inputs(job, Texts, "abcdef", [1, 3], [1, 5])
    assert saved_inputs(load("masked", data=data)[0], Texts, "ab", [1, 3], [1, 5])[1] == [[1, 1, 0]]
    with pytest.raises(ValueError, match=r"has 2 tokens, and this build takes 3 to 5\. Padding"):
        saved_inputs(load("mean", data=data)[0], Texts, "ab", [1, 3], [1, 5])


@pytest.mark.parametrize(("function", "most"), [("fixed", 4), ("own_maximum", 6)])
def test_a_saved_folder_cuts_where_the_model_does_and_says_so(load, capsys, function, most):
    job, _ = load(function, data=None)
    assert saved_inputs(job, Texts, "abcdefgh", [1, 4], [1, most]) == [[list(range(1, most + 1))]]
    assert f"takes {most} tokens, so {8 - most} were cut off" in capsys.readouterr().err


def test_endless_data_is_read_up_to_a_limit_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(live_data, "_MOST_UNLABELLED_ITEMS", 3)
    with pytest.warns(UserWarning, match="Only the first 3 items"):
        path, _ = live_data.write(itertools.repeat(torch.ones(2)), torch.nn.ReLU(), None, False, tmp_path)
    assert len(list(path.iterdir())) == 3


@pytest.mark.slow
def test_one_build_serves_the_lengths_in_the_data_and_its_folder_refuses_others(sandbox):
    sandbox.write("models.py", MODELS)
    sandbox.write("texts.txt", "\n".join(TEXTS))
    flags = "--data=texts.txt", "--backend=onnxruntime", "--inputs=2", "--device=cpu", "--json"
    rows = json.loads(sandbox.call("check", "models.py:mean", *flags)[0])["results"]
    assert [(row["status"], row["examples_compared"]) for row in rows] == [("ok", 5)] * 2
    sandbox.call("save", "latest", "models.py", "onnxruntime", "deploy")
    command = [sys.executable, sandbox.folder / "deploy" / "run.py", "abcdefg", "abcdefghi"]
    ran = subprocess.run(command, capture_output=True, text=True, check=False)
    assert json.loads(ran.stdout)["text"] == "abcdefg"
    assert ran.returncode and "has 9 tokens, and this build takes 1 to 8" in ran.stderr
