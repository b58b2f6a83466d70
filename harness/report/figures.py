"""Results as matplotlib figures. Each function draws into an empty figure, and sets its size."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from harness.core.bisection import Bisection
from harness.core.errors import BadInput
from harness.core.rows import Row, Sample, variant_of
from harness.report import answers, cells, charts, sweeps
from harness.report.ownership import FIGURE_MARK
from harness.results.history import HistoryStep

_MOST_PANELS = 48
_LONGEST_LABEL = 36  # characters
_WIDTH, _LINE = 9.0, 0.3  # inches, of a figure and of one backend's line in it
_PANEL = (5.5, 3.6)
_BLUE, _ORANGE, _GREY, _RED, _GRID = "#0b63ad", "#a84a05", "#525c6b", "#b3261e", "#d9dee6"
_MARKERS = "osD^vP"
# Text stays text, and the same figure gives the same file.
_SAVING: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "torchderby", "pdf.fonttype": 42}
_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": FIGURE_MARK},
    "pdf": {"Creator": FIGURE_MARK, "CreationDate": None},
    "svg": {"Creator": FIGURE_MARK, "Date": None},
}


class NothingToDraw(BadInput):
    """The rows lack what this kind of figure shows."""


def _text(words: str, longest: int = 80) -> str:
    """Short enough to leave room for the plot. Unescaped, what lies between two dollar signs would be a formula."""
    if len(words) > longest:
        words = words[: longest - 1] + "…"
    return cells.printable(words).replace("$", r"\$")


def _panels(figure: Figure, count: int, size: tuple[float, float] = _PANEL) -> list[Axes]:
    if count > _MOST_PANELS:
        raise BadInput(f"that takes {count} panels, and the limit is {_MOST_PANELS}; give harness.plot fewer rows")
    columns = min(count, 2)
    lines = math.ceil(count / columns)
    figure.set_size_inches(columns * size[0], lines * size[1])
    figure.set_layout_engine("constrained")
    panels = [figure.add_subplot(lines, columns, index + 1) for index in range(count)]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_axisbelow(True)
    return panels


def _title(axes: Axes, name: str, setting: str) -> None:
    axes.set_title(_text(name) + "\n" + _text(setting), loc="left", fontsize="medium")


def _log_x(axes: Axes, scale: charts.Scale, unit: str = "") -> None:
    axes.set_xscale("log")
    axes.set_xticks(scale.tick_values(), [text + unit for _, text in scale.ticks()])
    axes.set_xlim(scale.low, scale.high)
    axes.minorticks_off()
    axes.grid(axis="x", color=_GRID)


def _by_title(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each model's rows, the fastest first."""
    groups: dict[str, list[Row]] = {row.title: [] for row in rows}
    for row in sorted(rows, key=answers.place):
        groups[row.title].append(row)
    return groups


def speedups(figure: Figure, rows: Sequence[Row]) -> None:
    """One line for each correct backend, under its model's name, on a scale that all models share."""
    if not (shown := charts.marked(rows)):
        raise NothingToDraw("no row has a speed-up: that needs a correct, timed backend besides the baseline")
    groups = _by_title(shown)
    (axes,) = _panels(figure, 1, (_WIDTH, 0.8 + _LINE * (len(shown) + len(groups))))
    beside, place = axes.get_yaxis_transform(), 0
    for own in groups.values():
        heading = _text(f"{own[0].model} ({cells.setting(own[0])})", 100)
        backing = {"facecolor": "white", "edgecolor": "none", "pad": 2}
        axes.text(0, place, heading, transform=beside, va="center", weight="bold", bbox=backing)
        for row in own:
            place += 1
            colour = {"faster": _BLUE, "slower": _ORANGE}.get(row.verdict or "", _GREY)
            if row.speedup_low and row.speedup_high:
                axes.plot([row.speedup_low, row.speedup_high], [place, place], color=colour, linewidth=2.5)
            axes.plot([row.speedup or 1], [place], "o", color=colour, mfc="white" if colour == _GREY else colour)
            axes.text(
                -0.01, place, _text(answers.credited(row), _LONGEST_LABEL), transform=beside, ha="right", va="center"
            )
            axes.text(1.01, place, charts.speedup_text(row), transform=beside, va="center", color=colour)
        place += 1
    axes.axvline(1, color="black", linewidth=1)
    _log_x(axes, charts.speedup_scale(rows), "×")
    axes.set(ylim=(place - 0.3, -0.6), yticks=[])
    axes.spines["left"].set_visible(False)
    baselines = " or ".join(dict.fromkeys(map(answers.baseline, shown)))
    axes.set_xlabel(_text(f"speed-up over {baselines}, with 95% interval (right is faster)"))


