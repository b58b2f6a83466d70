"""Each job that takes a model, on a small and a large input, over the script in plain.py that does the same job."""

import json
import math
import shutil
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import TORCHDERBY, measure, model_file
from benchmarks.run_cost.pairs import PLAIN, afresh, python, ratios, within

_ORT = "--backend=onnxruntime"
_EXAMPLES = 10_000
_TUNING_EXAMPLES = 1000
_SMALL = (
    "torch.nn.Sequential(torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Conv2d(32, 32, 3, 2), torch.nn.ReLU(), "
    "torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten(), torch.nn.Linear(32, 10))"
)
_RING = "torch.nn.Conv2d(3, 3, 3, padding=1, padding_mode='circular')"  # OpenVINO cannot read this padding.
_WITH_NUMPY = """import torch


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.network = {}

    def forward(self, images):
        scores = self.network(images)
        return scores - scores.flatten()[scores.detach().numpy().argsort(None).tolist()[-2]]


def build():
    return Model().eval(), (torch.randn{},)
"""
_CALLS = """import json, statistics, sys, time, numpy, runtime
model, inputs, times = runtime.load(), dict(numpy.load(sys.argv[1])), []
end = time.perf_counter() + 2
while (start := time.perf_counter()) < end:
    model(**inputs)
    times.append(time.perf_counter() - start)
print(json.dumps(dict(results=[1e3 * statistics.median(times)])))
"""


def _torchvision(name: str) -> str:
    return f"__import__('torchvision').models.{name}()"


def _sizes(large: str, side: int, batch: int = 1) -> dict[str, tuple[str, tuple[int, ...]]]:
    return {"small": (_SMALL, (batch, 3, 32, 32)), large: (_torchvision(large), (batch, 3, side, side))}


def _examples(path: Path, count: int, shape: Sequence[int]) -> Path:
    np.save(path, np.random.default_rng(0).standard_normal((count, *shape[1:]), np.float32))
    return path


def _cold(folder: Path, once: Once, job: str, ours: Sequence[Any], plain: Sequence[Any], call: str = "") -> str:
    """Time the command, the Python function if there is a `call`, and the script, each with empty caches."""
    commands = {"command": [*TORCHDERBY, *ours]} | ({"Python": python(call)} if call else {})
    commands["the script"] = [*PLAIN, *plain]
    line = ratios(once, job, {name: afresh(folder / "job", command) for name, command in commands.items()})
    shutil.rmtree(folder / "job", ignore_errors=True)
    return line


def _race(folder: Path, once: Once, job: str, model: Path, enough_s: float, with_python: bool) -> Iterator[str]:
    commands = {"command": [*TORCHDERBY, "run", model, "--backend=inductor", _ORT]}
    if with_python:
        commands["Python"] = python(f"harness.run(*build('{model}'), backends=['inductor', 'onnxruntime'])")
    commands["the script"] = [*PLAIN, "run", model]
    for state, way in {"cold": afresh, "cached": within}.items():
        # Inductor's own compiler command fails in a folder whose name has a space.
        ways = {name: way(folder / "job" / name.replace(" ", "-"), command) for name, command in commands.items()}
        yield ratios(once, f"{job}, {state}", ways, enough_s)
    shutil.rmtree(folder / "job", ignore_errors=True)


def race(folder: Path, once: Once) -> Iterator[str]:
    model = model_file(folder / "resnet18.py", _torchvision("resnet18"), (1, 3, 96, 96))
    return _race(folder, once, "run of resnet18 at 96 pixels", model, math.inf, with_python=False)


def run(folder: Path, once: Once) -> Iterator[str]:
    model = model_file(folder / "model.py", _torchvision("resnet34"), (1, 3, 384, 384))
    return _race(folder, once, "run of resnet34", model, 1, with_python=True)


def check(folder: Path, once: Once) -> Iterator[str]:
    for name, network in _sizes("convnext_tiny", 224).items():
        model = model_file(folder / "model.py", *network)
        call = f"harness.check(*build('{model}'), backends=['onnxruntime'])"
        yield _cold(folder, once, f"check of {name}", ["check", model, _ORT], ["check", model], call)


def second_check(folder: Path, once: Once) -> Iterator[str]:
    command = [*TORCHDERBY, "check", "resnet50"]
    first = once("first check of resnet50", partial(afresh(folder / "job", command), 0))
    yield ratios(
        once, "check of resnet50", {"again": within(folder / "job", command), "the first": lambda _: first}, math.inf
    )


