"""Take a turn in a round of timing. Backends and the control workload take their turns in the same way.

Linux tends to keep a thread on its CPU, and a CPU can be a third slower than its neighbour for several seconds. Each
turn therefore starts on the CPU where the previous turn ended, so that all backends run under the same conditions.
"""

import gc
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import psutil

from harness.core.clock import Clock


def current_cpu() -> int | None:
    """Return the CPU that the main thread is on, or None if this system cannot move a thread to a chosen CPU."""
    return psutil.Process().cpu_num() if hasattr(os, "sched_setaffinity") else None


def _node(cpu: int | None) -> list[str]:
    """Return the name of the CPU's NUMA node in a list, which is empty if the system reports no node."""
    return [path.name for path in Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")]


def _threads() -> set[int]:
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


@contextmanager
def held_on(cpu: int | None) -> Iterator[None]:
    """Pin the calling thread to this CPU within the block.

    Do nothing if the thread's runtime has pinned it elsewhere, or if the CPU is on another NUMA node, far from the
    thread's memory.
    """
    if cpu is None or cpu not in (allowed := os.sched_getaffinity(0)) or _node(cpu) != _node(current_cpu()):
        yield
        return
    existing_threads = _threads()
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        for thread in {0} | _threads() - existing_threads:  # 0 is this thread. New threads have inherited its pinning.
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, allowed)


Timed = TypeVar("Timed")


def take(warm: Callable[[], object], warm_s: float, timed: Iterable[Timed], cpu: int | None) -> list[Timed]:
    """Call `warm` for `warm_s` seconds, and then exhaust `timed`, which makes a call for each item that it yields.

    Garbage collection is off meanwhile. The warm-up is pinned to `cpu`, so the timed calls start there too, but they
    are free to move.
    """
    gc.disable()
    try:
        with held_on(cpu if warm_s else None):
            warm_until = Clock.seconds() + warm_s
            while Clock.seconds() < warm_until:
                warm()
        return list(timed)
    finally:
        gc.enable()
