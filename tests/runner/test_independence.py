"""A row's status does not depend on what else is in its run or in the cache. The models have megabytes of weights."""

import json
import random

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.own_cache]

NETWORK = """
import torch
from torch import nn

def build():
    torch.manual_seed({seed})
    return nn.Sequential({layers}).eval(), torch.randn(1, 64, 8, 8)
"""
MIDDLES = (
    "nn.ReLU(), nn.Conv2d({width}, {width}, 3, padding=1)",
    "nn.BatchNorm2d({width}), nn.SiLU(), nn.Conv2d({width}, {width}, 1)",
    "nn.GroupNorm(4, {width}), nn.Conv2d({width}, {width}, 3, padding=1, groups={width})",
)
WRONG_IN_ONNX = "nn.AvgPool2d(1, divisor_override=3)"  # the exporter leaves the divisor out


def drawn(seed, faulty):
    draw = random.Random(seed)
    width = draw.choice((96, 128))
    layers = [f"nn.Conv2d(64, {width}, 3, padding=1)", draw.choice(MIDDLES).format(width=width)]
    layers += [WRONG_IN_ONNX] if faulty else []
    layers += ["nn.Flatten()", f"nn.Linear({64 * width}, {draw.choice((64, 100))})"]
    return NETWORK.format(seed=seed, layers=", ".join(layers))


def outcomes(sandbox, *flags, backends, cache):
    """Return the status and the recipe of each row, by its backend and batch."""
    named = [f"--backend={backend}" for backend in backends]
    process = sandbox.start(
        "check", "net.py", *flags, *named, f"--cache={cache}", "--device=cpu", "--inputs=2", "--json"
    )
    out, err = process.communicate()
    assert process.returncode in (0, 1), err
    return {(row["backend"], row["batch"]): (row["status"], row["recipe"]) for row in json.loads(out)["results"]}


@pytest.mark.parametrize(("seed", "faulty"), [(0, False), (1, True)])
def test_each_row_has_the_status_that_it_has_alone(sandbox, seed, faulty):
    sandbox.write("net.py", drawn(seed, faulty))
    backends = ["onnxruntime", "tvm", random.Random(seed).choice(["openvino", "torchscript"])]
    alone = {}
    for backend in backends:
        alone |= outcomes(sandbox, "--batch=2", backends=[backend], cache=f"alone-{backend}")
    assert alone["onnxruntime", 2][0] == alone["tvm", 2][0] == ("wrong" if faulty else "ok")

    # The first backend leaves its builds in the cache, and the others then meet them, in each order.
    order = backends[::-1] if seed % 2 else backends
    for chosen in (order[:1], order, order[::-1]):
        together = outcomes(sandbox, "--batch=1,2", backends=chosen, cache="shared")
        assert together == {(backend, batch): alone[backend, 2] for backend in ("eager", *chosen) for batch in (1, 2)}
