"""--data and --dim, as far as loading a model takes them."""

import numpy as np
import onnx
import onnx.parser
import pytest
import soundfile
import torch
from safetensors.torch import save_file

from harness import BadInput
from harness.models.dataset import Dataset, Loader
from harness.models.inputs import example_of
from harness.models.restoring import fresh_workload
from tests import text_models

NET = """
import torch
from harness import Workload

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)

    def forward(self, steps, keep):
        return (self.layer(steps) * keep[..., None]).sum(1)

def build():
    return Net().eval(), (torch.randn(2, 5, 3), torch.ones(2, 5, dtype=torch.long))

def named():
    axes = {"steps": ("batch", "time"), "keep": {0: "batch", -1: "time"}}
    return Workload(module=build()[0], inputs=build()[1], axes=axes)

def clashing():
    return Workload(module=build()[0], inputs=build()[1], axes={"steps": (None, None, "time"), "keep": {1: "time"}})

def half():
    module, (steps, keep) = build()
    return module.bfloat16(), (steps.bfloat16(), keep)
"""
STEPS, KEEP = torch.arange(45.0).reshape(3, 5, 3) / 7, torch.tensor([[1, 1, 1, 0, 0]] * 3)


@pytest.fixture
def net(sandbox, load_job):
    sandbox.write("net.py", NET)
    return lambda function="build", **flags: load_job(f"net.py:{function}", **flags)


def calls(job):
    loader = Loader.open(job, fresh_workload(job))
    return [loader.reader.batch(names).tensors for names in loader.groups(loader.names)]


def one_in_each_file(folder):
    (folder / "data").mkdir()
    for number in range(3):
        torch.save({"keep": KEEP[number], "steps": STEPS[number]}, folder / "data" / f"{number}.pt")


SAVED = {
    "a.npz": lambda path: np.savez_compressed(path, keep=KEEP.bool(), steps=STEPS.double(), label=[0, 1, 0]),
    "unnamed.npz": lambda path: np.savez(path, np.asfortranarray(STEPS, ">f4"), KEEP.int()),
    "batches.npz": lambda path: np.savez(path, steps=STEPS[:, None], keep=KEEP[:, None].float()),
    "a.safetensors": lambda path: save_file({"steps": STEPS, "keep": KEEP}, path),
    "tuple.pt": lambda path: torch.save((STEPS.clone().requires_grad_(), KEEP), path),
    "data": lambda path: one_in_each_file(path.parent),
}


@pytest.mark.parametrize("name", SAVED)
def test_tensors_give_the_same_calls_however_they_were_saved(net, sandbox, name):
    SAVED[name](sandbox.folder / name)
    job, _ = net(data=name)
    wanted = [[STEPS[:2], KEEP[:2]], [STEPS[[2, 2]], KEEP[:2]]]
    torch.testing.assert_close(calls(job), wanted, rtol=0, atol=0)
    torch.testing.assert_close(example_of(fresh_workload(job)), wanted[0], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"step": STEPS, "keep": KEEP}, "has 'step'.*did you mean 'steps'"),
        ({"steps": STEPS}, "lacks 'keep'"),
        ({"steps": STEPS.byte(), "keep": KEEP}, "'steps' in .* is uint8, but the model takes float32"),
        ({"steps": STEPS, "keep": KEEP / 2}, "'keep' in .* is float32, but the model takes int64"),
        ({"steps": STEPS[:, :4], "keep": KEEP}, r"'steps' in .* has the shape \[3, 4, 3\].*\[batch, 5, 3\]"),
        ({"steps": STEPS, "keep": KEEP[:2]}, "3 examples, but only 2 of 'keep'"),
        ({"steps": np.array([print]), "keep": KEEP}, "must hold only tensors"),
    ],
)
def test_a_wrong_name_type_or_shape_is_refused_by_name(net, sandbox, content, message):
    np.savez(sandbox.folder / "a.npz", **content)
    with pytest.raises(BadInput, match=message):
        net(data="a.npz")


def test_a_file_of_tensors_runs_no_code(net, sandbox):
    class Planted:
        def __reduce__(self):
            return open, (str(sandbox.folder / "ran"), "w")

    torch.save({"steps": Planted()}, sandbox.folder / "a.pt")
    with pytest.raises(BadInput, match="must hold only tensors"):
        net(data="a.pt")
    assert not (sandbox.folder / "ran").exists()


def test_a_named_axis_has_one_size_in_all_inputs(net):
    assert net("named", dims="time=9", batch=4)[1].shapes == ((4, 9, 3), (4, 9))
    assert net("named", dims={"batch": 3})[1].shapes == ((3, 5, 3), (3, 5))
    with pytest.raises(BadInput, match="no axis named 'tim', only batch, time; did you mean 'time'"):
        net("named", dims="tim=9")
    with pytest.raises(BadInput, match="'time' has size 3 in 'steps' but 5 in 'keep'"):
        net("clashing")


