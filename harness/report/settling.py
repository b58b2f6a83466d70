"""The command that would settle a run's unclear verdicts. Its builds are cached, so it only verifies and times."""

import math
import shlex
from collections.abc import Iterator, Sequence

from harness.results.runs import Run
from harness.runner.options.schema import RESOLVE_BUDGET_S

_FLAGS = ("--resolve", "--budget")
_SPARE = 2  # times what the scatter so far suggests


def _unclear(run: Run) -> Iterator[tuple[str, float, float | None, float | None]]:
    """The model, ratio and interval of each speed-up that is unclear, and of each tie with the fastest."""
    for row in run.rows:
        if row.verdict == "unclear":
            yield row.title, row.speedup or 1, row.speedup_low, row.speedup_high
        if row.rank == 1 and row.vs_fastest:
            yield row.title, row.vs_fastest, row.vs_fastest_low, row.vs_fastest_high


def _timed_s(run: Run, title: str) -> float:
    starts = [call.started_ns for row in run.rows if row.title == title for call in run.samples.get(row.case, ())]
    return (max(starts) - min(starts)) / 1e9


def _without_flags(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if before not in _FLAGS and word.partition("=")[0] not in _FLAGS]


def advice(run: Run, command: Sequence[str]) -> str | None:
    """None if no verdict is unclear. `command` made the run."""
    if run.manifest.kind != "run" or not any(row.verdict for row in run.rows):
        return None
    from harness.results.stats.intervals import Speedup, width_to_settle  # SciPy is slow to import

    found = [(title, Speedup(ratio, low, high)) for title, ratio, low, high in _unclear(run)]
    wide = [(title, one) for title, one in found if one.verdict == "unclear" and one.high]
    if not wide:
        withheld = any(one.high is None for _, one in found)
        return f"To settle what is unclear, see to the warnings, then: {shlex.join(command)}" if withheld else None
    goal = min(min(width_to_settle(one.ratio), one.half_width / 2) for _, one in wide)
    budget_s = max(_SPARE * _timed_s(run, title) * (one.half_width / goal) ** 2 for title, one in wide)
    budget_s = max(60 * math.ceil(budget_s / 60), RESOLVE_BUDGET_S)
    flags = ["--resolve", f"{100 * goal:.2g}%", "--budget", f"{budget_s:.0f}"]
    return f"To settle what is unclear, on the same builds: {shlex.join([*_without_flags(command), *flags])}"
