"""The positions and labels of each chart, which the templates draw. Positions are percentages, to fit any width."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from harness.core.rows import Row, Sample
from harness.report import answers, cells
from harness.results.history import Span

_MOST_TICKS = 6


def _even_ticks(low: float, high: float) -> list[float]:
    decade = 10 ** math.floor(math.log10((high - low) / _MOST_TICKS))
    step = next(decade * factor for factor in (1, 2, 5, 10, 20) if (high - low) / (decade * factor) < _MOST_TICKS)
    return [round(index * step, 12) for index in range(math.ceil(low / step), math.floor(high / step) + 1)]


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    log: bool = False

    @staticmethod
    def from_zero(values: Iterable[float]) -> "Scale":
        return Scale(0.0, 1.06 * max((value for value in values if value > 0), default=1.0))

    @staticmethod
    def logarithmic(values: Iterable[float]) -> "Scale":
        ends = [value for value in values if value > 0] or [1.0]
        margin = max((max(ends) / min(ends)) ** 0.05, 1.03)
        return Scale(min(ends) / margin, max(ends) * margin, log=True)

    def at(self, value: float) -> float:
        value = min(max(value, self.low), self.high)
        if self.log:
            return round(100 * math.log(value / self.low) / math.log(self.high / self.low), 2)
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def tick_values(self) -> list[float]:
        if not self.log or self.high / self.low < 8:
            return _even_ticks(self.low, self.high)
        powers = range(math.floor(math.log10(self.low)), math.ceil(math.log10(self.high)) + 1)
        for factors in ((1, 2, 5), (1, 3), (1,)):
            ticks = [
                tick for power in powers for one in factors if self.low <= (tick := one * 10.0**power) <= self.high
            ]
            if len(ticks) <= _MOST_TICKS:
                break
        return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]

    def ticks(self) -> list[tuple[float, str]]:
        return [(self.at(value), f"{value:,.10g}") for value in self.tick_values()]


BINS = 80
LONGEST_LABEL = 26  # characters, in a scatter plot
_LABEL_HEIGHT, _LETTER_WIDTH = 7.5, 3.2  # roughly, as percentages of a scatter plot on a phone


@dataclass(frozen=True)
class Track:
    """A line of a chart: a dot with its interval, bars from zero, or a histogram's outline."""

    name: str
    text: str
    kind: str = ""
    dot: float | None = None
    span: tuple[float, float] | None = None
    bars: Sequence[float] = ()
    outline: str | None = None


@dataclass(frozen=True)
class Strips:
    scale: Scale
    unit: str
    tracks: list[Track]
    mark: float | None = None  # where the value that matters lies, such as a speed-up of 1


class Point(NamedTuple):
    name: str
    x: float
    y: float
    labelled: bool = True
    chosen: bool = False


class Dot(NamedTuple):
    """A `Point` at its place. `label_y` is None if it has no label."""

    name: str
    x: float
    y: float
    label_y: float | None
    leftward: bool
    chosen: bool


@dataclass(frozen=True)
class Scatter:
    x: Scale
    y: Scale
    limit: float | None  # the place of an upright line
    dots: list[Dot] = field(default_factory=list)


def timed(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.status == "ok" and row.latency_ms]


def marked(rows: Sequence[Row]) -> list[Row]:
    """The rows whose speed-up is drawn: the correct ones, without the baseline."""
    return [row for row in timed(rows) if row.speedup and row.case != row.baseline]


def speedup_scale(rows: Sequence[Row]) -> Scale:
    ends = (end for row in marked(rows) for end in (row.speedup, row.speedup_low, row.speedup_high) if end)
    return Scale.logarithmic([1.0, *ends])


def speedup_text(row: Row) -> str:
    return ", ".join(filter(None, (cells.speedup(row), row.verdict)))


def speedups(rows: Sequence[Row], among: Sequence[Row]) -> Strips | None:
    """On a scale that holds all of `among`, so that models can be compared by eye."""
    if not (shown := marked(rows)):
        return None
    scale = speedup_scale(among)
    tracks = []
    for row in shown:
        span = (scale.at(row.speedup_low), scale.at(row.speedup_high)) if row.speedup_low and row.speedup_high else None
        tracks.append(Track(row.label, speedup_text(row), row.verdict or "unclear", scale.at(row.speedup or 1), span))
    return Strips(scale, "×", tracks, scale.at(1))


def _outline(places: Sequence[float]) -> str:
    """Bars in a box of 100 by 10. A single call still shows."""
    counts = Counter(min(int(place * BINS / 100), BINS - 1) for place in places)
    width, tallest = 100 / BINS, max(counts.values())
    return "".join(
        f"M{index * width:g} 10v{-max(10 * count / tallest, 0.6):.1f}h{width:g}V10z"
        for index, count in sorted(counts.items())
    )


def call_times(rows: Sequence[Row], samples: Mapping[str, Sequence[Sample]]) -> list[tuple[Row, list[float]]]:
    """The milliseconds of each timed call, for the correct rows."""
    return [(row, [call.duration_ns / 1e6 for call in samples[row.case]]) for row in timed(rows) if row.case in samples]


def calls(rows: Sequence[Row], samples: Mapping[str, Sequence[Sample]]) -> Strips | None:
    if not (times := call_times(rows, samples)):
        return None
    scale = Scale.logarithmic(time for _, own in times for time in own)
    tracks = []
    for row, own in times:
        figures = {"median": row.latency_ms, "p90": row.p90_ms, "p99": row.p99_ms}
        text = ", ".join(f"{name} {cells.figure(value)}" for name, value in figures.items() if value) + " ms"
        outline = _outline([scale.at(time) for time in own])
        tracks.append(
            Track(row.label, f"{text}; {len(own):,} calls", dot=scale.at(row.latency_ms or 0), outline=outline)
        )
    return Strips(scale, "", tracks)


