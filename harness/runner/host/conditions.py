"""Measure what disturbs the timing: other programs, the hypervisor, CPU quotas and thermal throttling."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import psutil

from harness.core.notes import BUSY_MACHINE, Note
from harness.runner.host import machine
from harness.runner.host.gpu import Gpu, GpuConditions
from harness.runner.processes.workers import Worker

_BUSY_SHARE = 0.05  # Warn if other programs take more than this fraction of the cores that our threads need.
_HEAVY_SHARE = 0.25  # Give no speed-up if other programs and the hypervisor together take more than this fraction.
_NOTABLE_SHARE = 0.02  # Warn if more than this fraction of the time is stolen or throttled.
_SHORTEST_S = 0.3  # The CPU counters are too coarse to judge a shorter period.
_COUNTER_ERROR_S = 0.04  # the error that the counters' coarse ticks can cause in a reading
_SAMPLE_S = 1.0  # the length of each measurement in `wait_for_quiet`


class Counters(NamedTuple):
    """A reading of the machine's cumulative counters, or the difference between two readings."""

    wall_s: float = 0.0
    others_s: float = 0.0  # time that the CPUs we may use spent on other programs
    stolen_s: float = 0.0  # time that the hypervisor withheld from those CPUs
    throttled_s: float = 0.0  # time for which a CPU quota stopped our control groups
    overheats: float = 0.0  # number of thermal throttling events
    ours_s: float = 0.0  # CPU time of this process and its workers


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
    """The load on the machine, summed over the periods in which `watching` was active."""

    def __init__(self, threads: int, gpu: Gpu | None = None) -> None:
        self._threads = threads
        self.total = Counters()
        self.on_gpu = GpuConditions(gpu) if gpu else None

    @contextmanager
    def watching(self, workers: Sequence[Worker]) -> Iterator[None]:
        """Add the load during the `with` block to the totals. The CPU time of these workers counts as ours."""
        before = _read(workers)
        yield
        # Skip the period if a worker died, because its CPU time would be attributed to other programs.
        if all(psutil.pid_exists(worker.pid) for worker in workers):
            readings = zip(self.total, before, _read(workers), strict=True)
            self.total = Counters(*(total + end - start for total, start, end in readings))
        if self.on_gpu:
            self.on_gpu.count_others(workers)
            self.on_gpu.measure_while_paused()

    def add(self, addition: "Conditions") -> None:
        self.total = Counters(*map(sum, zip(self.total, addition.total, strict=True)))
        if self.on_gpu and addition.on_gpu:
            self.on_gpu.add(addition.on_gpu)

    def _rate(self, seconds: float) -> float:
        """Return `seconds` divided by the time watched, or 0 if too little time was watched to judge."""
        return seconds / self.total.wall_s if self.total.wall_s >= _SHORTEST_S else 0.0

    def _share_taken(self) -> float:
        """Return the fraction of the cores that we need which other programs took, once the spare cores were full.

        A CPU run needs a core for each thread. A GPU run needs only as many cores as it used, which is usually one.
        """
        needed = max(round(self._rate(self.total.ours_s)), 1) if self.on_gpu else self._threads
        spare = max(len(machine.usable_cpus()) - needed, 0)
        return max(self._rate(self.total.others_s - _COUNTER_ERROR_S) - spare, 0.0) / needed

    def _share_stolen(self) -> float:
        return self._rate(self.total.stolen_s) / len(machine.usable_cpus())

    @property
    def heavy(self) -> bool:
        """Return whether the timing was disturbed so much that no speed-up should be given."""
        return self._share_taken() + self._share_stolen() > _HEAVY_SHARE or bool(self.on_gpu and self.on_gpu.heavy)

    def warnings(self) -> Iterator[str | Note]:
        effect = "so no speed-up is given" if self.heavy else "which widens the intervals and can favour some backends"
        if self._share_taken() > _BUSY_SHARE:
            yield Note(
                f"the machine was busy: other programs took {self._rate(self.total.others_s):.2f} cores during "
                f"timing, {effect}; stop them, and run again.",
                code=BUSY_MACHINE,
            )
        if self._share_stolen() > _NOTABLE_SHARE:
            yield (
                f"the host was busy: the hypervisor stole {self._share_stolen():.0%} of the CPU time, {effect}; "
                "use a machine with dedicated cores."
            )
        if (throttled := self._rate(self.total.throttled_s)) > _NOTABLE_SHARE:
            yield (
                f"a CPU quota throttled the run for {throttled:.2f} s of every second; "
                "lower --threads, or raise the container's CPU limit."
            )
        if self.total.overheats > 0:
            yield f"the CPU was throttled for heat {self.total.overheats:.0f} times; cool it, or lower --threads."
        if self.on_gpu:
            yield from self.on_gpu.warnings()


def wait_for_quiet(threads: int, gpu: Gpu | None, workers: Sequence[Worker], patience_s: float) -> bool:
    """Wait up to `patience_s` seconds for the load to stop being heavy, and return whether it did."""
    for _ in range(int(patience_s / _SAMPLE_S)):
        sample = Conditions(threads, gpu)
        with sample.watching(workers):
            time.sleep(_SAMPLE_S)
        if not sample.heavy:
            return True
    return False
