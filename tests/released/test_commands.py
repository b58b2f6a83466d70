"""The released manual's commands, flags, files and variables, as far as they need no model to be loaded."""

import io
import re
import shlex
import sys

import pytest

SHARED = """--backend --option --device --threads --precision --batch --size --dynamic --end-to-end --int8-budget
--weights --classes --score --iou --max-boxes --images --labels --timeout --inputs --tolerance --cache
--cache-limit --memory-limit --lock --results --json --data --dim --new-tokens --task"""
MEASURING = f"{SHARED} --quick --reports"
FLAGS = {
    "run": f"{MEASURING} --suite --cluster --on --resume --resolve --budget --max-latency",
    "check": f"{MEASURING} --suite --cluster --on --resume",
    "explain": f"{MEASURING} --suite --cluster --on --log",
    "calibrate": f"{MEASURING} --slowdown --resolve --budget",
    "bisect": f"{SHARED} --good --bad --python --budget",
    "list": "--device --json",
    "report": "--figures --include-private --results --reports --json",
    "compare": "--statuses-only --include-private --since --threshold --expected --markdown --results --reports --json",
    "publish": "--include-private --results --reports --json",
    "save": "--force --cache --results --json",
    "cache": "--cache --cache-limit --json",
}
# For each key of a suite file: a value that it takes, and one that it does not.
SUITE_KEYS = {
    "backends": ('["inductor", "onnxruntime"]', '["nonesuch"]'),
    "options": ("{ tensorrt.workspace_mb = 3000 }", "{ nonesuch = 1 }"),
    "batch": ("[1, 6]", '"nonesuch"'),
    "size": ('["512x512", "640x640"]', '"nonesuch"'),
    "threads": ("[1, 2]", '"nonesuch"'),
    "precision": ('["fp32", "tf32", "fp16", "bf16", "amp", "int8"]', '"nonesuch"'),
    "dynamic": ("true\nbatch = [1, 6]", '"nonesuch"'),
    "end_to_end": ("true", '"nonesuch"'),
    "tolerance": ('"0.01%"', '"nonesuch"'),
    "int8_budget": ('"2%"\nprecision = "int8"', '"nonesuch"'),
    "weights": ('"synthetic"', '"nonesuch"'),
    "classes": ("13", '"nonesuch"'),
    "score": ("0.35", '"nonesuch"'),
    "iou": ("0.65", '"nonesuch"'),
    "max_boxes": ("100", '"nonesuch"'),
    "images": ('"."', '"nonesuch"'),
    "labels": ('"."', '"nonesuch"'),
    "data": ('"."', '"nonesuch"'),
    "dims": ("{ batch = [1, 6] }", '"nonesuch"'),
    "task": ('"detection"', '"nonesuch"'),
}
TASKS = "classification", "detection", "embedding", "segmentation", "regression"
LOG = "starting\nRuntimeError: CUDA out of memory. Tried to allocate 2.00 GiB\n"


@pytest.mark.parametrize("name", FLAGS)
def test_each_command_has_its_flags(torchderby, name):
    assert re.search(rf"\b{name}\b", torchderby("--help").out)
    assert set(FLAGS[name].split()) <= set(re.findall(r"--[a-z0-9-]+", torchderby(name, "--help").out))


@pytest.mark.parametrize(
    "line",
    [
        "run",
        "run --suite detection",
        "run --suite classification",
        "run --suite all",
        "run --suite text",
        "run --suite generation",
        "run --suite gpu",
        "run tiny.py --backend all",
        "run tiny.py --backend eager:channels-last --backend executorch",
        "run tiny.py --batch 1,4,16 --max-latency 20ms",
        "run tiny.py --data . --dim length=16,256 --dim width=8 --dynamic",
        "run tiny.py --task generate --new-tokens 8,32",
        *(f"check tiny.py --task {task}" for task in TASKS),
        "run fcos yolov7 resnet50 proxylessnas fcos_bn monodle",
        "run tiny.py --backend onnxruntime --backend mine.py",
        "run tiny.py:build --inputs 20 --tolerance 1e-3 --threads 1,2 --timeout 60 --device cpu",
        "run torchvision:resnet18 --weights synthetic --budget 45",
        "run resnet50 --resolve 2% --memory-limit 8GB --cache-limit 500 --cache kept --lock turns",
        "run resnet50 --precision fp32,int8 --int8-budget 2% --images . --backend onnxruntime --backend openvino",
        "run yolov7 --classes 13 --dynamic --batch 1,6,12 --size 512x512,640x640 --end-to-end --score 0.35 --iou 0.65"
        " --max-boxes 100 --quick",
        "run tiny.py --option onnxruntime.fuse_attention=false --option inductor.cpp_wrapper=false",
        f"run tiny.py --backend onnxruntime --backend onnxruntime@{shlex.quote(sys.executable)}",
        "check yolov7 --backend tensorrt:build --backend coreml",
        "explain tiny.py --backend tvm",
        "explain --suite pitfalls --quick",
        "calibrate proxylessnas --backend onnxruntime --slowdown 10%",
    ],
    ids=lambda line: line.partition("@")[0],
)
def test_the_manuals_lines_are_accepted(torchderby, here, line):
    """Each gets as far as its results folder, which cannot be made."""
    (here / "mine.py").write_text("def compile(module, example_inputs):\n    return module\n")
    (here / "occupied").touch()
    assert "occupied is not a folder" in torchderby(*shlex.split(line), "--results", "occupied", status=2).err


