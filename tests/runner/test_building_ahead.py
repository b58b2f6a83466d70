"""Builds of several models run side by side, and a `check` does not repeat what has not changed."""

import fcntl
import threading
from collections import Counter

import pytest
import torch

from harness.core.protocol import DYNAMO, Build
from harness.runner.host import machine
from harness.worker import gpu_turns


@pytest.fixture
def builds(fake, monkeypatch):
    """Record the builds that are under way as each build starts. Each waits a moment for others to join it."""
    monkeypatch.setattr(machine, "usable_threads", lambda: 16)
    monkeypatch.setattr(machine, "available_mb", lambda: 128e3)
    under_way, seen, start = [], [], fake.start

    def watched(*arguments, **keywords):
        worker = start(*arguments, **keywords)
        call = worker.call

        def slow_call(request, timeout_s):
            if isinstance(request, Build):
                under_way.append(request)
                seen.append(list(under_way))
                threading.Event().wait(0.3 if request.backend != "tensorrt" else 0.02)
                under_way.remove(request)
            return call(request, timeout_s)

        worker.call = slow_call
        return worker

    monkeypatch.setattr(fake, "start", watched)
    return seen


def test_all_precisions_build_at_once_on_a_gpu_except_what_times_kernels(fake, builds, nvml):
    fake.gpu = True
    fake.script("inductor", info={"builds": True, "times_kernels": False, "libraries": [DYNAMO]})
    fake.script("tvm", info={"times_kernels": False})
    fake.script("tensorrt", info={"builds": True, "reads": "onnx"})
    rows = fake.run("inductor", "tvm", "tensorrt", verb="check").run.rows
    assert {(row.status, row.cached) for row in rows} == {("ok", False)}
    counts = [Counter(request.backend for request in requests) for requests in builds]
    most = {name: max(count[name] for count in counts) for name in ("inductor", "tvm", "tensorrt")}
    assert (most, len(builds)) == ({"inductor": 3, "tvm": 3, "tensorrt": 1}, 9)
    assert not any(count["inductor"] and count["tensorrt"] for count in counts)
    assert {backend for backend, request in fake.sent(Build) if request.gpu_lock} == {"inductor"}


@pytest.mark.parametrize(("flags", "at_once"), [({}, 3), ({"cache_limit": "0.03kB"}, 1)])
def test_models_build_at_once_as_far_as_the_cache_holds_them(fake, builds, flags, at_once):
    fake.script("tvm", info={"times_kernels": False})
    fake.run("tvm", verb="check", batch="1,2,3", **flags)
    assert (max(map(len, builds)), len(builds)) == (at_once, 3)


def test_a_build_gives_up_the_gpu_only_while_it_compiles_without_timing_kernels(tmp_path, monkeypatch):
    from torch._inductor.runtime.benchmarking import benchmarker

    def is_held(*_):
        with (tmp_path / "lock").open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def compiler(graph, example):
        held.update(compiling=is_held(), timing=benchmarker.benchmark_gpu())
        return lambda *inputs: (held.update(running=is_held()), graph(*inputs))[1]

    held = {}
    monkeypatch.setattr(benchmarker, "benchmark_gpu", is_held)
    with gpu_turns.taken(tmp_path / "lock"):
        torch.compile(lambda x: x + 1, backend=compiler)(torch.ones(2))
    assert (held, is_held()) == ({"compiling": False, "timing": True, "running": True}, False)
