"""How much of the CPU other programs took while we were timing."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil

from harness.runner import machine
from harness.runner.workers import Worker

_HEAVY = 0.25  # of the threads' cores
_SHORTEST_S = 1.0  # CPU counters tick too coarsely to judge less


def _others_s(workers: Sequence[Worker]) -> float:
    """Time that our CPUs spent on anything but us, including what a hypervisor took."""
    counters = psutil.cpu_times(percpu=True)
    usable = [counters[cpu] for cpu in machine.usable_cpus() if cpu < len(counters)]
    busy = sum(cpu.user + cpu.nice + cpu.system + getattr(cpu, "steal", 0.0) for cpu in usable)
    return float(busy - time.process_time() - sum(worker.cpu_s() for worker in workers))


class Neighbours:
    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._wall_s = self._others_s = 0.0

    @contextmanager
    def watching(self, workers: Sequence[Worker]) -> Iterator[None]:
        started, before = time.monotonic(), _others_s(workers)
        yield
        if all(psutil.pid_exists(worker.pid) for worker in workers):  # a dead worker's time would count as another's
            self._wall_s += time.monotonic() - started
            self._others_s += _others_s(workers) - before

    @property
    def cores_taken(self) -> float:
        return self._others_s / self._wall_s if self._wall_s >= _SHORTEST_S else 0.0

    @property
    def heavy(self) -> bool:
        spare = max(len(machine.usable_cpus()) - self._threads, 0)
        return self.cores_taken - spare > _HEAVY * self._threads