def memory(rows: Sequence[Row]) -> Strips | None:
    sizes = [(row, (row.run_memory_mb, row.build_memory_mb or 0.0)) for row in rows if row.run_memory_mb is not None]
    scale = Scale.from_zero(size for _, pair in sizes for size in pair)
    tracks = [
        Track(
            row.label,
            f"run {cells.figure(row.run_memory_mb)}, build {cells.figure(row.build_memory_mb)}"
            + (f", GPU {cells.figure(row.gpu_memory_mb)}" if row.gpu_memory_mb else ""),
            bars=[scale.at(size) for size in pair],
        )
        for row, pair in sizes
    ]
    return Strips(scale, "", tracks) if tracks else None


def errors(rows: Sequence[Row]) -> Strips | None:
    shares = [(row, row.error / row.error_budget) for row in rows if row.error is not None and row.error_budget]
    scale = Scale.logarithmic([0.01, 2.0, *(share for _, share in shares)])
    tracks = [
        Track(row.label, f"{cells.error(row)}, {row.status}", row.status, scale.at(share)) for row, share in shares
    ]
    return Strips(scale, "×", tracks, scale.at(1)) if tracks else None


def costs(rows: Sequence[Row]) -> Scatter | None:
    """Latency against build time."""
    points = [Point(row.label, row.build_s, row.latency_ms or 0.0) for row in timed(rows) if row.build_s is not None]
    return scatter(points) if len(points) > 1 else None


def scatter(points: Sequence[Point], limit: float | None = None) -> Scatter:
    """A label moves up or down until it covers no dot and no other label. With a `limit`, x is logarithmic."""
    across = (
        Scale.logarithmic([limit, *(one.x for one in points)]) if limit else Scale.from_zero(one.x for one in points)
    )
    plot = Scatter(across, Scale.from_zero(one.y for one in points), across.at(limit) if limit else None)
    dots = [(one, plot.x.at(one.x), round(100 - plot.y.at(one.y), 2)) for one in points]
    taken = [(x - 1, x + 1, y) for _, x, y in dots]
    for point, x, y in dots:
        if not point.labelled:
            plot.dots.append(Dot(point.name, x, y, None, False, point.chosen))
            continue
        leftward, width = x > 55, _LETTER_WIDTH * min(len(point.name), LONGEST_LABEL)
        left, right = (x - 2 - width, x - 2) if leftward else (x + 2, x + 2 + width)
        heights = [y + sign * steps * _LABEL_HEIGHT for steps in range(len(dots) + 1) for sign in (-1, 1)]
        beside = [height for start, end, height in taken if start < right and end > left]
        free = (
            one for one in heights if 0 <= one <= 100 and all(abs(one - other) >= _LABEL_HEIGHT for other in beside)
        )
        label_y = round(next(free, y), 2)
        taken.append((left, right, label_y))
        plot.dots.append(Dot(point.name, x, y, label_y, leftward, point.chosen))
    return plot


def _two_digits(count: float) -> str:
    return f"{float(f'{math.ceil(count):.2g}'):,.0f}"


def payoff(row: Row, rows: Sequence[Row]) -> str:
    """After how many calls the time saved covers the build, with the range that the speed-up's interval gives."""
    base = next((other for other in rows if other.case == row.baseline), None)
    if row.verdict == "slower":
        return f"never pays off: it is slower than {answers.baseline(row)}"
    if row.verdict != "faster" or not (
        base and base.latency_ms and row.speedup and row.speedup_low and row.speedup_high
    ):
        return f"was not shown to be faster than {answers.baseline(row)}"
    if (extra_s := (row.build_s or 0) - (base.build_s or 0)) <= 0:
        return "pays off from the first call"
    likely, least, most = (
        _two_digits(1e3 * extra_s / (base.latency_ms * (1 - 1 / speedup)))
        for speedup in (row.speedup, row.speedup_high, row.speedup_low)
    )
    calls = "1 call" if likely == "1" else f"{likely} calls"
    return f"pays off after {calls}" if least == most else f"pays off after {calls} ({least} to {most})"


@dataclass(frozen=True)
class Timeline:
    """Paths in a box of 100 by 100, with a run at each step from left to right."""

    y: Scale
    line: str
    dots: str
    intervals: str


def step_at(index: int, count: int) -> float:
    return round(100 * (index + 0.5) / count, 2)


def plain(values: Iterable[float | None]) -> list[Span | None]:
    return [None if value is None else Span(value) for value in values]


def timeline_scale(spans: Sequence[Span | None]) -> Scale | None:
    """An interval from three trials can be huge, and must not flatten the line."""
    if not (drawn := [span for span in spans if span]):
        return None
    low = min(max(span.low or span.value, span.value / 1.5) for span in drawn)
    high = max(min(span.high or span.value, span.value * 1.5) for span in drawn)
    return Scale(low - 0.1 * abs(low), high + (0.1 * abs(high) or 1))


def timeline(spans: Sequence[Span | None], among: Sequence[Span | None] = ()) -> Timeline | None:
    if not any(spans) or not (y := timeline_scale([*spans, *among])):
        return None
    line, dots, intervals = [], [], []
    for index, span in enumerate(spans):
        if span:
            x = step_at(index, len(spans))
            point = f"{x:g} {100 - y.at(span.value):.2f}"
            line.append(f"{'L' if index and spans[index - 1] else 'M'}{point}")
            dots.append(f"M{point}h0")
            if span.low and span.high:
                intervals.append(f"M{x:g} {100 - y.at(span.low):.2f}V{100 - y.at(span.high):.2f}")
    return Timeline(y, *map("".join, (line, dots, intervals)))
