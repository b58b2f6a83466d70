"""Test that a timed call includes all of the model's work. The tests count that work, and measure no time."""

import gc
import time
from collections.abc import Mapping

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map

from harness import Backend, Runnable, Workload
from harness.core.clock import Clock
from harness.core.notes import Note
from harness.worker import deferred_work
from tests.in_process import take_turn


class Sums(nn.Module):
    def forward(self, x):
        return (1.0 * x).cumsum(-1)


class Normalised(Sums):
    def forward(self, x):
        assert torch.allclose(x.sum(-1), torch.ones((), dtype=x.dtype))
        return super().forward(x)


def remembering(computed):
    def wrap(module):
        answers = {}

        def call(x):
            if (key := x.numpy().tobytes()) not in answers:
                answers[key] = module(x)
                computed.append(x.clone())
            return answers[key]

        return call

    return wrap


@pytest.mark.parametrize(
    "example",
    [
        torch.linspace(-1, 1, 40).view(4, 10),
        torch.zeros(4, 10),
        torch.tensor([[101, 7592, 2088, 2003, 102, 0, 0, 0, 0, 0]]),
        (torch.arange(3 * 64 * 64) * 7919 % 251).view(1, 3, 64, 64).to(torch.uint8),
        torch.arange(40).view(4, 10) % 3 == 0,
    ],
    ids=["floats", "blank", "tokens", "bytes", "mask"],
)
def test_no_timed_call_has_been_seen_before(backends_for, example):
    loaded = backends_for(Workload(module=Sums().eval(), inputs=(example,)))(remembering(computed := []))
    assert loaded.verify().verdict.status == "ok"
    computed.clear()
    take_turn(loaded, 30)
    assert len(computed) == 30
    assert loaded.recheck().fault is None
    if example.dtype == torch.long:  # The padding must stay the same, so that the amount of work does too.
        assert all((x == 0).equal(example == 0) for x in computed)


def test_a_model_that_takes_no_such_change_is_timed_on_its_verified_inputs_in_turn(backends_for):
    seen = []
    example = torch.eye(12, dtype=torch.long)[:4]
    loaded = backends_for(Workload(module=Normalised().eval(), inputs=(example.bool().float(),)))(
        lambda module: lambda x: seen.append(x.clone()) or module(x)
    )
    loaded.verify()
    seen.clear()
    take_turn(loaded, 10)
    assert not any(map(torch.equal, seen, seen[1:]))


