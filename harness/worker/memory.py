"""What this process uses, read from counters so that nothing samples while a call is timed."""

import os
import re
from contextlib import suppress
from pathlib import Path

import psutil
import pynvml
import torch

_MB = 1e6


def resident_mb() -> float:
    return psutil.Process().memory_info().rss / _MB


def peak_mb() -> float:
    """The most that was ever resident. Outside Linux, only what is resident now."""
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024 / _MB
    return resident_mb()


def gpu_users() -> int:
    """The processes that compute on our GPU, this one included. 0 where the driver does not tell."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties().uuid}")
        return len(pynvml.nvmlDeviceGetComputeRunningProcesses(gpu))
    return 0


def gpu_mb() -> float | None:
    """By the driver's count, since torch counts only its own allocator. Unknown in most containers and on Windows."""
    with suppress(pynvml.NVMLError):
        pynvml.nvmlInit()
        for index in range(pynvml.nvmlDeviceGetCount()):
            for process in pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index)):
                if process.pid == os.getpid() and process.usedGpuMemory:
                    return float(process.usedGpuMemory / _MB)
    return None
