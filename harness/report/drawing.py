"""Draws a chart into matplotlib axes. The pages (`inline_svg`) and the figures (`figures`) both use this module.

Sizes are measured in text, so that a chart suits any font size: widths in characters, and heights in lines.
"""

import math
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import PolyCollection
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from harness.report import cells
from harness.report.charts import Chart, Curves, Point, Scatter, Timeline, Track, Tracks
from harness.results.history import Span

# Each name is also a variable in style.css, where it has a second value for dark mode.
COLOURS = {
    "ink": "#1b2330",
    "soft": "#525c6b",
    "line": "#d9dee6",
    "panel": "#ffffff",
    "blue": "#0b63ad",
    "orange": "#a84a05",
    "green": "#116329",
    "purple": "#8e24aa",
    "red": "#b3261e",
}
# The colour of a dot for each verdict and status. Any other outcome gets a hollow grey dot.
_OUTCOME_COLOURS = {"faster": "blue", "slower": "orange", "ok": "green", "wrong": "red", "failed": "red"}
# The colour, dashes and marker of each curve. The curves can be told apart without colour.
_CURVE_STYLES: list[tuple[str, Any, str]] = [
    ("ink", "-", "o"),
    ("blue", (0, (5, 2)), "s"),
    ("orange", ":", "D"),
    ("green", "-.", "^"),
    ("purple", (0, (3, 3)), "v"),
    ("red", (0, (5, 2, 1, 2, 1, 2)), "P"),
]
_BINS = 80  # in a histogram
_MOST_TICKS = 6
_LONGEST_LABEL = 26  # characters, of a label inside the plot
_MOST_VERSION_LABELS = 4  # in a timeline; more would overlap
_MOST_POINT_LABELS = 12  # in a plot; with more points, only some are labelled
_PLOT_LINES = 11  # the height of a plot that has a y axis
_X_AXIS_LINES = 2.7  # the height of the x axis's ticks and label

_DISTURBED = "disturbed timing"

_Rectangle = tuple[float, float, float, float]  # left, right, from y, to y
Tooltips = dict[Line2D, list[str]]  # a text for each marker of a line


class Height(NamedTuple):
    """The lines that a chart needs for its plot, and below the plot for its x axis and legend."""

    plot: float
    footer: float


def _shortened(text: str, longest: int) -> str:
    return text if len(text) <= longest else text[: longest - 1] + "…"


def plain_text(text: str, longest: int = 80) -> str:
    """Shorten the text and drop control characters. Escape dollar signs, which would start a formula."""
    characters = (character if character.isprintable() else " " for character in _shortened(text, longest))
    return "".join(characters).replace("$", r"\$")


def _tick_label(value: float, _position: float | None = None) -> str:
    return f"{value:,.10g}"


def _even_ticks(most: int = _MOST_TICKS) -> MaxNLocator:
    return MaxNLocator(most - 1, steps=[1, 2, 5, 10])


def _log_ticks(low: float, high: float) -> list[float]:
    """Return a few round values. matplotlib's LogLocator gives too few within a decade, and too many across several."""
    if high / low < 8:
        return [tick for tick in _even_ticks().tick_values(low, high) if low <= tick <= high]
    decades = [10.0**power for power in range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)]
    for factors in ((1, 2, 5), (1, 3), (1,)):
        ticks = [factor * decade for decade in decades for factor in factors if low <= factor * decade <= high]
        if len(ticks) <= _MOST_TICKS:
            break
    return ticks[:: math.ceil(len(ticks) / _MOST_TICKS)]


def _positive(values: Iterable[float]) -> list[float]:
    """Return the positive finite values, or [1] if there are none."""
    return [value for value in values if 0 < value < math.inf] or [1.0]


def _set_x_axis(axes: Axes, values: Iterable[float], is_logarithmic: bool, tick_suffix: str = "") -> list[float]:
    """Fit the x axis to the values, and return its ticks. A linear axis starts at zero."""
    values = _positive(values)
    if is_logarithmic:
        margin = max((max(values) / min(values)) ** 0.05, 1.03)
        low, high = min(values) / margin, max(values) * margin
        ticks = _log_ticks(low, high)
    else:
        low, high = 0, 1.06 * max(values)
        ticks = [tick for tick in _even_ticks().tick_values(low, high) if tick <= high]
    axes.set_xscale("log" if is_logarithmic else "linear")
    axes.minorticks_off()
    axes.set_xlim(low, high)
    axes.set_xticks(ticks)
    axes.xaxis.set_major_formatter(lambda value, _: _tick_label(value) + tick_suffix)
    return ticks


