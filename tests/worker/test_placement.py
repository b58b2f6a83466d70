import os
import threading

import pytest

from harness.worker import turns

ALLOWED = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set()
pytestmark = pytest.mark.skipif(len(ALLOWED) < 2, reason="needs two CPUs to move between")


class Witness:
    def __init__(self):
        self.seen = []

    def __call__(self):
        self.seen.append((turns.current_cpu(), os.sched_getaffinity(0)))


@pytest.fixture(autouse=True)
def one_memory_node(monkeypatch):
    monkeypatch.setattr(turns, "_node", lambda cpu: ["node0"])


@pytest.mark.parametrize("cpu", sorted(ALLOWED)[:2])
def test_a_turn_warms_up_on_the_given_cpu_and_is_timed_unpinned(cpu):
    witness = Witness()
    turns.take(witness, 0.1, (witness() for _ in range(3)), cpu)
    warm, timed = witness.seen[:-3], witness.seen[-3:]
    assert warm and all(seen == (cpu, {cpu}) for seen in warm)
    assert [allowed for _, allowed in timed] == [ALLOWED] * 3


def test_a_thread_that_starts_meanwhile_is_unpinned_too():
    done = threading.Event()
    with turns.held_on(min(ALLOWED)):
        (thread := threading.Thread(target=done.wait)).start()
    allowed = os.sched_getaffinity(thread.native_id)
    done.set()
    assert allowed == ALLOWED


def test_a_runtime_that_pins_its_thread_keeps_its_choice():
    os.sched_setaffinity(0, pinned := {max(ALLOWED)})
    try:
        with turns.held_on(min(ALLOWED)):
            assert os.sched_getaffinity(0) == pinned
        assert os.sched_getaffinity(0) == pinned
    finally:
        os.sched_setaffinity(0, ALLOWED)


def test_no_thread_is_moved_away_from_its_memory(monkeypatch):
    near, far = sorted(ALLOWED)[:2]
    monkeypatch.setattr(turns, "current_cpu", lambda: near)
    monkeypatch.setattr(turns, "_node", lambda cpu: [f"node{cpu}"])
    with turns.held_on(far):
        assert os.sched_getaffinity(0) == ALLOWED
