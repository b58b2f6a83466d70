"""Another model has another key, wherever its settings come from."""

import pytest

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
def test_a_setting_that_the_example_hides_changes_the_key(desk, take_in, monkeypatch, place):
    body, score = PLACES[place]
    model = desk.write("net.py", MODEL.format(body=body, score=score))
    desk.write("settings.py", "import os\nCLIP = float(os.environ['CLIP'])")
    monkeypatch.setenv("PLACE", place)

    def key(clip):
        monkeypatch.setenv("CLIP", str(clip))
        desk.write("config.json", f'{{"clip": {clip}}}')
        return take_in(model)[1]["digest"]

    assert key(6) == key(6) != key(100)
