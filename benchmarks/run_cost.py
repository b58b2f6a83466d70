"""What the detection suite costs, cold and cached: time in eager calls of FCOS, and peak memory.

Give an empty folder to keep the runs and their cache.
"""

import json
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil


def _resident_gb(process: psutil.Process) -> float:
    """Summed over all its processes, so libraries that they share count many times."""
    total = 0
    with suppress(psutil.Error):
        for member in (process, *process.children(recursive=True)):
            with suppress(psutil.Error):
                total += member.memory_info().rss
    return total / 1e9


def _measure(folder: Path) -> tuple[float, float, list[dict[str, Any]]]:
    command = [sys.executable, "-m", "harness", "run", "--suite", "detection", "--cache", "cache", "--json"]
    started, peak_gb = time.monotonic(), 0.0
    with (folder / "rows.json").open("w") as output:
        process = psutil.Popen(command, cwd=folder, stdout=output)
        while process.poll() is None:
            peak_gb = max(peak_gb, _resident_gb(process))
            time.sleep(0.5)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return time.monotonic() - started, peak_gb, json.loads((folder / "rows.json").read_text())["results"]


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = sys.argv[1] if sys.argv[1:] else scratch
        for label in ("first", "second"):
            seconds, peak_gb, rows = _measure(Path(folder))
            call_s = (
                next(row["latency_ms"] for row in rows if (row["model"], row["backend"]) == ("fcos", "eager")) / 1e3
            )
            print(f"{label} run: {seconds:.0f} s, {seconds / call_s:.0f} eager calls of FCOS, peak {peak_gb:.1f} GB")


if __name__ == "__main__":
    main()
