"""Time a job in several ways that take turns, and give each way's time over the last one's."""

import shutil
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.error_rates.steps import Once
from benchmarks.run_cost.measuring import measure

PLAIN = (sys.executable, Path(__file__).with_name("plain.py"))
_REPEATS = 3
_ENOUGH_S = 45  # A job is not repeated once it has taken this long.

Way = Callable[[int], float]  # It takes the number of the repeat, and returns seconds.


def python(call: str) -> list[str]:
    """Return the command that evaluates an expression, in which `build(FILE)` gives a module and its example."""
    return [
        sys.executable,
        "-c",
        f"import harness, runpy\ndef build(file): return runpy.run_path(file)['build']()\n{call}",
    ]


def within(folder: Path, command: Sequence[Any], statuses: Sequence[int] = (0,)) -> Way:
    """Return the way that runs the command in this folder, with whatever it has cached there."""
    return lambda _: float(measure(command, folder, statuses=statuses)["s"])


def afresh(folder: Path, command: Sequence[Any]) -> Way:
    """Return the way that runs the command in an emptied folder, and so with empty caches."""

    def way(number: int) -> float:
        shutil.rmtree(folder, ignore_errors=True)
        return within(folder, command)(number)

    return way


def ratios(once: Once, job: str, ways: Mapping[str, Way], enough_s: float = _ENOUGH_S) -> str:
    """Return a line with the median ratio of each way over the last way, and the median times."""
    repeats: list[list[float]] = []
    while len(repeats) < _REPEATS and sum(map(sum, repeats)) < enough_s:
        number = len(repeats)
        repeats.append([once(f"{job}, {name}, {number}", partial(way, number)) for name, way in ways.items()])
    *times_s, last_s = map(statistics.median, zip(*repeats, strict=True))
    cells = (
        f"{name} {statistics.median(times[position] / times[-1] for times in repeats):.2f} ({time_s:.3g} s)"
        for position, (name, time_s) in enumerate(zip(ways, times_s, strict=False))
    )
    return f"{job}: {', '.join(cells)}, over {list(ways)[-1]} ({last_s:.3g} s); repeats: {len(repeats)}"
