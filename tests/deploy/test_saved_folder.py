"""A saved folder refuses a call outside its row's scope, and holds none of the user's data."""

import json
import subprocess
import sys
import zipfile
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

import harness
from harness import Settings, Workload
from harness.core import user_code
from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.data import imaging
from harness.deploy import data_search, saved_example
from harness.models.load_context import LoadContext
from harness.programs.generation import conversion
from harness.worker import load_model
from tests.saving import save_in_process
from tests.text_models import WORDS, generator

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::FutureWarning")


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Return a function that builds and saves a workload in this process, and returns the saved folder."""
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)

    def save(workload, name, shapes=(), precision="fp32", **spec):
        monkeypatch.setattr("harness.programs.loading.load", lambda _: workload)
        settings = Settings(device="cpu", threads=torch.get_num_threads(), precision=precision, shapes=shapes)
        job = Job(ModelSpec(**{"name": "net", "origin": "script"} | spec), settings, tmp_path / "job", False)
        job.folder.mkdir()
        info = load_model.load(job, None)
        job = replace(job, program=info.program)
        return save_in_process(job, info, name, tmp_path)

    return save


def load(saved):
    runtime = user_code.import_file(saved / "runtime.py", "saved")
    runtime._keep_freed_memory = lambda: None
    return runtime.load(saved)


def files_with(saved, values):
    """Return the names of the files and archive members that hold the first values of any row of `values`."""
    contents = {}
    for path in filter(lambda path: path.is_file(), saved.rglob("*")):
        contents[path.name] = path.read_bytes()
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                contents |= {f"{path.name}/{name}": archive.read(name) for name in archive.namelist()}
    starts = [np.asarray(row).ravel()[:6].tobytes() for row in values]
    return [name for name, content in contents.items() if any(start in content for start in starts)]


class Windows(nn.Module):
    """Pads its input to whole windows, as Swin does."""

    def forward(self, x, temperature=1.0):
        if x.shape[1] % 8:
            x = nn.functional.pad(x, (0, -x.shape[1] % 8))
        return x.mean(1) / temperature


@pytest.mark.parametrize("name", ["onnxruntime", "torchscript"])
def test_a_call_outside_the_scope_is_refused_by_name(save, name):
    workload = Workload(module=Windows(), inputs=(torch.randn(2, 16), 0.5))
    saved = save(workload, name, shapes=(((2, 16),), ((2, 64),)))
    model = load(saved)
    for ones in (np.ones((2, 40), np.float32), torch.ones(2, 16), [[1] * 64] * 2):
        assert model(x=ones)["output"].tolist() == [2, 2]
    for x, said in [
        (torch.ones(2, 17), r"x has the shape \[2, 17\], but .* only if \(x.shape\[1\] % 8\) == 0"),
        (torch.ones(2, 72), r"x has the shape \[2, 72\], but .* only for \[2, 16 to 64\]"),
        (torch.ones(2, 8), r"x has the shape \[2, 8\]"),
        (torch.ones(1, 16), r"x has the shape \[1, 16\]"),
        (torch.ones(2, 16, 1), r"x has the shape \[2, 16, 1\]"),
        (np.ones((2, 16)), "x is float64, but .* only for float32"),
        (torch.ones(2, 16, dtype=torch.int64), "x is int64"),
    ]:
        with pytest.raises(ValueError, match=said):
            model([x])
    with pytest.raises(TypeError, match=r"temperature is fixed at 0\.5"):
        model(x=torch.ones(2, 16), temperature=2.0)
    assert json.loads((saved / "interface.json").read_text())["fixed"] == {"temperature": "0.5"}


def test_the_script_ends_with_the_refusal_and_needs_neither_torchderby_nor_sympy(save):
    saved = save(Workload(module=Windows(), inputs=(torch.randn(2, 16),)), "onnxruntime", (((2, 16),), ((2, 64),)))
    np.savez(saved / "call.npz", x=np.ones((2, 17), np.float32))
    code = "import sys, runpy; sys.modules |= dict.fromkeys(['harness', 'sympy', 'torch']); "
    command = [sys.executable, "-c", f"{code}runpy.run_path('run.py', run_name='__main__')", "call.npz"]
    ended = subprocess.run(command, cwd=saved, capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (1, "") and ended.stderr.startswith("x has the shape [2, 17]")


@pytest.mark.parametrize("step", [imaging.stretched, imaging.cropped])
def test_a_classifier_answers_for_an_image_without_torch(save, step):
    module = nn.Sequential(nn.Conv2d(3, 6, 8), nn.Flatten()).eval()
    preprocess = partial(step, size=(8, 8), mean=[0.4, 0.5, 0.6])
    workload = Workload(module=module, inputs=(torch.randn(2, 3, 8, 8),), preprocess=preprocess, names=list("abcdef"))
    saved = save(workload, "onnxruntime")
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 30, 3), dtype=np.uint8))
    image.save(saved / "image.png")
    code = "import sys, runpy; sys.modules['torch'] = None; runpy.run_path('run.py', run_name='__main__')"
    classes = json.loads(subprocess.check_output([sys.executable, "-c", code, "image.png"], cwd=saved))["classes"]
    best = module(preprocess(image)[None])[0].topk(5)
    assert [entry["label"] for entry in classes] == best.indices.tolist()
    assert [entry["output"] for entry in classes] == pytest.approx(best.values.tolist(), abs=1e-5)


class Bags(nn.Module):
    """Takes integers of which the first must be 0."""

    def __init__(self):
        super().__init__()
        self.bags = nn.EmbeddingBag(1000, 4)

    def forward(self, x, ids, offsets):
        return self.bags(ids, offsets) + x.sum()


def bags(seed):
    random = np.random.default_rng(seed)
    return {
        "x": random.normal(size=20).astype(np.float32),
        "ids": random.integers(1000, size=24),
        "offsets": np.array([0, 5, 9]),
    }


@pytest.mark.parametrize(("origin", "has_data"), [("script", True), ("live", True), ("live", False)])
def test_tensors_of_the_user_are_not_saved_and_the_example_still_runs(save, tmp_path, monkeypatch, origin, has_data):
    monkeypatch.setattr("harness.models.loading.prepare", lambda spec: None)
    (tmp_path / "model.pkl").touch()
    (data := tmp_path / "data").mkdir()
    items = [bags(seed) for seed in range(3)]
    for number, item in enumerate(items):
        np.savez(data / f"{number}.npz", **item)
    workload = Workload(module=Bags(), inputs=tuple(map(torch.tensor, items[0].values())))
    spec = {"origin": origin, "file": str(tmp_path / "model.pkl"), "data": str(data) if has_data else None}
    saved = save(workload, "eager", **spec)
    assert files_with(saved, [item[name] for item in items for name in ("x", "ids")]) == []
    assert load(saved)(torch.load(saved / "example.pt"))[0].shape == (3, 4)


class Scaled(nn.Module):
    def forward(self, image, scale):
        return image.mean((2, 3)) * scale


@pytest.mark.torchscript
def test_images_of_the_user_are_not_saved_and_the_other_inputs_keep_their_values(save, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(photos / f"{number}.png")
    workload = Workload(module=Scaled(), inputs=(torch.rand(1, 3, 8, 8), scale := torch.rand(3)))
    saved = save(workload, "torchscript", images=str(photos))
    prepared = torch.tensor(pixels).permute(0, 3, 1, 2) / 255
    assert files_with(tmp_path / "reference", prepared) and not files_with(saved, prepared)
    assert torch.equal(torch.load(saved / "example.pt")[1], scale)


def test_a_step_that_caches_what_it_reads_is_saved_without_the_users_data(save, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(3, 8, 8, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(photos / f"{number}.png")
    cache = {}

    def preprocess(image):
        return cache.setdefault(image.tobytes(), torch.tensor(np.array(image)).permute(2, 0, 1) / 255)

    workload = Workload(module=nn.Conv2d(3, 2, 8), inputs=(torch.rand(1, 3, 8, 8),), preprocess=preprocess)
    assert not files_with(save(workload, "eager", images=str(photos)), pixels)


@pytest.mark.parametrize(
    ("name", "precision"), [pytest.param("torchscript", "fp32", marks=pytest.mark.slow), ("eager", "amp")]
)
def test_a_generation_is_saved_with_each_graphs_conditions_and_without_the_users_prompt(
    save, tmp_path, monkeypatch, name, precision
):
    transformers = pytest.importorskip("transformers")
    monkeypatch.setattr("harness.models.loading.prepare", lambda spec: None)
    (tmp_path / "model.pkl").touch()
    ids = torch.randint(5, len(WORDS), (1, 10), generator=torch.Generator().manual_seed(0))
    workload = Workload(
        module=generator("GPT2LMHeadModel"),
        inputs=(),
        kwargs={"input_ids": ids, "attention_mask": torch.ones_like(ids)},
        tokenizer=transformers.BertTokenizer(vocab={word: place for place, word in enumerate(WORDS)}),
    )
    workload = conversion.generating(workload, LoadContext(ModelSpec("net", dims={"new_tokens": 4})))
    shapes = tuple(((1, length), (1, length), (1, 4)) for length in (10, 3, 14))
    saved = save(workload, name, shapes, precision, origin="live", file=str(tmp_path / "model.pkl"), task="generate")
    assert files_with(tmp_path / "reference", ids) and not files_with(saved, ids)
    prefill = user_code.import_file(saved / "runtime.py", "saved").load(saved / "prefill")
    graphs = ("prefill", "step")
    conditions = [json.loads((saved / graph / "interface.json").read_text())["conditions"] for graph in graphs]
    assert (conditions[0], bool(conditions[1])) == (["shapes[1][1] == shapes[0][1]"], True) or name == "eager"
    with pytest.raises(ValueError, match=r"has the shape \[1, 15\], but .* \[1, 3 to 14\]"):
        prefill([torch.ones(1, 15, dtype=torch.int64)] * 2)


def test_the_example_in_an_exported_archive_is_blanked(tmp_path):
    layer, x = nn.Linear(8, 2), torch.randn(1, 8)
    with (tmp_path / "model.bin").open("wb") as file:
        torch.export.save(torch.export.export(layer, (x,)), file)
    assert files_with(tmp_path, x)
    saved_example.blank_archives(tmp_path)
    assert not files_with(tmp_path, x)
    with (tmp_path / "model.bin").open("rb") as file:
        torch.testing.assert_close(torch.export.load(file).module()(x), layer(x))


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
def test_the_search_finds_data_in_an_archive_and_passes_over_masks_and_positions(tmp_path, monkeypatch, write):
    monkeypatch.setattr(data_search, "_CHUNK_BYTES", 48)
    given = (torch.ones(64), torch.arange(64), nn.functional.pad(torch.randn(32), (32, 0)))
    workload = Workload(module=Windows(), inputs=given)
    excerpts = saved_example.excerpts(workload, replace(workload, inputs=tuple(map(torch.zeros_like, given))))
    excerpts = list(map(bytes.fromhex, excerpts))
    write(tmp_path / "buffers.npz", *given[:2])
    assert data_search.file_with(tmp_path, excerpts) is None
    write(tmp_path / "kept.npz", given[2])
    assert data_search.file_with(tmp_path, excerpts).name == "kept.npz"


def test_int8_on_guessed_preprocessing_is_unverified(backends_for, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number, image in enumerate(np.random.default_rng(0).integers(256, size=(6, 8, 8, 3), dtype=np.uint8)):
        Image.fromarray(image).save(photos / f"{number}.png")
    module = nn.Sequential(nn.Conv2d(3, 1, 8), nn.Flatten())
    workload = Workload(module=module, inputs=(255 * torch.rand(1, 3, 8, 8),))
    loaded = backends_for(workload, precision="int8", images=str(photos), task="regression")(lambda module: module)
    verdict = loaded.verify().verdict
    assert verdict.status == "unverified" and "preprocessing is a guess" in verdict.reason


@pytest.mark.slow
def test_a_model_that_keeps_the_users_data_is_not_saved(sandbox, monkeypatch):
    class Remembers(nn.Linear):
        def forward(self, x):
            self.last = x
            return super().forward(x)

    monkeypatch.chdir(sandbox.folder)
    model, x = Remembers(32, 2).eval(), torch.randn(1, 32)
    model(x)
    rows = harness.check(model, x, backends=["eager"], threads=1, cache="cache")
    with pytest.raises(BadInput, match=r"model\.pt would hold values from your data"):
        harness.save(rows, "Remembers", "eager", "kept", force=True, cache="cache")
    assert not (sandbox.folder / "kept").exists()
