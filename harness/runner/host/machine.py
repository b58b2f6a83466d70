"""What this machine is, and how much of it we may use. Nothing here names its host or user."""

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
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _groups() -> set[Path]:
    """The control groups that this process is in, with those above them."""
    own = {Path(line.split(":", 2)[2].lstrip("/")) for line in _text(Path("/proc/self/cgroup")).splitlines()}
    return {path for group in own | {Path()} for path in (group, *group.parents)}


def _quotas(root: Path) -> Iterator[float]:
    """The CPU limit of each control group, version 1 or 2."""
    for group in _groups():
        old = root / "cpu" / group
        for limit in (
            _text(root / group / "cpu.max"),
            f"{_text(old / 'cpu.cfs_quota_us')} {_text(old / 'cpu.cfs_period_us')}",
        ):
            if found := re.fullmatch(r"(\d+)\s+(\d+)\s*", limit):
                yield int(found[1]) / int(found[2])


def usable_threads(cgroups: Path = _CGROUPS) -> int:
    """Rounded down, since threads beyond a quota get throttled."""
    return max(1, int(min([len(usable_cpus()), *_quotas(cgroups)])))


def throttled_s(cgroups: Path = _CGROUPS) -> float:
    """How long quotas have held our control groups back, so far."""
    units = {"usec": 1e-6, "time": 1e-9}  # version 2, and version 1
    counters = "".join(_text(root / group / "cpu.stat") for root in (cgroups, cgroups / "cpu") for group in _groups())
    return sum(int(count) * units[unit] for unit, count in re.findall(r"throttled_(usec|time) (\d+)", counters))


def available_mb(cgroups: Path = _CGROUPS) -> float:
    """The memory that could still be had, on the machine and within each control group's limit."""
    limits = [psutil.virtual_memory().available]
    kinds = (
        (cgroups, "memory.max", "memory.current", ""),
        (cgroups / "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
    )
    for group in _groups():
        for root, limit, usage, prefix in kinds:
            most, used = (_text(root / group / name).strip() for name in (limit, usage))
            if most.isdigit() and used.isdigit():  # the usage counts files that the kernel would drop
                files = re.findall(rf"^{prefix}(?:in)?active_file (\d+)", _text(root / group / "memory.stat"), re.M)
                limits.append(int(most) - int(used) + sum(map(int, files)))
    return min(limits) / 1e6


def overheats(cpus: Path = Path("/sys/devices/system/cpu")) -> int:
    """How often our CPUs have been slowed for heat, where the kernel counts that."""
    files = (cpus / f"cpu{cpu}/thermal_throttle/core_throttle_count" for cpu in usable_cpus())
    return sum(int(_text(file) or 0) for file in files)


def _cpu_field(pattern: str) -> str:
    found = re.search(rf"^(?:{pattern})\s*:\s*(.*)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else ""


def describe(gpu: str | None) -> Machine:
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
