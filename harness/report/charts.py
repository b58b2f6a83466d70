"""The values and words that each chart shows. `drawing` draws a chart, both for the pages and for the figures.

This module does not import matplotlib, which is slow to import and may be missing.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from harness.core.rows import Row, Sample
from harness.report import answers, cells
from harness.results.history import HistoryStep, Span

_SEE_THE_TABLE = "A table on this page has the same values."


@dataclass(frozen=True)
class Track:
    """One backend's part of a `Tracks` chart: its name and values in words, above a dot, bars or a histogram."""

    name: str
    text: str
    outcome: str = ""  # the verdict or status that sets the dot's colour
    dot: Span | None = None
    bars: tuple[float, float] | None = None  # the lengths of a solid bar and an outlined bar
    samples: Sequence[float] = ()  # the values of a histogram
    line_at: float | None = None  # where a vertical line crosses the track, such as at a speed-up of 1
    heading: str = ""  # shown above this track, if it is the first of a group


@dataclass(frozen=True)
class Tracks:
    """Horizontal tracks that share an x axis. The axis is wide enough for every value in `x_values`."""

    tracks: list[Track]
    x_label: str
    x_values: Sequence[float]
    is_logarithmic: bool = True
    tick_suffix: str = ""

    @property
    def description(self) -> str:
        return " ".join([f"{self.x_label}.", *(f"{track.name}: {track.text}." for track in self.tracks)])


class Point(NamedTuple):
    name: str
    x: float
    y: float
    hollow: bool = False
    chosen: bool = False
    label: str | None = None  # the text beside the point, if that is not its name


@dataclass(frozen=True)
class Scatter:
    """Named points. If `x_limit` is given, a vertical line marks it and the x axis is logarithmic.

    If `y_limit` is given, a horizontal line marks it.
    """

    dots: Sequence[Point]
    x_label: str
    y_label: str
    x_limit: float | None = None
    y_limit: float | None = None

    @property
    def description(self) -> str:
        return f"{self.y_label} against {self.x_label}. {_SEE_THE_TABLE}"


class Curve(NamedTuple):
    """One backend's line through a sweep. A point is None where the backend was not correct."""

    name: str
    style: int  # selects the colour, dashes and marker, so that a backend looks the same in every chart
    points: list[Point | None]


@dataclass(frozen=True)
class Curves:
    """A line for each backend, with a point for each of `steps`, which are the values of a sweep's axis.

    If `steps_on_x`, the steps are the ticks of the x axis. Otherwise each point is labelled with its step.
    """

    curves: list[Curve]
    steps: list[str]
    x_label: str
    y_label: str
    steps_on_x: bool

    @property
    def description(self) -> str:
        return f"{self.y_label} against {self.x_label}. {_SEE_THE_TABLE}"


@dataclass(frozen=True)
class Timeline:
    """A value for each run in a case's history. If `values` are adjusted times, `measured` holds the raw times."""

    steps: Sequence[HistoryStep]
    y_label: str
    values: list[Span | None]
    measured: Sequence[Span | None] = ()

    @property
    def description(self) -> str:
        return f"{self.y_label} in each run. {_SEE_THE_TABLE}"


Chart = Tracks | Scatter | Curves | Timeline


def timed(rows: Sequence[Row]) -> list[Row]:
    """Return the rows that are correct and have a time."""
    return [row for row in rows if row.status == "ok" and row.latency_ms]


def with_speedup(rows: Sequence[Row]) -> list[Row]:
    """Return the correct rows that have a speed-up, without the baselines."""
    return [row for row in timed(rows) if row.speedup and row.case != row.baseline]


def speedups(rows: Sequence[Row], all_rows: Sequence[Row], with_headings: bool = False) -> Tracks | None:
    """Chart the speed-ups of `rows` on an axis that fits `all_rows`, so that the models of a run share one scale.

    `with_headings` puts each model's name above its rows, which must be adjacent.
    """
    if not (shown := with_speedup(rows)):
        return None
    tracks = []
    for index, row in enumerate(shown):
        starts_group = with_headings and (index == 0 or row.title != shown[index - 1].title)
        tracks.append(
            Track(
                answers.credited(row),
                ", ".join(filter(None, (cells.speedup(row), row.verdict))),
                outcome=row.verdict or "unclear",
                dot=Span(row.speedup or 1, row.speedup_low, row.speedup_high),
                line_at=1,
                heading=f"{row.model} ({cells.setting(row)})" if starts_group else "",
            )
        )
    ends = [end for row in with_speedup(all_rows) for end in (row.speedup, row.speedup_low, row.speedup_high) if end]
    baselines = " or ".join(dict.fromkeys(map(answers.baseline, shown)))
    return Tracks(tracks, f"speed-up over {baselines}, with 95% interval", [1, *ends], tick_suffix="×")


