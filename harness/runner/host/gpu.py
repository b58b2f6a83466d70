"""Read the GPU's settings, memory and load from the NVIDIA driver.

The readings come from NVML, which needs no CUDA context. NVML withholds many values in a container, under MIG or on
WSL, so any reading may be None.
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
# A healthy card under load reaches its power limit: an H100 ran at 75% of its clock in a loop of matrix products.
# So the power limit counts as a fault only if the clock has collapsed.
_POWER_CAP = "its power limit"
_COLLAPSED = "a collapsed clock"
_COLLAPSED_CLOCK = 0.5  # A clock has collapsed below this fraction of the speed that the card is specified to hold.
_THROTTLES = {
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "its power supply",
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "a hardware slowdown",
    pynvml.nvmlClocksThrottleReasonSwPowerCap: _POWER_CAP,  # last, since it often accompanies another cause
}
_COMPUTE_MODES = {
    pynvml.NVML_COMPUTEMODE_DEFAULT: "default",
    pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS: "exclusive process",
    pynvml.NVML_COMPUTEMODE_PROHIBITED: "prohibited",
}


def _ask(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call an NVML function, and return its result, or None if the call fails."""
    try:
        return function(*arguments)
    except pynvml.NVMLError:
        return None


def count() -> int:
    """Return the number of GPUs in the machine, whether or not PyTorch can use them."""
    _ask(pynvml.nvmlInit)
    return int(_ask(pynvml.nvmlDeviceGetCount) or 0)


