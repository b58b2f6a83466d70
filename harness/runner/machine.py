"""What this machine is, and how much of it we may use. Nothing here names its host or user."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from harness.core import digest


def usable_cpus() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _text(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(errors="replace")
    return ""


def _quotas(root: Path, membership: str) -> Iterator[float]:
    """The CPU limit of each control group, version 1 or 2, that this process is in."""
    groups = {Path(line.split(":", 2)[2].lstrip("/")) for line in membership.splitlines()} | {Path()}
    for group in {path for own in groups for path in (own, *own.parents)}:
        old = root / "cpu" / group
        for limit in (
            _text(root / group / "cpu.max"),
            f"{_text(old / 'cpu.cfs_quota_us')} {_text(old / 'cpu.cfs_period_us')}",
        ):
            if found := re.fullmatch(r"(\d+)\s+(\d+)\s*", limit):
                yield int(found[1]) / int(found[2])


def thread_budget(cgroups: Path = Path("/sys/fs/cgroup")) -> int:
    """Rounded down, since threads beyond a quota get throttled."""
    return max(1, int(min([len(usable_cpus()), *_quotas(cgroups, _text(Path("/proc/self/cgroup")))])))


def _cpu_field(pattern: str) -> str:
    found = re.search(rf"^(?:{pattern})\s*:\s*(.*)$", _text(Path("/proc/cpuinfo")), re.MULTILINE)
    return found[1] if found else ""


def describe(gpu: str | None) -> dict[str, Any]:
    cpu = _cpu_field("model name") or platform.processor() or platform.machine()
    flags = _cpu_field("flags|Features").split()
    hardware = {
        "cpu": cpu,
        "vector_extensions": sorted(flag for flag in flags if re.match("avx|amx|fma|asimd|sve", flag)),
        "cpus": len(usable_cpus()),
        "gpu": gpu,
        "architecture": platform.machine(),
    }
    words = re.findall(r"[a-z0-9]+", re.sub(r"\(\w+\)|@.*|processor|cpu", "", cpu.lower()))
    return {
        "name": "-".join([*words, digest.of(hardware)[:6]]),
        **hardware,
        "cpu_features": digest.of(_cpu_field("model|CPU part"), sorted(flags)),
        "memory_gb": round(psutil.virtual_memory().total / 1e9, 1),
        "system": " ".join([platform.system(), *platform.libc_ver()]).strip(),
        "python": platform.python_version(),
    }


def packages() -> dict[str, str]:
    # Reversed, so that of two copies on the path the one that gets imported wins.
    found = reversed([package.metadata for package in metadata.distributions()])
    return dict(sorted({entry["Name"].lower(): entry["Version"] for entry in found if "Name" in entry}.items()))
