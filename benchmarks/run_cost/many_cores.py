"""How soon 16 cores finish the builds of the default plan on a GPU, with the scripted workers of the tests.

Each build sleeps for a hundredth of what it took on an H100, in the runs of gpu-runs/. ONNX Runtime's time is taken for
that of the export.
"""

import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import pytest

from benchmarks.error_rates.steps import Once
from harness.core.paths import ROOT
from harness.core.protocol import DYNAMO, Build, Export, LoadModel
from harness.results import runs
from harness.runner.host import machine
from harness.runner.planning import capabilities
from suites import catalog
from tests.runner.conftest import FakeWorker, scripted

_SPEED_UP = 100
_ASSUMED_S = 60  # for a build that has no measured time, as none of TensorRT's has
_SHARE_ON_THE_GPU = 0.2  # the assumed share of Inductor's build for which it holds the GPU


def _builds_s(cores: int, backends: tuple[str, ...]) -> float:
    """Return the time from the start of the first export or build to the end of the last."""
    rows = (row for file in sorted(ROOT.glob("gpu-runs/*/run.json")) for row in runs.read(file.parent).rows)
    measured_s = {(row.model, row.backend): row.build_s for row in rows if row.build_s}
    instants: list[float] = []
    gpu, call = threading.Lock(), FakeWorker.call

    def slow_call(worker: Any, request: Any, timeout_s: float) -> Any:
        if isinstance(request, Export | Build):
            name = request.job.spec.name
            seconds = export_s = measured_s[name, "onnxruntime"]
            if isinstance(request, Build):
                seconds = measured_s.get((name, request.backend), _ASSUMED_S) - (export_s if request.export else 0)
            share = _SHARE_ON_THE_GPU if getattr(request, "gpu_lock", None) else 0
            instants.append(time.monotonic())
            time.sleep((1 - share) * seconds / _SPEED_UP)
            if share:
                with gpu:
                    time.sleep(share * seconds / _SPEED_UP)
            instants.append(time.monotonic())
        reply = call(worker, request, timeout_s)
        # A scripted worker gives every model the same hash, so that they would share their builds.
        return replace(reply, cache_digest=request.job.spec.name) if isinstance(request, LoadModel) else reply

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        fake = scripted(Path(folder), patch)
        fake.gpu = True
        card = mock.Mock(exclusive=False, free_mb=lambda: 80e3, taken_mb=lambda *_: 1e3, describe=lambda: None)
        patch.setattr(capabilities, "Gpu", lambda *_: card)
        patch.setattr(machine, "usable_threads", lambda: cores)
        patch.setattr(machine, "available_mb", lambda: 128e3)
        patch.setattr(FakeWorker, "call", slow_call)
        fake.script("inductor", info={"builds": True, "times_kernels": False, "libraries": [DYNAMO]})
        fake.script("tensorrt", info={"builds": True, "reads": "onnx"})
        for name in ("onnxruntime", "tvm"):
            fake.script(name, info={"times_kernels": False})
        run = fake.run(*backends, verb="check", models=catalog.SUITES["all"]).run
        assert {(row.status, row.cached) for row in run.rows} == {("ok", False)}
    return _SPEED_UP * (max(instants) - min(instants))


def builds(folder: Path, once: Once) -> Iterator[str]:
    measured = ("inductor", "onnxruntime", "tvm")
    for label, backends in {"without TensorRT": measured, "with TensorRT": (*measured, "tensorrt")}.items():
        one, many = (once(f"builds {label} on {cores}", partial(_builds_s, cores, backends)) for cores in (1, 16))
        yield f"The builds {label}: {one:.0f} s in turn, {many:.0f} s on 16 cores, {one / many:.1f} times sooner"
