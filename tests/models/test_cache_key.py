"""A change to a model's settings changes its cache key, wherever the settings come from."""

import pytest
import torch

MODEL = """
import json, os, pathlib, torch, harness
import settings

CLIP = float(os.environ["CLIP"])
CONFIG = json.loads(pathlib.Path("config.json").read_text())

class Net(torch.nn.Module):
    GAIN = CLIP if os.environ["PLACE"] == "class" else 1

    def forward(self, x):
        return {body}

def postprocess(y):
    return [dict(boxes=y[None][y.max() > {score}][0:1].reshape(-1, 4), scores=y[:1], labels=y[:1].long())]

def build():
    return harness.Workload(module=Net().eval(), inputs=(torch.rand(4),), postprocess=postprocess)
"""
# The example's answer is the same for each of the two values.
PLACES = {
    "global": ("x.clamp(max=CLIP)", "-1"),
    "environment": ("x.clamp(max=float(os.environ['CLIP']))", "-1"),
    "file": ("x.clamp(max=CONFIG['clip'])", "-1"),
    "branch not taken": ("x if x.max() < 2 else x * CLIP", "-1"),
    "class": ("x if x.max() < 2 else x * self.GAIN", "-1"),
    "neighbour": ("x if x.max() < 2 else x * settings.CLIP", "-1"),
    "post-processing": ("x * 1", "-CONFIG['clip']"),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_setting_that_the_example_hides_changes_the_key(sandbox, load_job, monkeypatch, place):
    body, score = PLACES[place]
    model = sandbox.write("net.py", MODEL.format(body=body, score=score))
    sandbox.write("settings.py", "import os\nCLIP = float(os.environ['CLIP'])")
    monkeypatch.setenv("PLACE", place)

    def key(clip):
        monkeypatch.setenv("CLIP", str(clip))
        sandbox.write("config.json", f'{{"clip": {clip}}}')
        return load_job(model)[1].cache_digest

    assert key(6) == key(6) != key(100)


# Like cuDNN's kernel search and atomic sums, this model rounds differently in each call, unless PyTorch is asked to
# be repeatable.
UNREPEATABLE = """
import secrets, torch

@torch.library.custom_op("tests::summed_{name}", mutates_args=())
def summed(x: torch.Tensor) -> torch.Tensor:
    return x * (1 + 1e-7 * secrets.randbelow(1000) * ({varies}))

class Net(torch.nn.Module):
    def forward(self, x):
        return summed(x)

def build():
    return Net().eval(), (torch.rand(64),)
"""


@pytest.mark.parametrize(
    ("name", "varies"),
    [("search", "torch.backends.cudnn.benchmark"), ("atomics", "not torch.are_deterministic_algorithms_enabled()")],
)
def test_the_key_is_the_same_although_the_timed_output_is_not(sandbox, load_job, name, varies):
    model = sandbox.write("net.py", UNREPEATABLE.format(name=name, varies=varies))
    assert len({load_job(model)[1].cache_digest for _ in range(3)}) == 1
    assert (torch.backends.cudnn.benchmark, torch.are_deterministic_algorithms_enabled()) == (True, False)