def calls(figure: Figure, rows: Sequence[Row], samples: Mapping[str, Sequence[Sample]]) -> None:
    """A panel for each model, with a histogram for each correct backend."""
    groups = [times for own in _by_title(rows).values() if (times := charts.call_times(own, samples))]
    if not groups:
        raise NothingToDraw("no correct row has timed calls")
    height = 1.2 + 2 * _LINE * max(map(len, groups))
    for axes, times in zip(_panels(figure, len(groups), (6.5, height)), groups, strict=True):
        scale = charts.Scale.logarithmic(time for _, own in times for time in own)
        edges = np.geomspace(scale.low, scale.high, charts.BINS + 1)
        for index, (row, own) in enumerate(times):
            counts = np.histogram(own, edges)[0]
            heights = np.where(counts, np.maximum(0.8 * counts / counts.max(), 0.05), 0)  # a single call still shows
            axes.stairs(heights - index, edges, baseline=-index, fill=True, color=_BLUE, alpha=0.6)
            axes.vlines(row.latency_ms or 0, -index, 0.85 - index, color="black", linewidth=1)
        labels = [
            f"{_text(row.label, _LONGEST_LABEL)}\n{cells.figure(row.latency_ms)} ms, {len(own):,} calls"
            for row, own in times
        ]
        axes.set_yticks([0.4 - index for index in range(len(times))], labels)
        axes.tick_params(left=False)
        _log_x(axes, scale)
        axes.set_xlabel("time of a call (ms); the line is the median")
        _title(axes, times[0][0].model, cells.setting(times[0][0]))


def sweep(figure: Figure, rows: Sequence[Row]) -> None:
    """Latency against throughput, with a line for each backend through the values of an axis."""
    groups = [(axis, own) for axis, own in sweeps.groups(rows) if len(sweeps.values(charts.timed(own), axis)) > 1]
    if not groups:
        raise NothingToDraw("these rows are no sweep: time several values of an axis, as with --batch 1,4,16")
    names = list(dict.fromkeys(row.label for row in charts.timed(rows)))
    for axes, (axis, own) in zip(_panels(figure, len(groups)), groups, strict=True):
        steps, lines = sweeps.values(own, axis), {}
        for name in dict.fromkeys(row.label for row in charts.timed(own)):
            found = {row.axes[axis]: row for row in charts.timed(own) if row.label == name}
            # NaN leaves a gap at a value where the backend was not correct.
            latency = [found[step].latency_ms or math.nan if step in found else math.nan for step in steps]
            rate = [found[step].throughput or math.nan if step in found else math.nan for step in steps]
            look = names.index(name)
            (lines[name],) = axes.plot(rate, latency, marker=_MARKERS[look % len(_MARKERS)], color=f"C{look}")
            for step, point in zip(steps, zip(rate, latency, strict=True), strict=True):
                axes.annotate(str(step), point, (-5, 4), textcoords="offset points", ha="right", size="small")
        axes.legend(list(lines.values()), list(map(_text, lines)), frameon=False)
        axes.margins(0.08)
        axes.set(xlabel="throughput (examples per second)", ylabel="median call (ms)", xlim=(0, None), ylim=(0, None))
        axes.grid(color=_GRID)
        _title(axes, f"{own[0].model}, by {axis}", cells.setting(own[0], axis))


