"""What else the machine did while we were timing: other programs, the hypervisor, quotas and heat."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from harness.runner.host import machine
from harness.runner.host.gpu import Gpu, GpuConditions
from harness.runner.processes.workers import Worker

_BUSY = 0.05  # of the threads' cores
_HEAVY = 0.25
_NOTABLE = 0.02  # of the time, stolen or throttled
_SHORTEST_S = 0.3  # CPU counters tick too coarsely to judge less
_COARSE_S = 0.04  # by which their ticks may put a reading off
_LOOK_S = 1.0


class Counters(NamedTuple):
    wall_s: float = 0.0
    others_s: float = 0.0  # that our CPUs spent on other programs
    stolen_s: float = 0.0
    throttled_s: float = 0.0
    overheats: float = 0.0
    ours_s: float = 0.0


def _read(workers: Sequence[Worker]) -> Counters:
    counters = psutil.cpu_times(percpu=True)
    usable = [counters[cpu] for cpu in machine.usable_cpus() if cpu < len(counters)]
    ours_s = time.process_time() + sum(worker.cpu_s() for worker in workers)
    return Counters(
        time.monotonic(),
        sum(cpu.user + cpu.nice + cpu.system for cpu in usable) - ours_s,
        sum(getattr(cpu, "steal", 0.0) for cpu in usable),
        machine.throttled_s(),
        machine.overheats(),
        ours_s,
    )


class Conditions:
    def __init__(self, threads: int, gpu: Gpu | None = None) -> None:
        self._threads = threads
        self.total = Counters()
        self.on_gpu = GpuConditions(gpu) if gpu else None

    @contextmanager
    def watching(self, workers: Sequence[Worker]) -> Iterator[None]:
        before = _read(workers)
        yield
        if all(psutil.pid_exists(worker.pid) for worker in workers):  # a dead worker's time would count as another's
            readings = zip(self.total, before, _read(workers), strict=True)
            self.total = Counters(*(total + end - start for total, start, end in readings))
        if self.on_gpu:
            self.on_gpu.count_others(workers)
            self.on_gpu.look_while_paused()

    def add(self, other: "Conditions") -> None:
        self.total = Counters(*map(sum, zip(self.total, other.total, strict=True)))
        if self.on_gpu and other.on_gpu:
            self.on_gpu.add(other.on_gpu)

    def _rate(self, seconds: float) -> float:
        return seconds / self.total.wall_s if self.total.wall_s >= _SHORTEST_S else 0.0

    def _share_taken(self) -> float:
        """Of the cores that our threads need. On a GPU those are the ones that they used, which is mostly one."""
        needed = max(round(self._rate(self.total.ours_s)), 1) if self.on_gpu else self._threads
        spare = max(len(machine.usable_cpus()) - needed, 0)
        return max(self._rate(self.total.others_s - _COARSE_S) - spare, 0.0) / needed

    def _share_stolen(self) -> float:
        return self._rate(self.total.stolen_s) / len(machine.usable_cpus())

    @property
    def heavy(self) -> bool:
        return self._share_taken() + self._share_stolen() > _HEAVY or bool(self.on_gpu and self.on_gpu.heavy)

    def warnings(self) -> Iterator[str]:
        effect = "so no speed-up is given" if self.heavy else "which widens the intervals and can favour some backends"
        if self._share_taken() > _BUSY:
            yield (
                f"the machine was busy: other programs took {self._rate(self.total.others_s):.2f} cores during "
                f"timing, {effect}; stop them, and run again."
            )
        if self._share_stolen() > _NOTABLE:
            yield (
                f"the host was busy: the hypervisor stole {self._share_stolen():.0%} of the CPU time, {effect}; "
                "use a machine with dedicated cores."
            )
        if (throttled := self._rate(self.total.throttled_s)) > _NOTABLE:
            yield (
                f"a CPU quota throttled the run for {throttled:.2f} s of every second; "
                "lower --threads, or raise the container's CPU limit."
            )
        if self.total.overheats > 0:
            yield f"the CPU was throttled for heat {self.total.overheats:.0f} times; cool it, or lower --threads."
        if self.on_gpu:
            yield from self.on_gpu.warnings()


def wait_for_quiet(threads: int, gpu: Gpu | None, workers: Sequence[Worker], patience_s: float) -> bool:
    """Whether the load stopped being heavy in that time."""
    for _ in range(int(patience_s / _LOOK_S)):
        now = Conditions(threads, gpu)
        with now.watching(workers):
            time.sleep(_LOOK_S)
        if not now.heavy:
            return True
    return False