def calls(rows: Sequence[Row], samples: Mapping[str, Sequence[Sample]]) -> Tracks | None:
    """Chart a histogram of the timed calls of each correct row."""
    tracks = []
    for row in timed(rows):
        if times_ms := [call.duration_ns / 1e6 for call in samples.get(row.case, ())]:
            quantiles = {"median": row.latency_ms, "p90": row.p90_ms, "p99": row.p99_ms}
            text = ", ".join(f"{name} {cells.figure(value)}" for name, value in quantiles.items() if value)
            text += f" ms; {len(times_ms):,} calls" + (", disturbed" if row.time_withheld else "")
            tracks.append(Track(row.label, text, samples=times_ms, line_at=row.latency_ms))
    all_times_ms = [time_ms for track in tracks for time_ms in track.samples]
    return Tracks(tracks, "time of a call (ms); the line is the median", all_times_ms) if tracks else None


def memory(rows: Sequence[Row]) -> Tracks | None:
    """Chart each row's peak memory while it runs and while it is built."""
    tracks = []
    for row in rows:
        if row.run_memory_mb is not None:
            text = f"run {cells.figure(row.run_memory_mb)}, build {cells.figure(row.build_memory_mb)}"
            if row.gpu_memory_mb:
                text += f", GPU {cells.figure(row.gpu_memory_mb)}"
            tracks.append(Track(row.label, text, bars=(row.run_memory_mb, row.build_memory_mb or 0)))
    sizes_mb = [size for track in tracks for size in track.bars or ()]
    return Tracks(tracks, "peak memory (MB)", sizes_mb, is_logarithmic=False) if tracks else None


def errors(rows: Sequence[Row]) -> Tracks | None:
    """Chart each row's error as a multiple of its error budget."""
    tracks = [
        Track(row.label, f"{cells.error(row)}, {row.status}", row.status, Span(row.error / row.error_budget), line_at=1)
        for row in rows
        if row.error is not None and row.error_budget
    ]
    multiples = [0.01, 2, *(track.dot.value for track in tracks if track.dot)]
    return Tracks(tracks, "error, as a multiple of the error budget", multiples, tick_suffix="×") if tracks else None


def costs(rows: Sequence[Row]) -> Scatter | None:
    """Chart latency against build time, if at least two rows have both."""
    points = [
        Point(row.label, row.build_s, row.latency_ms or 0.0)
        for row in rows
        if row.has_usable_time and row.build_s is not None
    ]
    return Scatter(points, "build (s)", "median call (ms)") if len(points) > 1 else None


def throughput_against_p90(points: Sequence[Point], limit_ms: float) -> Scatter:
    """Chart throughput against p90 latency for the candidates under a latency limit."""
    return Scatter(points, "p90 (ms)", "examples per second", limit_ms)


def time_history(steps: Sequence[HistoryStep]) -> Timeline | None:
    """Chart a case's adjusted and measured time in each run."""
    measured = [step.latency for step in steps]
    if not any(measured):
        return None
    return Timeline(steps, "time of a call (ms)", [step.adjusted for step in steps], measured)


def cost_history(steps: Sequence[HistoryStep], field: str, y_label: str) -> Timeline | None:
    """Chart one field of a case's measurements, such as `build_s`, in each run."""
    values = [getattr(step.point, field) for step in steps]
    spans = [None if value is None else Span(value) for value in values]
    return Timeline(steps, y_label, spans) if any(spans) else None


def _two_digits(count: float) -> str:
    """Round a count up to a whole number, and format it with two significant digits."""
    return f"{float(f'{math.ceil(count):.2g}'):,.0f}"


def payoff(row: Row, rows: Sequence[Row]) -> str:
    """Say after how many calls the time saved covers the build. The range comes from the speed-up's interval."""
    baseline = next((candidate for candidate in rows if candidate.case == row.baseline), None)
    if row.verdict == "slower":
        return f"never pays off: it is slower than {answers.baseline(row)}"
    if row.verdict != "faster" or not (
        baseline and baseline.latency_ms and row.speedup and row.speedup_low and row.speedup_high
    ):
        return f"was not shown to be faster than {answers.baseline(row)}"
    if (extra_s := (row.build_s or 0) - (baseline.build_s or 0)) <= 0:
        return "pays off from the first call"
    likely, least, most = (
        _two_digits(1e3 * extra_s / (baseline.latency_ms * (1 - 1 / speedup)))
        for speedup in (row.speedup, row.speedup_high, row.speedup_low)
    )
    calls = "1 call" if likely == "1" else f"{likely} calls"
    return f"pays off after {calls}" if least == most else f"pays off after {calls} ({least} to {most})"