def _set_y_axis(axes: Axes, label: str, low: float, high: float) -> None:
    axes.set_ylim(low, high)
    axes.set_ylabel(label)
    axes.yaxis.set_major_locator(_even_ticks(_MOST_TICKS + 1))
    axes.yaxis.set_tick_params(pad=3)
    axes.yaxis.set_major_formatter(_tick_label)
    axes.grid(axis="y", color=COLOURS["line"])


def _vertical_lines(axes: Axes, lines: Sequence[tuple[float, float, float]], **style: Any) -> None:
    """Draw each (x, from y, to y) as a part of one path, which is much faster and smaller than a path for each."""
    if lines:
        xs = [value for x, _, _ in lines for value in (x, x, math.nan)]
        ys = [value for _, start, end in lines for value in (start, end, math.nan)]
        axes.plot(xs, ys, solid_capstyle="butt", **style)


def _rectangles(axes: Axes, rectangles: Sequence[_Rectangle], **style: Any) -> None:
    corners = [[(left, start), (right, start), (right, end), (left, end)] for left, right, start, end in rectangles]
    axes.add_collection(PolyCollection(corners, **style), autolim=False)


def _legend_columns(names: Sequence[str], width: int) -> int:
    """Return how many entries fit side by side. The y axis takes about 8 characters, and so does an entry's line."""
    return max(1, min(len(names), (width - 8) // (max(map(len, names)) + 8)))


def _legend_lines(names: Sequence[str], width: int) -> float:
    return 0.3 + math.ceil(len(names) / _legend_columns(names, width))


def _legend(axes: Axes, lines: Sequence[Line2D], names: Sequence[str], width: int) -> None:
    """Put a legend below the x axis."""
    axes.legend(
        lines,
        [plain_text(name, width - 14) for name in names],
        ncols=_legend_columns(names, width),
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.4,
        labelspacing=0.3,
        columnspacing=1,
        frameon=False,
    )


class _Words(NamedTuple):
    """A line of text in a `Tracks` chart, with a part at each edge."""

    left: str = ""
    right: str = ""
    is_heading: bool = False


def _track_words(track: Track, width: int) -> list[_Words]:
    """Return the lines above a track. Its name and values share a line if they fit."""

    def wrapped(text: str) -> list[str]:
        return textwrap.wrap(_shortened(text, 2 * width), width)

    lines = [_Words(line, is_heading=True) for line in wrapped(track.heading)]
    if len(track.name) + len(track.text) < width:
        return [*lines, _Words(track.name, track.text)]
    return [*lines, *map(_Words, wrapped(track.name)), *(_Words(right=line) for line in wrapped(track.text))]


def _track_height(track: Track) -> float:
    return 2.4 if track.samples else 1.2


def _draw_dot(axes: Axes, dot: Span, outcome: str, y: float) -> None:
    """Draw a dot with its interval. A value beyond the axis, such as an error of zero, is drawn at the edge."""
    colour = COLOURS[_OUTCOME_COLOURS.get(outcome, "soft")]
    fill = colour if outcome in _OUTCOME_COLOURS else COLOURS["panel"]
    xs = np.clip([dot.low or dot.value, dot.value, dot.high or dot.value], *axes.get_xlim())
    axes.plot(xs, [y] * 3, "o-", color=colour, mfc=fill, mew=1.5, ms=7, lw=2.5, markevery=[1], clip_on=False, zorder=3)


def _histogram_bars(axes: Axes, samples: Sequence[float], top: float, bottom: float) -> Iterator[_Rectangle]:
    """Yield the rectangles of a histogram. A bin with a single sample is still tall enough to see."""
    counts, edges = np.histogram(samples, np.geomspace(*axes.get_xlim(), _BINS + 1))
    for index in np.flatnonzero(counts):
        share = max(counts[index] / counts.max(), 0.06)
        yield edges[index], edges[index + 1], bottom, bottom + share * (top - bottom)


def _draw_tracks(axes: Axes, chart: Tracks, width: int) -> Tooltips:
    """Draw the tracks from the top down. The y axis is hidden, and counts lines of text."""
    ticks = _set_x_axis(axes, chart.x_values, chart.is_logarithmic, chart.tick_suffix)
    axes.set_ylim(height(chart, width).plot, 0)
    axes.yaxis.set_visible(False)
    axes.set_xlabel(plain_text(chart.x_label, width + 4))
    placement: dict[str, Any] = {"transform": axes.get_yaxis_transform(), "va": "baseline"}
    grid = []
    marks = []
    solid_bars = []
    outlined_bars = []
    histograms: list[_Rectangle] = []
    y = 0.0
    for track in chart.tracks:
        for words in _track_words(track, width):
            y += 1
            if words.left:
                weight = "bold" if words.is_heading else "normal"
                axes.text(0, y, plain_text(words.left, width), weight=weight, color=COLOURS["ink"], **placement)
            if words.right:
                axes.text(1, y, plain_text(words.right, width), ha="right", color=COLOURS["soft"], **placement)
        top = y + 0.3
        y = top + _track_height(track)
        grid += [(tick, top, y) for tick in ticks]
        if track.line_at:
            marks.append((track.line_at, top, y))
        if track.dot:
            _draw_dot(axes, track.dot, track.outcome, (top + y) / 2)
        if track.bars:
            solid_bars.append((0.0, track.bars[0], top + 0.1, top + 0.5))
            outlined_bars.append((0.0, track.bars[1], top + 0.7, top + 1.1))
        if track.samples:
            histograms += _histogram_bars(axes, track.samples, top, y)
    _vertical_lines(axes, grid, color=COLOURS["line"], lw=1, zorder=0)
    _vertical_lines(axes, marks, color=COLOURS["ink"], lw=1.5)
    if solid_bars:
        _rectangles(axes, solid_bars, color=COLOURS["blue"])
        _rectangles(axes, outlined_bars, facecolor="none", edgecolor=COLOURS["blue"])
    if histograms:
        _rectangles(axes, histograms, facecolor=COLOURS["blue"], alpha=0.6, lw=0)
    return {}


def _label_points(axes: Axes, points: Sequence[Point], labelled: Sequence[Point], width: int) -> None:
    """Write a label beside each `labelled` point, moved up or down until it covers no point and no other label."""
    to_fractions = axes.transScale + axes.transLimits
    positions = to_fractions.transform([(point.x, point.y) for point in points])
    line_height = 1 / _PLOT_LINES
    occupied = [(x - 0.01, x + 0.01, y) for x, y in positions]  # (left, right, y), as fractions of the axes
    for point, (x, y) in zip(points, positions, strict=True):
        if point not in labelled:
            continue
        label = point.label or point.name
        label_width = min(len(label), _LONGEST_LABEL) / (width - 10)  # the y axis takes about 10 characters
        is_leftward = x > 0.5
        left = max(x - 0.04 - label_width, 0) if is_leftward else min(x + 0.04, 1.05 - label_width)
        right = left + label_width
        neighbours = [other_y for start, end, other_y in occupied if start < right and end > left]
        candidates = (y + sign * steps * line_height for steps in range(_PLOT_LINES) for sign in (1, -1))
        free = (
            candidate
            for candidate in candidates
            if 0 <= candidate <= 1 and all(abs(candidate - other_y) > 0.9 * line_height for other_y in neighbours)
        )
        label_y = next(free, y)
        occupied.append((left, right, label_y))
        label_x, alignment = (right, "right") if is_leftward else (left, "left")
        name = plain_text(label, _LONGEST_LABEL)
        axes.text(label_x, label_y, name, transform=axes.transAxes, ha=alignment, va="center", color=COLOURS["ink"])
        if label_y != y:
            axes.plot([x, label_x], [y, label_y], ":", transform=axes.transAxes, color=COLOURS["soft"], lw=1)


def _draw_scatter(axes: Axes, chart: Scatter, width: int) -> Tooltips:
    _set_x_axis(axes, [chart.x_limit or 0, *(point.x for point in chart.dots)], is_logarithmic=bool(chart.x_limit))
    _set_y_axis(axes, chart.y_label, 0, 1.1 * max(_positive([chart.y_limit or 0, *(point.y for point in chart.dots)])))
    axes.set_xlabel(chart.x_label)
    axes.grid(axis="x", color=COLOURS["line"])
    if chart.x_limit:
        axes.axvline(chart.x_limit, color=COLOURS["ink"], lw=1.5)
    if chart.y_limit:
        axes.axhline(chart.y_limit, color=COLOURS["ink"], lw=1.5)
    has_room = len(chart.dots) <= _MOST_POINT_LABELS
    _label_points(axes, chart.dots, [point for point in chart.dots if has_room or not point.hollow], width)
    tooltips = {}
    for point in chart.dots:
        colour = COLOURS["green" if point.chosen else "blue"]
        fill = COLOURS["panel"] if point.hollow else colour
        size = 11 if point.chosen else 7
        (dot,) = axes.plot(point.x, point.y, "o", color=colour, mfc=fill, mew=1.5, ms=size, clip_on=False)
        tooltips[dot] = [point.name]
    return tooltips


def _mark_disturbed(axes: Axes, positions: Sequence[tuple[float, float]]) -> Line2D:
    """Draw a ring around each of these points, whose timing was disturbed."""
    return axes.plot(*zip(*positions, strict=True), "o", color=COLOURS["orange"], mfc="none", mew=1.5, ms=12)[0]


def _draw_curves(axes: Axes, chart: Curves, width: int) -> Tooltips:
    points = [point for curve in chart.curves for point in curve.points if point]
    if chart.steps_on_x:
        most_labels = max(1, (width - 10) // (max(map(len, chart.steps)) + 2))
        stride = math.ceil(len(chart.steps) / most_labels)
        axes.set_xticks(range(0, len(chart.steps), stride), chart.steps[::stride])
        axes.set_xlim(-0.5, len(chart.steps) - 0.5)
    else:
        _set_x_axis(axes, (point.x for point in points), is_logarithmic=False)
        axes.grid(axis="x", color=COLOURS["line"])
    _set_y_axis(axes, chart.y_label, 0, 1.1 * max(_positive(point.y for point in points)))
    axes.set_xlabel(plain_text(chart.x_label))
    tooltips = {}
    for curve in chart.curves:
        colour, dashes, marker = _CURVE_STYLES[curve.style % len(_CURVE_STYLES)]
        xs = [point.x if point else math.nan for point in curve.points]  # NaN leaves a gap in the line
        ys = [point.y if point else math.nan for point in curve.points]
        (line,) = axes.plot(xs, ys, color=COLOURS[colour], linestyle=dashes, marker=marker)
        tooltips[line] = [point.name for point in curve.points if point]
        for step, point in zip(chart.steps, curve.points, strict=True):
            if point and not chart.steps_on_x:
                axes.annotate(step, (point.x, point.y), (-5, 4), textcoords="offset points", ha="right", size="small")
    lines = list(tooltips)
    if disturbed := [point for point in points if point.hollow]:
        lines.append(_mark_disturbed(axes, [(point.x, point.y) for point in disturbed]))
    if chart.steps_on_x:
        ends = [list(filter(None, curve.points))[-1:] for curve in chart.curves]
        labelled = points if len(points) <= _MOST_POINT_LABELS else [point for end in ends for point in end]
        _label_points(axes, points, labelled, width)
    _legend(axes, lines, _legend_names(chart), width)
    return tooltips


def _timeline_limits(spans: Sequence[Span]) -> tuple[float, float]:
    """Return the limits of the y axis. They cut off very wide intervals, which would flatten the line."""
    low = min(max(span.low or span.value, span.value / 1.5) for span in spans)
    high = max(min(span.high or span.value, span.value * 1.5) for span in spans)
    return low - 0.1 * abs(low), high + (0.1 * abs(high) or 1)


def _draw_timeline(axes: Axes, chart: Timeline, width: int) -> Tooltips:
    steps = chart.steps
    low, high = _timeline_limits([span for span in (*chart.values, *chart.measured) if span])
    _set_y_axis(axes, chart.y_label, low, high)
    ticks = sorted({0, len(steps) - 1})
    first, last = (datetime.fromisoformat(step.summary.started).astimezone(UTC) for step in (steps[0], steps[-1]))
    pattern = "%Y-%m-%d" if last - first > timedelta(days=2) else "%b %d %H:%M"
    axes.set_xticks(ticks, [f"{started:{pattern}}" for started in (first, last)][: len(ticks)])
    for label, alignment in zip(axes.get_xticklabels(), ("left", "right"), strict=False):
        label.set(horizontalalignment=alignment)
    margin = 0.03 * len(steps)
    axes.set(xlim=(-margin, len(steps) - 1 + margin), xlabel="runs, in order")

    def plot(spans: Sequence[Span | None], style: str, colour: str, size: float) -> Line2D:
        values = [span.value if span else math.nan for span in spans]
        return axes.plot(values, style, color=COLOURS[colour], ms=size if len(steps) <= 60 else size / 2)[0]

    lines = [plot(chart.values, "o-", "blue", 5)]
    if chart.measured:
        lines.append(plot(chart.measured, "D", "soft", 3))
    intervals = [(x, span.low, span.high) for x, span in enumerate(chart.values) if span and span.low and span.high]
    _vertical_lines(axes, intervals, color=COLOURS["blue"], alpha=0.45, lw=2)

    upgrades = {x - 0.5: step.upgrades for x, step in enumerate(steps) if step.upgrades}
    _vertical_lines(axes, [(x, low, high) for x in upgrades], color=COLOURS["soft"], linestyle="--", lw=1)
    if chart.measured and len(upgrades) <= _MOST_VERSION_LABELS:
        for x, versions in upgrades.items():
            name = plain_text(cells.upgrades(versions), _LONGEST_LABEL)
            style: dict[str, Any] = {"rotation": 90, "ha": "right", "va": "top", "color": COLOURS["soft"]}
            axes.annotate(name, (x, high), (-2, 0), textcoords="offset points", size="small", **style)

    tooltips = {}
    if disturbed := {x: span.value for x, span in enumerate(chart.measured) if span and steps[x].point.is_disturbed}:
        lines.append(_mark_disturbed(axes, list(disturbed.items())))
        tooltips[lines[-1]] = [_DISTURBED] * len(disturbed)
    if statuses := {x: step.point.status for x, step in enumerate(steps) if step.point.status != "ok"}:
        heights = [low + 0.04 * (high - low)] * len(statuses)
        (crosses,) = axes.plot(list(statuses), heights, "x", color=COLOURS["red"], mew=2)
        lines.append(crosses)
        tooltips[crosses] = list(statuses.values())
    if names := _legend_names(chart):
        _legend(axes, lines, names, width)
    return tooltips


def _legend_names(chart: Chart) -> list[str]:
    if isinstance(chart, Curves):
        is_disturbed = any(point and point.hollow for curve in chart.curves for point in curve.points)
        return [*(curve.name for curve in chart.curves), *([_DISTURBED] if is_disturbed else [])]
    if isinstance(chart, Timeline) and chart.measured:
        names = ["adjusted, with 99% interval", "as measured"]
        if any(step.point.is_disturbed for step in chart.steps):
            names.append(_DISTURBED)
        if other_statuses := sorted({step.point.status for step in chart.steps} - {"ok"}):
            names.append(" or ".join(other_statuses))
        return names
    return []


def height(chart: Chart, width: int) -> Height:
    """Return the height that the chart needs when it is `width` characters wide."""
    if isinstance(chart, Tracks):
        lines = sum(len(_track_words(track, width)) + 0.3 + _track_height(track) for track in chart.tracks)
        return Height(lines, _X_AXIS_LINES)
    names = _legend_names(chart)
    return Height(_PLOT_LINES, _X_AXIS_LINES + (_legend_lines(names, width) if names else 0))


def draw(axes: Axes, chart: Chart, width: int) -> Tooltips:
    """Draw the chart into empty axes that are `width` characters wide, and return the tooltips of its markers."""
    axes.set_frame_on(False)
    axes.set_axisbelow(True)
    axes.tick_params(bottom=False, left=False, pad=1, labelcolor=COLOURS["soft"])
    match chart:
        case Tracks():
            return _draw_tracks(axes, chart, width)
        case Scatter():
            return _draw_scatter(axes, chart, width)
        case Curves():
            return _draw_curves(axes, chart, width)
        case Timeline():
            return _draw_timeline(axes, chart, width)
