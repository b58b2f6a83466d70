"""Bisect eight releases of a runtime that does 10% more work from one of them on."""

import os
import random
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.error_rates.steps import Once, torchderby
from tools import local_index

_TRIALS = 10
_VERSIONS = [f"1.{minor}" for minor in range(8)]
_MODEL = """
import torch

def build():
    return torch.nn.Conv2d(32, 32, 3).eval(), (torch.randn(1, 32, 64, 64),)
"""


def _trial(number: int) -> dict[str, Any]:
    first_bad, started = random.Random(number).randrange(1, len(_VERSIONS)), time.monotonic()
    releases = {version: {"passes": 10 + (place >= first_bad)} for place, version in enumerate(_VERSIONS)}
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, local_index.write(Path(name), releases)):
        Path(name, "net.py").write_text(_MODEL)
        ends = "--good", _VERSIONS[0], "--bad", _VERSIONS[-1]
        found = torchderby(Path(name), "bisect", "net.py", "--backend", "acme", *ends, "--cache", "cache")
    return found | {"planted": f"acme=={_VERSIONS[first_bad]}", "seconds": time.monotonic() - started}


def count(_: Path, once: Once) -> Iterator[str]:
    trials = [once(f"bisect-{number}", partial(_trial, number)) for number in range(_TRIALS)]
    exact = sum(one["first_bad"] == one["planted"] and not one["skipped"] for one in trials)
    yield f"the planted release was found in {exact} of {len(trials)} trials"
    for one in trials:
        change = one["change"] or {}
        looks = [step["looks"] for step in one["steps"][1:]]
        size = " ".join(f"{change[part]:.3f}" for part in ("ratio", "low", "high") if change.get(part))
        yield f"  {one['planted']}: {one['last_good']} to {one['first_bad']}, {size}, {looks}, {one['seconds']:.0f} s"