def data(folder: Path, once: Once) -> Iterator[str]:
    for name, network in _sizes("shufflenet_v2_x0_5", 64).items():
        model, file = model_file(folder / "model.py", *network), _examples(folder / "data.npy", _EXAMPLES, network[1])
        ours = ["check", model, _ORT, "--data", file]
        yield _cold(folder, once, f"check of {name} on {_EXAMPLES} examples", ours, ["check", model, file])
        file.unlink()


def explain(folder: Path, once: Once) -> Iterator[str]:
    for name, (network, shape) in _sizes("resnet34", 128).items():
        model = model_file(folder / "model.py", f"torch.nn.Sequential({_RING}, {network})", shape)
        yield _cold(folder, once, f"explain of {name}", ["explain", model, "--backend=openvino"], ["explain", model])


def tune(folder: Path, once: Once) -> Iterator[str]:
    for name, network in _sizes("resnet18", 64).items():
        model = model_file(folder / "model.py", *network)
        file = _examples(folder / "data.npy", _TUNING_EXAMPLES, network[1])
        ours = ["tune", model, _ORT, "--data", file, "--task=classification", "--precision=int8"]
        options = f"backends=['onnxruntime'], data='{file}', task='classification', precision='int8'"
        call = f"harness.tune(*build('{model}'), {options})" if name == "small" else ""
        yield _cold(folder, once, f"tune of {name}", ours, ["tune", model, file], call)


def in_parts(folder: Path, once: Once) -> Iterator[str]:
    for name, network in _sizes("resnet34", 224).items():
        (model := folder / "model.py").write_text(_WITH_NUMPY.format(*network))
        yield _cold(folder, once, f"--partial of {name}", ["run", model, _ORT, "--partial"], ["partial", model])


def generation(folder: Path, once: Once) -> Iterator[str]:
    from huggingface_hub import snapshot_download

    path = snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
    for tokens in (4, 64):
        ours = [
            "run",
            f"hf:{path}",
            "--task=generate",
            "--dim=length=32",
            f"--new-tokens={tokens}",
            "--backend=inductor",
        ]
        yield _cold(folder, once, f"generation of {tokens} tokens", ours, ["generate", path, tokens])


def training(folder: Path, once: Once) -> Iterator[str]:
    for name, network in _sizes("resnet18", 64, batch=8).items():
        model = model_file(folder / "model.py", *network)
        ours = ["run", model, "--task=train", "--backend=inductor"]
        yield _cold(folder, once, f"training of {name}", ours, ["train", model])


def _saved(home: Path, once: Once, name: str, model: Path, shape: Sequence[int]) -> Iterator[str]:
    """Time `save` and the folder that it writes, after a run in `home`."""

    def saving(command: Sequence[Any], number: int) -> float:
        shutil.rmtree(home / "deploy", ignore_errors=True)
        return within(home, command)(number)

    def latency_s(_: int) -> float:
        return float(measure([*TORCHDERBY, "run", model, _ORT, "--json"], home)["rows"][-1]["latency_ms"] / 1e3)

    def call_s(_: int) -> float:
        return float(measure([sys.executable, "-c", _CALLS, example, "--json"], home / "deploy")["rows"][0] / 1e3)

    once(f"run to save {name}", partial(latency_s, 0))
    ways = {
        "command": partial(saving, [*TORCHDERBY, "save", "latest", "model", "onnxruntime", "deploy"]),
        "Python": partial(saving, python("harness.save('latest', 'model', 'onnxruntime', 'deploy')")),
        "the script": afresh(home / "plain", [*PLAIN, "check", model]),
    }
    yield ratios(once, f"save of {name}", ways)
    input_name = json.loads((home / "deploy" / "interface.json").read_bytes())["inputs"][0]["name"]
    np.savez(example := home / "example.npz", **{input_name: np.ones(shape, np.float32)})
    Image.effect_noise((640, 480), 64).save(image := home / "image.jpg")
    ways = {
        "run.py": within(home, [sys.executable, "deploy/run.py", image]),
        "the script": within(home, [*PLAIN, "answer", home / "plain" / "model.onnx", image]),
    }
    yield ratios(once, f"first answer of {name}", ways)
    yield ratios(once, f"call of {name}", {"the folder": call_s, "latency_ms": latency_s})


def save(folder: Path, once: Once) -> Iterator[str]:
    for name, network in _sizes("resnet34", 224).items():
        yield from _saved(folder / f"save-{name}", once, name, model_file(folder / "model.py", *network), network[1])
