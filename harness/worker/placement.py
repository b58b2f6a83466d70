"""Which CPU makes the calls. Linux keeps a thread where it is, and one CPU can be a third slower than its neighbour for
seconds on end, so contestants that sit on different CPUs do not meet the same machine.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil


def current() -> int | None:
    """The CPU of the main thread, where it can be moved."""
    return psutil.Process().cpu_num() if hasattr(os, "sched_setaffinity") else None


def _node(cpu: int | None) -> list[str]:
    return [path.name for path in Path(f"/sys/devices/system/cpu/cpu{cpu}").glob("node*")]


def _threads() -> set[int]:
    return {int(path.name) for path in Path("/proc/self/task").iterdir()}


@contextmanager
def held_on(cpu: int | None) -> Iterator[None]:
    """Keep the calling thread on this CPU, unless its runtime has pinned it elsewhere or its memory is far away."""
    if cpu is None or cpu not in (allowed := os.sched_getaffinity(0)) or _node(cpu) != _node(current()):
        yield
        return
    older = _threads()
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        for thread in {0} | _threads() - older:  # a new thread inherits the restriction
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, allowed)
