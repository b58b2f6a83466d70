"""What a terminal shows during a run."""

import io

import pytest
from rich.console import Console
from rich.text import Text

from harness.cli.live import LiveProgress
from harness.core.rows import Row
from harness.results.stats import intervals

CASE = {"model": "net", "device": "cpu", "precision": "fp32", "threads": 1, "options": {}, "machine": "m"}
SIZES = {"batch": 1, "size": None}


def row(backend, status="unavailable", **more):
    return Row(case=backend, backend=backend, status=status, **CASE, **SIZES, **more)


def test_the_table_shows_each_backends_stage_then_its_status_then_its_time():
    screen = io.StringIO()

    def frame(*calls):
        for method, *arguments in calls:
            screen.seek(0)
            screen.truncate()
            getattr(progress, method)(*arguments)
        return [" ".join(line.split()) for line in Text.from_ansi(screen.getvalue()).plain.splitlines()]

    eager, other = row("eager"), row("[red]mine")
    with LiveProgress(Console(file=screen, force_terminal=True, force_interactive=True, _environ={})) as progress:
        building = frame(("begin_model", "net", [eager, other]), ("step", other, "building"))
        verified = frame(("result", row("eager", "ok", error=1e-7, error_budget=1e-6)))
        timing = frame(("provisional", eager, 12.34), ("stage", "net: timing", 42))
        second = frame(("begin_model", "next", [eager]))
    assert building == ["net", "eager waiting", "[red]mine building"]
    assert verified == ["net", "eager ok", "[red]mine building"]
    assert timing[:2] == ["net: timing (about 40 s left)", "eager ok 12.3 ms so far"]
    assert second[:2] == ["net", "eager ok 12.3 ms so far"] and second[-2:] == ["next", "eager waiting"]


@pytest.mark.parametrize("ratio", [1, 1.015, 1.02, 0.96, 1.5])
def test_the_width_that_settles_a_ratio_leaves_room_for_chance(ratio):
    width = intervals.width_to_settle(ratio)
    for found in (ratio * (1 + shift * width) for shift in (-0.5, 0.5)):
        assert intervals.Speedup(found, found / (1 + width), found * (1 + width)).verdict != "unclear"