@pytest.mark.parametrize(
    "line",
    [
        "run nonesuch",
        "run nonesuch.py",
        "run nonesuch.pt2",
        "run nonesuch.onnx",
        "run --resume nonesuch",
        "check --resume nonesuch",
        "explain --log nonesuch",
        "calibrate --slowdown nonesuch",
        "report nonesuch",
        "compare nonesuch nonesuch",
        "save nonesuch tiny onnxruntime deploy",
        "cache nonesuch",
        "bisect nonesuch --backend onnxruntime --good 1.24.1 --bad 1.32.0",
        "bisect tiny.py --backend onnxruntime --python nonesuch --python nonesuch2",
        "report --figures nonesuch",
        "check tiny.py --backend nonesuch.onnx",
        "check tiny.py --task nonesuch.py",
        *(
            f"run yolov7 {flag} nonesuch"
            for flag in (
                *("--suite", "--backend", "--option", "--device", "--threads", "--precision", "--batch", "--size"),
                *("--int8-budget", "--weights", "--classes", "--score", "--iou", "--max-boxes", "--images", "--labels"),
                *("--timeout", "--inputs", "--tolerance", "--resolve", "--budget", "--cache-limit", "--memory-limit"),
                *("--cluster", "--on", "--data", "--dim", "--task", "--new-tokens", "--max-latency"),
            )
        ),
    ],
)
def test_bad_input_is_named_and_exits_2(torchderby, here, line):
    out, err = torchderby(*line.split(), "--json", status=2)
    assert "nonesuch" in err and "unrecognized" not in err
    assert not out and not (here / "results").exists()


@pytest.mark.parametrize("key", SUITE_KEYS)
@pytest.mark.parametrize(
    "layout",
    ['{entry}\nmodels = ["yolov7"]', '[[models]]\nmodel = "yolov7"\nname = "parts"\n{entry}'],
    ids=["at the top", "for one model"],
)
def test_suite_file_keys(torchderby, here, layout, key):
    (here / "occupied").touch()
    for value, complaint in zip(SUITE_KEYS[key], ("occupied is not a folder", "nonesuch"), strict=True):
        (here / "suite.toml").write_text(layout.format(entry=f"{key} = {value}"))
        assert complaint in torchderby("run", "--suite", "suite.toml", "--results", "occupied", status=2).err


def test_the_suite_file_key_for_new_tokens(torchderby, here):
    (here / "occupied").touch()
    for value, complaint in (("[8, 32]", "occupied is not a folder"), ('"nonesuch"', "nonesuch")):
        (here / "suite.toml").write_text(f'task = "generate"\nnew_tokens = {value}\nmodels = ["tiny.py"]')
        assert complaint in torchderby("run", "--suite", "suite.toml", "--results", "occupied", status=2).err


@pytest.mark.parametrize(
    "line",
    [
        "explain tiny.py --task generate",
        "run tiny.py --task generate --new-tokens 1",
        "run tiny.py --new-tokens 8",
        "run yolov7 --size 8193x32",
        "run tiny.py --dim length=10000001",
        "check tiny.py --max-latency 20ms",
        "check tiny.py --resolve 2%",
        "bisect tiny.py --backend onnxruntime",
    ],
)
def test_what_the_manual_rules_out_exits_2_before_anything_is_stored(torchderby, here, line):
    assert not torchderby(*line.split(), "--json", status=2).out
    assert not list(here.glob("results/*/run.json"))


def test_the_cache_and_its_limit(torchderby, here, monkeypatch):
    empty = {"folder": str(here / "cache" / "torchderby"), "size_mb": 0, "entries": [], "removed": []}
    assert torchderby.json("cache").items() >= (empty | {"limit_mb": 20_000}).items()
    monkeypatch.setenv("TORCHDERBY_CACHE_LIMIT", "300")
    assert torchderby.json("cache", "show")["limit_mb"] == 300
    assert torchderby.json("cache", "prune", "--cache-limit", "5GB")["limit_mb"] == 5000
    assert torchderby.json("cache", "clear", "--cache", "kept")["folder"] == str(here / "kept")


def test_the_environment_names_the_lock(torchderby, here, monkeypatch):
    (here / "a-folder").mkdir()
    monkeypatch.setenv("TORCHDERBY_LOCK", str(here / "a-folder"))
    assert "a-folder" in torchderby("run", "tiny.py", status=2).err


def test_explaining_a_log(torchderby, here, monkeypatch):
    (here / "build.log").write_text(LOG)
    answer = torchderby.json("explain", "--log", "build.log")
    (finding,) = answer["findings"]
    assert finding.keys() >= {"cause", "line", "summary", "fix", "message", "kind", "tool", "place", "source"}
    assert (finding["line"], finding["kind"], finding["message"]) == (2, "failure", LOG.splitlines()[1])
    assert finding["cause"] != "unknown" and finding["fix"] and answer["notes"] == []
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(LOG.encode())))
    assert torchderby.json("explain", "--log", "-") == answer
