"""Run a command, and measure its wall time and its largest process."""

import json
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

TORCHDERBY = (sys.executable, "-m", "harness")
_LOOK_S = 0.05


def _watch(pid: int, peaks_mb: list[float], done: threading.Event) -> None:
    """Linux keeps each process's own peak, so only one that comes just before a process ends can be missed."""
    while not done.wait(_LOOK_S):
        with suppress(psutil.Error):
            for process in (root := psutil.Process(pid), *root.children(recursive=True)):
                with suppress(OSError):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks_mb += [int(peak) * 1024 / 1e6 for peak in re.findall(r"VmHWM:\s+(\d+)", status)]


def measure(
    command: Sequence[Any], folder: Path, memory: bool = False, statuses: Sequence[int] = (0,)
) -> dict[str, Any]:
    """Seconds; with `memory`, the largest process in MB; and with --json, the rows. Caches start empty in `folder`."""
    (temporary := folder / "tmp").mkdir(parents=True, exist_ok=True)
    private = {"TMPDIR": str(temporary), "XDG_CACHE_HOME": str(folder / "cache"), "ORT_DISABLE_TELEMETRY": "1"}
    peaks_mb, done, started = [0.0], threading.Event(), time.monotonic()
    with (folder / "log.txt").open("a") as log:
        words, variables = list(map(str, command)), os.environ | private
        with subprocess.Popen(words, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=log) as process:
            if memory:
                threading.Thread(target=_watch, args=(process.pid, peaks_mb, done)).start()
            output = process.communicate()[0]
            done.set()
    if process.returncode not in statuses:
        raise RuntimeError(f"{' '.join(words)} exited with {process.returncode}; see {folder / 'log.txt'}")
    rows = json.loads(output)["results"] if "--json" in words else []
    return {"s": time.monotonic() - started, "peak_mb": max(peaks_mb), "rows": rows}


def half_widths(run: dict[str, Any]) -> list[float]:
    return [row["speedup_high"] / row["speedup"] - 1 for row in run["rows"] if row["speedup"] not in (None, 1)]


def model_file(path: Path, module: str, shape: Sequence[int]) -> Path:
    """`module` is an expression."""
    path.write_text(f"import torch\n\n\ndef build():\n    return {module}.eval(), (torch.randn{tuple(shape)},)\n")
    return path