class Lazy(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return func(*tree_map(lambda leaf: leaf.work() if isinstance(leaf, Lazy) else leaf, args), **kwargs or {})


def lazy_tensors(work):
    def wrap(module):
        def call(x):
            result = torch.empty(0).as_subclass(Lazy)
            result.work = lambda: work(module, x)
            return result

        return call

    return wrap


def lazy_runtime(work):
    class Late(Runnable, Backend):
        version = None

        def load(self, source, settings, folder):
            self.module = source.module
            return self

        def bind(self, inputs, kwargs):
            (self.x,) = inputs

        def __call__(self):
            pass

        def outputs(self):
            time.sleep(0.005)
            return work(self.module, self.x)

        def effective(self):
            return {}

        def note(self):
            return None

    return Late()


@pytest.mark.parametrize("backend", [lazy_tensors, lazy_runtime])
def test_deferred_work_is_done_once_and_timed(backends_for, monkeypatch, backend):
    done = []
    load_backend = backends_for(Workload(module=Sums().eval(), inputs=(torch.randn(4, 10),)))
    loaded = load_backend(backend(lambda module, x: done.append(1) or module(x)))
    verified = loaded.verify()
    assert (verified.verdict.status, verified.verdict.notes) == ("ok", [Note(deferred_work.NOTE)])
    assert not load_backend(lambda module: module).verify().timing.deferred
    monkeypatch.setattr(Clock, "ns", done.__len__)
    assert [duration for _, duration in take_turn(loaded, 3)] == [1, 1, 1]


class Named(nn.Module):
    def forward(self, x):
        return {"y": 2 * x}


def test_a_container_of_the_backends_own_is_read_on_the_clock(backends_for, monkeypatch):
    done = []

    class Lazily(Mapping):
        def __init__(self, x):
            self.x = x

        def __getitem__(self, key):
            return done.append(1) or 2 * self.x

        def __iter__(self):
            return iter(["y"])

        def __len__(self):
            return 1

    load_backend = backends_for(Workload(module=Named().eval(), inputs=(torch.randn(4, 10),)))
    loaded = load_backend(lambda module: Lazily)
    assert loaded.verify().timing.deferred
    only_in_timing = load_backend(lambda module: lambda x: module(x) if gc.isenabled() else Lazily(x))
    assert not only_in_timing.verify().timing.deferred
    with pytest.raises(RuntimeError, match="may defer its work"):
        take_turn(only_in_timing, 3, compared=[1])
    monkeypatch.setattr(Clock, "ns", done.__len__)
    assert [duration for _, duration in take_turn(loaded, 3)] == [1, 1, 1]


def test_a_backend_cannot_replace_the_clock(load_backend, monkeypatch):
    def stopping_time(module):
        for name in ("perf_counter_ns", "perf_counter"):
            monkeypatch.setattr(time, name, lambda: 0)
        return module

    loaded = load_backend(Sums().eval(), stopping_time)
    loaded.verify()
    assert all(started and duration for started, duration in take_turn(loaded, 3))


def test_timed_inputs_lie_far_apart_and_those_that_are_compared_are_new_too(load_backend):
    seen = []
    loaded = load_backend(Sums().eval(), lambda module: lambda x: seen.append(x.clone()) or module(x))
    loaded.verify()
    example, verified = seen[0], len(seen)
    take_turn(loaded, 10, compared=[0, 4])
    timed = seen[verified:]
    assert min((x - example).norm() / example.norm() for x in timed) > 1
    assert not any(x.equal(earlier) for x in timed for earlier in seen[:verified])
    rechecked = loaded.recheck()
    assert (rechecked.fault, rechecked.calls_compared) == (None, 2)


@pytest.fixture
def on_lengths(backends_for, tmp_path):
    (folder := tmp_path / "data").mkdir()
    for length in (30, 9, 12, 21, 40):
        np.save(folder / f"{length}.npy", np.random.default_rng(length).normal(size=(length, 10)).astype("float32"))
    workload = Workload(module=Sums().eval(), inputs=(torch.randn(1, 16, 10),), axes={"x": ("batch", "length")})
    return backends_for(workload, data=str(folder))


def test_the_users_examples_are_timed_at_their_own_lengths(on_lengths):
    seen = []
    loaded = on_lengths(lambda module: lambda x: seen.append(x.clone()) or module(x))
    assert loaded.verify().mix == [1] * 5
    take_turn(loaded, 3, compared=[2], batches=[4, 0, 3])
    assert [x.shape[1] for x in seen[-3:]] == [40, 9, 30]
    assert np.array_equal(seen[-1][0], np.random.default_rng(30).normal(size=(30, 10)).astype("float32"))
    assert loaded.recheck().fault is None


def test_a_length_has_the_same_address_each_time_as_a_cuda_graph_needs(on_lengths):
    seen = []
    loaded = on_lengths(lambda module: lambda x: seen.append(x) or module(x))
    loaded.verify()
    seen.clear()
    take_turn(loaded, 6, batches=[0, 4, 1, 0, 4, 1])
    assert len({(x.shape, x.data_ptr()) for x in seen}) == 3


def test_a_backend_that_remembers_answers_is_found_out(on_lengths, monkeypatch):
    computed = []
    monkeypatch.setattr(Clock, "ns", computed.__len__)
    assert on_lengths(remembering(computed)).verify().remembers
    assert not on_lengths(lambda module: lambda x: computed.append(x) or module(x)).verify().remembers
