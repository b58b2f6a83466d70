"""Describe this machine's hardware, and find the CPUs and memory that we may use. No host or user name is read."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from harness.core import digest
from harness.core.manifest import Machine

_CGROUPS = Path("/sys/fs/cgroup")


def usable_cpus() -> list[int]:
    """Return the numbers of the CPUs that this process may run on. macOS has no CPU affinity, so there all count."""
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _text(path: Path) -> str:
    """Return the file's text, or "" if the file cannot be read."""
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _groups() -> set[Path]:
    """Return the control groups of this process and all their ancestors, as relative paths."""
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in _text(Path("/proc/self/cgroup")).splitlines()}
    return {path for group in groups | {Path()} for path in (group, *group.parents)}


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of each of our control groups that has a quota, under cgroup v1 or v2."""
    for group in _groups():
        v1_folder = root / "cpu" / group
        for limit in (
            _text(root / group / "cpu.max"),
            f"{_text(v1_folder / 'cpu.cfs_quota_us')} {_text(v1_folder / 'cpu.cfs_period_us')}",
        ):
            if match := re.fullmatch(r"(\d+)\s+(\d+)\s*", limit):
                yield int(match[1]) / int(match[2])


def usable_threads(cgroups: Path = _CGROUPS) -> int:
    """Return how many threads can run at once. A CPU quota is rounded down, because threads beyond it get throttled."""
    return max(1, int(min([len(usable_cpus()), *_quotas(cgroups)])))


def throttled_s(cgroups: Path = _CGROUPS) -> float:
    """Return the total time for which CPU quotas have throttled our control groups."""
    units = {"usec": 1e-6, "time": 1e-9}  # seconds per unit; cgroup v2 has throttled_usec, and v1 has throttled_time
    counters = "".join(_text(root / group / "cpu.stat") for root in (cgroups, cgroups / "cpu") for group in _groups())
    return sum(int(count) * units[unit] for unit, count in re.findall(r"throttled_(usec|time) (\d+)", counters))


def available_mb(cgroups: Path = _CGROUPS) -> float:
    """Return the memory that can still be allocated, given the machine's RAM and each control group's limit."""
    headrooms = [psutil.virtual_memory().available]
    layouts = (
        (cgroups, "memory.max", "memory.current", ""),
        (cgroups / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for group in _groups():
        for root, limit_file, usage_file, prefix in layouts:
            limit, used = (_text(root / group / name).strip() for name in (limit_file, usage_file))
            if limit.isdigit() and used.isdigit():
                # The usage includes cached files. The kernel would evict them, so they count as available.
                cached = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", _text(root / group / "memory.stat"), re.M)
                headrooms.append(int(limit) - int(used) + sum(map(int, cached)))
    return min(headrooms) / 1e6


def overheats(cpus: Path = Path("/sys/devices/system/cpu")) -> int:
    """Return the number of thermal throttling events on our CPUs, or 0 if the kernel does not count them."""
    files = (cpus / f"cpu{cpu}/thermal_throttle/core_throttle_count" for cpu in usable_cpus())
    return sum(int(_text(file) or 0) for file in files)


def _cpu_field(pattern: str) -> str:
    """Return the value of the first field in /proc/cpuinfo whose name matches the pattern, or "" if none matches."""
    match = re.search(rf"^(?:{pattern})\s*:\s*(.*)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return match[1] if match else ""


def describe(gpu: str | None) -> Machine:
    """Return this machine's description for run.json. Machines with the same CPUs and GPU get the same name."""
    cpu = _cpu_field("model name") or platform.processor() or platform.machine()
    flags = _cpu_field("flags|Features").split()
    hardware: dict[str, Any] = {
        "cpu": cpu,
        "vector_extensions": sorted(flag for flag in flags if re.match("avx|amx|fma|asimd|sve", flag)),
        "cpus": len(usable_cpus()),
        "gpu": gpu,
        "architecture": platform.machine(),
    }
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)|@.*|processor|cpu", "", cpu.lower()))
    return Machine(
        name="-".join([*words, digest.of(hardware)[:6]]),
        cpu_features=digest.of(_cpu_field("model|CPU part"), sorted(flags)),
        memory_gb=round(psutil.virtual_memory().total / 1e9, 1),
        system=" ".join([platform.system(), *platform.libc_ver()]).strip(),
        python=platform.python_version(),
        **hardware,
    )