@pytest.mark.parametrize(
    ("inputs", "flags", "shapes"),
    [
        ("float[batch,16] x, float[1,batch,8] state", {"batch": 3}, ((3, 16), (1, 3, 8))),
        ("float[N,16] x, float[2,N,8] state", {}, ((1, 16), (2, 1, 8))),
        (
            'float[batch,length] x, float[batch,"past + length"] mask, float[batch,1,past,8] key',
            {"dims": {"past": 5, "length": 2}},
            ((1, 2), (1, 7), (1, 1, 5, 8)),
        ),
    ],
)
def test_an_onnx_files_axes_go_by_their_names(load_job, sandbox, inputs, flags, shapes):
    text = f'<ir_version: 9, opset_import: ["": 18]> net ({inputs}) => (float[?,?] y) {{ y = Relu(x) }}'
    onnx.save(onnx.parser.parse_model(text), sandbox.folder / "net.onnx")
    assert load_job("net.onnx", **flags)[1].shapes == shapes


def test_texts_are_tokenised_to_the_length_and_matched_to_classes_by_name_or_number(load_job, sandbox):
    model = text_models.save_bert(sandbox.folder / "bert", "BertForSequenceClassification")
    for labels in (("Food", "pets"), ("1.0", "0")):
        sandbox.write("a.csv", "text,label\nsoup,{}\ncat dog fur paw tail,{}\n".format(*labels))
        job, info = load_job(model, labels="a.csv", dims="length=8", batch=2)
        assert Dataset.read(job).truth == {"line 2": 1, "line 3": 0}
    ids, mask, _ = calls(job)[0]
    words = [" ".join(text_models.WORDS[token] for token in row) for row in ids]
    assert words == ["[CLS] soup [SEP]" + " [PAD]" * 5, "[CLS] cat dog fur paw tail [SEP] [PAD]"]
    assert mask.sum(1).tolist() == [3, 7] and "2 of the texts are padded" in info.remarks[0]
    with pytest.raises(BadInput, match="at most 64 tokens"):
        load_job(model, dims="length=65")


def test_texts_need_a_tokeniser(net, sandbox):
    with pytest.raises(BadInput, match="no tokeniser"):
        net(data=sandbox.write("a.txt", "one\n"))


def test_sound_is_mixed_down_and_resampled_for_the_processor(load_job, sandbox):
    import transformers

    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    layers = {"conv_dim": [8], "conv_stride": [40], "conv_kernel": [40], "num_conv_pos_embedding_groups": 2}
    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config(**sizes, **layers)).save_pretrained(sandbox.folder / "ear")
    transformers.Wav2Vec2FeatureExtractor(do_normalize=False).save_pretrained(sandbox.folder / "ear")
    (sandbox.folder / "sounds").mkdir()
    for name, rate, channels in (("a.wav", 16_000, 1), ("b.flac", 44_100, 2)):
        wave = np.sin(2 * np.pi * 440 * np.arange(rate // 10) / rate) / 2
        soundfile.write(sandbox.folder / "sounds" / name, np.tile(wave[:, None], channels), rate)
    job, _ = load_job("hf:ear", data="sounds", batch=2)
    ((plain, converted),) = calls(job)[0]
    torch.testing.assert_close(plain[100:1500], converted[100:1500], rtol=0, atol=2e-3)
    assert plain.max() > 0.49 and len(converted) == 1600


def test_half_weights_are_taken_and_keep_their_values(net):
    job, info = net("half")
    weight = fresh_workload(job).module.layer.weight
    assert info.saved_in == "bf16" and weight.dtype == torch.float32 and weight.equal(weight.bfloat16().float())


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_torchscript_file_takes_its_example_from_its_trace_or_from_the_data(load_job, sandbox):
    layer = torch.nn.Linear(3, 2).eval()
    torch.jit.trace(layer, torch.randn(4, 3)).save(sandbox.folder / "traced.pt")
    torch.jit.script(layer).save(sandbox.folder / "scripted.pt")
    np.save(sandbox.folder / "rows.npy", np.random.default_rng(0).random((6, 3)))
    assert load_job("traced.pt")[1].shapes == ((4, 3),)
    assert load_job("scripted.pt", data="rows.npy", batch=2)[1].shapes == ((2, 3),)
    with pytest.raises(BadInput, match="give one with --data"):
        load_job("scripted.pt")


@pytest.mark.torchscript
@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_a_scripted_file_gets_a_synthetic_image_from_images_or_size(load_job, sandbox, photos):
    torch.jit.script(torch.nn.Conv2d(3, 2, 3).eval()).save(sandbox.folder / "scripted.pt")
    assert load_job("scripted.pt", images=photos)[1].shapes == ((1, 3, 224, 224),)
    assert load_job("scripted.pt", size="16x24")[1].shapes == ((1, 3, 16, 24),)
