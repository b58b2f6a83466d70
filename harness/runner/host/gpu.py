"""What the driver tells of the GPU: its settings, its memory, and what else it does while we are timing.

It is read through NVML, which needs no CUDA context. Much is unknown in a container, under MIG or on WSL, so any answer
may be None.
"""

import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pynvml

from harness.core.manifest import GpuReadings, GpuSettings
from harness.runner.processes.workers import Worker

_MB = 1e6
# A healthy card under load sits at its power limit: an H100 ran at 75% of its clock in a plain loop of products.
_POWER_CAP, _COLLAPSED = "its power limit", "a collapsed clock"
_COLLAPSED_CLOCK = 0.5  # of the clock that the card is specified to hold
_THROTTLES = {
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "its power supply",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "a hardware slowdown",
    pynvml.nvmlClocksThrottleReasonSwPowerCap: _POWER_CAP,  # last, since it often comes with one of the others
}
_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive process",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def count() -> int:
    """The machine's GPUs, whether or not PyTorch can use them."""
    _ask(pynvml.nvmlInit)
    return int(_ask(pynvml.nvmlDeviceGetCount) or 0)


class Gpu:
    """A card, or a MIG instance of one, by the UUID that CUDA gives it."""

    def __init__(self, uuid: str, total_mb: float) -> None:
        _ask(pynvml.nvmlInit)
        self._total_mb = total_mb
        self._own = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        self._card, self._mig = self._own, False
        if self._own is None and (instance := _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")) is not None:
            self._own, self._mig = instance, True
            self._card = _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, instance)
        mode = self._of_card(pynvml.nvmlDeviceGetComputeMode)
        self.exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS  # only one process may have a context
        self._mode = _COMPUTE_MODES.get(mode)

    def _of_card(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._card is None else _ask(function, self._card, *arguments)

    def _of_own(self, function: Callable[..., Any]) -> Any:
        return None if self._own is None else _ask(function, self._own)

    def describe(self) -> GpuSettings:
        """Its settings, for run.json. The UUID stays out, since it names one machine."""
        milliwatts = self._of_card(pynvml.nvmlDeviceGetEnforcedPowerLimit)
        return GpuSettings(
            driver=_ask(pynvml.nvmlSystemGetDriverVersion),
            max_sm_mhz=self._of_card(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM),
            max_memory_mhz=self._of_card(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_MEM),
            power_limit_w=round(milliwatts / 1e3) if milliwatts else None,
            mig=self._mig,
            compute_mode=self._mode,
        )

    def clocks_mhz(self) -> tuple[int, int] | None:
        """Of its multiprocessors and its memory, now."""
        kinds = pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM
        sm, memory = (self._of_card(pynvml.nvmlDeviceGetClockInfo, kind) for kind in kinds)
        return (sm, memory) if sm and memory else None

    def throttle(self) -> str | None:
        """What holds its clocks down now, other than idleness or a setting."""
        reasons = self._of_card(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        cause = next((name for mask, name in _THROTTLES.items() if reasons & mask), None)
        return _COLLAPSED if cause == _POWER_CAP and self._clock_has_collapsed() else cause

    def _clock_has_collapsed(self) -> bool:
        usual = self._of_card(pynvml.nvmlDeviceGetDefaultApplicationsClock, pynvml.NVML_CLOCK_SM)
        usual = usual or self._of_card(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM)
        clocks = self.clocks_mhz()
        return bool(usual and clocks and clocks[0] < _COLLAPSED_CLOCK * usual)

    def utilisation(self) -> float:
        """The share of the last moments in which a kernel ran."""
        rates = self._of_own(pynvml.nvmlDeviceGetUtilizationRates)
        return float(rates.gpu / 100) if rates else 0.0

    def free_mb(self) -> float:
        memory = self._of_own(pynvml.nvmlDeviceGetMemoryInfo)
        return float(memory.free / _MB) if memory else self._total_mb

    def processes(self) -> list[tuple[int, float | None]]:
        """The id and the megabytes of each that has a context on it. In a container the ids may be the host's."""
        found = self._of_own(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
        return [(one.pid, one.usedGpuMemory and one.usedGpuMemory / _MB) for one in found]

    def taken_mb(self, pid: int, free_before_mb: float) -> float | None:
        """By a process that started since that much was free, if the driver does not give its own figure."""
        return dict(self.processes()).get(pid) or max(free_before_mb - self.free_mb(), 0.0) or None


_THROTTLED = 0.1  # of the turns; fewer hardly move a median
_BUSY = 0.1  # of the time; a desktop's display takes less
_SETTLE_S, _POLL_S = 2.0, 0.05  # the driver averages its utilisation over a second at most


def _has_context() -> bool:
    """This process has one if it called `harness.run` after using the GPU."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


class GpuConditions:
    """The GPU's clocks, throttling and other users, during timing."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.clocks: list[tuple[int, int]] = []
        self.throttles: Counter[str | None] = Counter()  # by cause, in turns
        self.others = 0
        self.others_busy = 0.0

    def after_turn(self) -> None:
        self.throttles[self._gpu.throttle()] += 1
        self.clocks += filter(None, [self._gpu.clocks_mhz()])

    def count_others(self, workers: Sequence[Worker]) -> None:
        pids = [pid for pid, _ in self._gpu.processes()]
        ours = {os.getpid(), *(pid for worker in workers for pid in worker.pids())}
        others = sum(pid not in ours for pid in pids)
        if others == len(pids):  # in a container the ids are not ours, so only their number tells
            others -= len(workers) + _has_context()
        self.others = max(self.others, others)

    def look_while_paused(self) -> None:
        """A container may be shown no process at all, but a GPU that stays busy without us has another user."""
        for _ in range(int(_SETTLE_S / _POLL_S)):
            if (busy := self._gpu.utilisation()) < _BUSY:
                return
            time.sleep(_POLL_S)
        self.others_busy = max(self.others_busy, busy)

    def add(self, other: "GpuConditions") -> None:
        self.clocks += other.clocks
        self.throttles += other.throttles
        self.others, self.others_busy = max(self.others, other.others), max(self.others_busy, other.others_busy)

    def _throttled(self) -> dict[str, float]:
        """The share of the turns that each cause held back."""
        return {cause: count / self.throttles.total() for cause, count in self.throttles.most_common() if cause}

    def _faults(self) -> dict[str, float]:
        """Return the shares of the causes that a healthy card does not have."""
        return {cause: share for cause, share in self._throttled().items() if cause != _POWER_CAP}

    @property
    def heavy(self) -> bool:
        return bool(self.others or self.others_busy) or sum(self._faults().values()) > _THROTTLED

    def describe(self) -> GpuReadings:
        sm, memory = [clocks[0] for clocks in self.clocks], [clocks[1] for clocks in self.clocks]
        return GpuReadings(
            sm_mhz=[min(sm), max(sm)] if sm else None,
            memory_mhz=[min(memory), max(memory)] if memory else None,
            throttled={cause: round(share, 3) for cause, share in self._throttled().items()},
            other_processes=self.others,
            others_utilisation=self.others_busy,
        )

    def warnings(self) -> Iterator[str]:
        remedy = "so no speed-up is given; stop them, or choose an idle GPU with --device cuda:N."
        if self.others:
            yield f"other processes were using the GPU, {self.others} at most, {remedy}"
        elif self.others_busy:
            yield f"other programs kept the GPU {self.others_busy:.0%} busy, {remedy}"
        if (share := sum((throttled := self._faults()).values())) > _THROTTLED:
            yield (
                f"the GPU was throttled by {' and '.join(throttled)} in {share:.0%} of the turns, so no speed-up is "
                "given; cool it, or lock its clock at a speed that it can hold (nvidia-smi --lock-gpu-clocks)."
            )
        if (share := self._throttled().get(_POWER_CAP, 0.0)) > _THROTTLED:
            yield (
                f"the GPU was at its power limit in {share:.0%} of the turns, which is normal under load. Turns are "
                "short, so a program that keeps the GPU busy may be slower than these times."
            )