class Gpu:
    """A whole card or a MIG instance, identified by the UUID that CUDA reports.

    Memory, utilisation and processes are read from this device. Clocks and settings are read from the physical card,
    which for a MIG instance is the parent card.
    """

    def __init__(self, uuid: str, total_mb: float) -> None:
        _ask(pynvml.nvmlInit)
        self._total_mb = total_mb
        self._device = _ask(pynvml.nvmlDeviceGetHandleByUUID, f"GPU-{uuid}")
        self._card = self._device
        self._mig = False
        if self._device is None and (instance := _ask(pynvml.nvmlDeviceGetHandleByUUID, f"MIG-{uuid}")) is not None:
            self._device = instance
            self._mig = True
            self._card = _ask(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, instance)
        mode = self._of_card(pynvml.nvmlDeviceGetComputeMode)
        self.exclusive = mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS  # only one process may have a context
        self._mode = _COMPUTE_MODES.get(mode)

    def _of_card(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return None if self._card is None else _ask(function, self._card, *arguments)

    def _of_device(self, function: Callable[..., Any]) -> Any:
        return None if self._device is None else _ask(function, self._device)

    def describe(self) -> GpuSettings:
        """Return the GPU's settings for run.json. The UUID is left out, because it would identify the machine."""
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
        """Return the current clock speeds of the multiprocessors and of the memory."""
        clock_types = pynvml.NVML_CLOCK_SM, pynvml.NVML_CLOCK_MEM
        sm, memory = (self._of_card(pynvml.nvmlDeviceGetClockInfo, clock_type) for clock_type in clock_types)
        return (sm, memory) if sm and memory else None

    def throttle(self) -> str | None:
        """Return the cause of the current throttling, or None. Idleness and the user's clock settings do not count."""
        reasons = self._of_card(pynvml.nvmlDeviceGetCurrentClocksThrottleReasons) or 0
        cause = next((name for mask, name in _THROTTLES.items() if reasons & mask), None)
        return _COLLAPSED if cause == _POWER_CAP and self._clock_has_collapsed() else cause

    def _clock_has_collapsed(self) -> bool:
        rated_mhz = self._of_card(pynvml.nvmlDeviceGetDefaultApplicationsClock, pynvml.NVML_CLOCK_SM)
        rated_mhz = rated_mhz or self._of_card(pynvml.nvmlDeviceGetMaxClockInfo, pynvml.NVML_CLOCK_SM)
        clocks = self.clocks_mhz()
        return bool(rated_mhz and clocks and clocks[0] < _COLLAPSED_CLOCK * rated_mhz)

    def utilisation(self) -> float:
        """Return the fraction of the driver's latest sample period in which a kernel was running."""
        rates = self._of_device(pynvml.nvmlDeviceGetUtilizationRates)
        return float(rates.gpu / 100) if rates else 0.0

    def free_mb(self) -> float:
        memory = self._of_device(pynvml.nvmlDeviceGetMemoryInfo)
        return float(memory.free / _MB) if memory else self._total_mb

    def processes(self) -> list[tuple[int, float | None]]:
        """Return the id and the GPU memory in megabytes of each process that has a context on this GPU.

        In a container, the ids may be the host's process ids.
        """
        processes = self._of_device(pynvml.nvmlDeviceGetComputeRunningProcesses) or ()
        return [(process.pid, process.usedGpuMemory and process.usedGpuMemory / _MB) for process in processes]

    def taken_mb(self, pid: int, free_before_mb: float) -> float | None:
        """Return the GPU memory that a process holds, or None if it is unknown.

        If the driver has no figure for the process, use the drop from `free_before_mb`, the free memory at its start.
        """
        return dict(self.processes()).get(pid) or max(free_before_mb - self.free_mb(), 0.0) or None


_THROTTLED = 0.1  # Throttling counts above this fraction of the turns. Fewer throttled turns hardly move a median.
_BUSY = 0.1  # The GPU counts as busy from this utilisation on. A desktop's display uses less.
_SETTLE_S = 2.0  # the longest wait for the utilisation to fall; the driver averages it over a second at most
_POLL_S = 0.05


def _has_context() -> bool:
    """Return whether this process has a CUDA context, as it does if a program uses the GPU before `harness.run`."""
    return "torch" in sys.modules and bool(sys.modules["torch"].cuda.is_initialized())


class GpuConditions:
    """A record of the GPU's clocks, its throttling and its use by other programs during timing."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self.clocks: list[tuple[int, int]] = []
        self.throttles: Counter[str | None] = Counter()  # the number of turns by cause; None is unthrottled
        self.others = 0  # the largest number of other processes that were on the GPU at once
        self.others_busy = 0.0  # the highest utilisation while our workers were paused

    def after_turn(self) -> None:
        """Record the clocks and any throttling at the end of a turn."""
        self.throttles[self._gpu.throttle()] += 1
        self.clocks += filter(None, [self._gpu.clocks_mhz()])

    def count_others(self, workers: Sequence[Worker]) -> None:
        """Record how many processes use the GPU, apart from this process and these workers."""
        pids = [pid for pid, _ in self._gpu.processes()]
        ours = {os.getpid(), *(pid for worker in workers for pid in worker.pids())}
        others = sum(pid not in ours for pid in pids)
        if others == len(pids):  # In a container NVML lists the host's ids, so subtract the number of our processes.
            others -= len(workers) + _has_context()
        self.others = max(self.others, others)

    def measure_while_paused(self) -> None:
        """Record the utilisation if the GPU stays busy while our workers are paused.

        This detects other programs even in a container, where NVML may list no processes at all.
        """
        for _ in range(int(_SETTLE_S / _POLL_S)):
            if (busy := self._gpu.utilisation()) < _BUSY:
                return
            time.sleep(_POLL_S)
        self.others_busy = max(self.others_busy, busy)

    def add(self, addition: "GpuConditions") -> None:
        self.clocks += addition.clocks
        self.throttles += addition.throttles
        self.others = max(self.others, addition.others)
        self.others_busy = max(self.others_busy, addition.others_busy)

    def _throttled(self) -> dict[str, float]:
        """Return the fraction of the turns that were throttled, by cause."""
        return {cause: count / self.throttles.total() for cause, count in self.throttles.most_common() if cause}

    def _faults(self) -> dict[str, float]:
        """Return the same as `_throttled`, without the power limit, which a healthy card reaches too."""
        return {cause: share for cause, share in self._throttled().items() if cause != _POWER_CAP}

    @property
    def heavy(self) -> bool:
        """Return whether other programs or throttling disturbed the GPU so much that no speed-up should be given."""
        return bool(self.others or self.others_busy) or sum(self._faults().values()) > _THROTTLED

    def describe(self) -> GpuReadings:
        sm = [clocks[0] for clocks in self.clocks]
        memory = [clocks[1] for clocks in self.clocks]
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
            yield f"other processes were using the GPU (up to {self.others} at a time), {remedy}"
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