def _case_history(axes: Axes, steps: Sequence[HistoryStep]) -> None:
    places, on_the_axis = range(len(steps)), axes.get_xaxis_transform()
    measured = [step.latency.value if step.latency else math.nan for step in steps]
    adjusted = [step.adjusted.value if step.adjusted else math.nan for step in steps]
    axes.plot(places, adjusted, "o-", color=_BLUE, markersize=4, label="adjusted for the machine, 99% interval")
    axes.plot(places, measured, ".", color=_GREY, label="as measured")
    for place, step in enumerate(steps):
        if (span := step.adjusted) and span.low and span.high:
            axes.vlines(place, span.low, span.high, color=_BLUE, alpha=0.45)
        if step.point.status != "ok":
            axes.text(place, 0.02, step.point.status, transform=on_the_axis, color=_RED, rotation=90, ha="center")
        if step.upgrades:
            axes.axvline(place - 0.5, color=_GREY, linestyle="--", linewidth=1)
            versions = _text(cells.upgrades(step.upgrades), _LONGEST_LABEL)
            axes.text(place - 0.45, 0.02, versions, transform=on_the_axis, rotation=90, size="small", color=_GREY)
    if scale := charts.timeline_scale([span for step in steps for span in (step.adjusted, step.latency)]):
        axes.set_ylim(scale.low, scale.high + 0.2 * (scale.high - scale.low))  # with room for the legend
    ticks = [int(one) for one in MaxNLocator(3, integer=True).tick_values(0, len(steps)) if one in places]
    axes.set_xticks(ticks, [steps[tick].summary.started[:10] for tick in ticks])
    axes.set(xlim=(-0.7, len(steps) - 0.3), xlabel="runs, in order", ylabel="time of a call (ms)")
    axes.grid(axis="y", color=_GRID)
    axes.legend(frameon=False, fontsize="small", loc="upper left")
    _title(axes, steps[0].point.case, steps[0].summary.machine)


def history(figure: Figure, rows: Sequence[Row], series: Mapping[tuple[str, str], Sequence[HistoryStep]]) -> None:
    """A panel for each row's case on its machine, from all the stored runs."""
    found = [series.get(key, ()) for key in dict.fromkeys((row.machine, row.case) for row in rows)]
    if not (timed := [steps for steps in found if any(step.latency for step in steps)]):
        raise NothingToDraw("these rows have no history: only finished runs without --quick count")
    for axes, steps in zip(_panels(figure, len(timed)), timed, strict=True):
        _case_history(axes, steps)


def bisection(figure: Figure, found: Bisection) -> None:
    """Each step at its candidate: its time over the good end's, or if times were not the matter, its status."""
    (axes,) = _panels(figure, 1, (max(_PANEL[0], 0.5 * len(found.candidates)), _PANEL[1]))
    timed, looks = found.steps[1].ratio is not None, {"good": (_BLUE, "o"), "bad": (_RED, "s"), "skipped": (_GREY, "x")}
    statuses = list(dict.fromkeys(step.status for step in found.steps))
    for number, step in enumerate(found.steps, 1):
        place, (colour, marker) = found.candidates.index(step.candidate), looks[step.side]
        height = 100 * ((step.ratio or 1) - 1) if timed else statuses.index(step.status)
        if timed and step.low and step.high:
            axes.vlines(place, 100 * (step.low - 1), 100 * (step.high - 1), color=colour)
        if not timed or step.ratio or not place:
            axes.plot([place], [height], marker, color=colour)
        label = f"{number}: {step.side if step.status == 'ok' or not timed else step.status}"
        axes.annotate(label, (place, height), (5, 5), textcoords="offset points", size="small", color=colour)
    if found.last_good and found.first_bad:
        axes.axvspan(*map(found.candidates.index, (found.last_good, found.first_bad)), color=_GRID, alpha=0.5, lw=0)
    if timed:
        axes.axhline(0, color="black", linewidth=1)
        axes.set_ylabel("time over the good end (%), 95% interval")
    else:
        axes.set_yticks(range(len(statuses)), statuses)
    variant = variant_of(found.candidates[0])
    names = [_text(name.removeprefix(variant).lstrip("=@"), _LONGEST_LABEL) for name in found.candidates]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.margins(y=0.2)
    axes.set_xlim(-0.5, len(names) + 0.1)
    _title(axes, variant, "the steps in their order; the change lies in the shaded range" if found.change else "")


def to_file(draw: Callable[[Figure], None], extension: str) -> bytes:
    figure, file = Figure(), io.BytesIO()
    draw(figure)
    with matplotlib.rc_context(_SAVING), warnings.catch_warnings():
        if extension == "svg":  # the viewer draws its text, in fonts of its own
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format=extension, dpi=150, metadata=_METADATA[extension])
    return file.getvalue()
