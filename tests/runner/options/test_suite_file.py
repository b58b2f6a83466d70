import re
from pathlib import Path

import pytest

from harness import BadInput
from harness.runner.options import run_options

SUITE = """# Before a release, mind the size.
backends = ["tvm"]
tolerance = "0.1%"

[[models]]
model = "yolov7"
name = "parts"
batch = [1, 6]
size = ["320x320", "640x640"]
score = 0.35

[[models]]
model = "../tiny.py"
backends = ["onnxruntime"]
threads = 1
tolerance = 1e-2
"""


@pytest.fixture
def read(sandbox):
    def read(text, encoding="utf-8", **flags):
        (path := sandbox.folder / "our suites" / "release.toml").parent.mkdir(exist_ok=True)
        path.write_bytes(text.encode(encoding))
        return run_options.make(
            verb="run", models=(), suite=path, results="results", reports="reports", **flags
        ).configs

    return read


def test_axes_multiply_and_a_model_overrides_the_top(read, sandbox):
    *parts, tiny = read(SUITE)
    assert [config.title for config in parts] == [f"parts, batch {b}, {s}x{s}" for b in (1, 6) for s in (320, 640)]
    assert {(config.model.score, config.tolerance, config.backends[1].name) for config in parts} == {
        (0.35, 0.001, "tvm")
    }
    assert (tiny.title, tiny.threads, tiny.tolerance, tiny.backends[1].name) == ("tiny", 1, 0.01, "onnxruntime")
    assert Path(tiny.model.file).samefile(sandbox.folder / "tiny.py")


def test_the_manuals_example_is_valid(read):
    manual = (Path(__file__).parents[3] / "docs" / "how-to" / "suites.md").read_text()
    titles = [config.title for config in read(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1])]
    assert titles[2::2] == ["parts, batch 6, 512x512", "torchvision:resnet18, 1 thread"]


def test_a_flag_overrides_the_file(read):
    assert {(config.threads, config.backends[1].name) for config in read(SUITE, threads=3, backends="inductor")} == {
        (3, "inductor")
    }


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_bom_and_crlf_change_nothing(read, encoding):
    assert read(SUITE.replace("\n", "\r\n"), encoding) == read(SUITE)


def test_another_encoding_is_refused_with_the_remedy(read):
    with pytest.raises(BadInput, match=r"release\.toml, line \d+, is not in UTF-8; save the file as UTF-8"):
        read(SUITE.replace("parts", "pièces"), "cp1252")


def test_a_huge_file_is_refused(read):
    with pytest.raises(BadInput, match="beyond the limit of 4 MB"):
        read(SUITE + "#" * (4 << 20))


def test_backend_options_add_up(read):
    text = "options.tvm.a = 1\noptions.tvm.b = 1\n[[models]]\nmodel = 'fcos'\noptions.tvm.b = 2\noptions.tvm.c = 2"
    assert read(text, options="tvm.c=3")[0].options == {"tvm.a": 1, "tvm.b": 2, "tvm.c": 3}


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        (
            'backends = ["tvm"]',
            'backend = ["tvm"]',
            "release.toml, backend: unknown key 'backend': did you mean 'backends'?",
        ),
        ('backends = ["onnx', 'backend = ["onnx', "models[1].backend: unknown key 'backend'"),
        ("size = ", "mind = ", "models[0].mind: unknown key 'mind'"),
        ("[[models]]", "[[model]]", "release.toml, model: unknown key 'model': did you mean 'models'?"),
        ("[1, 6]", "[1, true]", "models[0].batch: batch True must be a whole number"),
        ("[1, 6]", "[]", "models[0].batch: batch [] must be"),
        ("0.35", "35", "models[0].score: score 35 must be a number from 0 to 1"),
        ('"yolov7"', '"yolo"', "models[0].model: unknown model 'yolo': did you mean 'yolov7'?"),
        ('"onnxruntime"', '"onnx"', "models[1].backends: unknown backend 'onnx'"),
        ("score = 0.35", 'weights = "best.pt"', "models[0].weights: weights best.pt: there is no such file"),
        ('model = "yolov7"', "", "models[0] lacks its model"),
        ('"parts"', '"parts', "line 7"),
        ("640x640", "9000x640", "limit of 8,192 pixels a side"),
        ("[1, 6]", str(list(range(1, 9001))), "36,002 cases, and the limit is 10,000"),
        (SUITE, 'models = ["fcos", "yolo"]', "models[1]: unknown model 'yolo'"),
        (SUITE, "", "lists no models"),
    ],
)
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_mistake_is_named_with_its_place(read, old, new, said, ending):
    with pytest.raises(BadInput, match=re.escape(said)):
        read(SUITE.replace(old, new).replace("\n", ending))
