"""Arranges charts as matplotlib figures. Each function draws into an empty figure, and sets the figure's size."""

import io
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.core.bisection import Bisection
from harness.core.errors import BadInput
from harness.core.rows import Row, Sample, variant_of
from harness.report import answers, cells, charts, drawing, sweeps
from harness.report.drawing import COLOURS, plain_text
from harness.report.ownership import FIGURE_MARK
from harness.results.history import HistoryStep

_MOST_PANELS = 48
_LONGEST_LABEL = 36  # characters
_PANEL_WIDTH = 5.5  # inches
_LINE_HEIGHT = 0.22  # inches
_CHARACTERS_PER_INCH = 12
_TITLE_LINES = 2
# With these settings, text is saved as text, and the same figure always gives the same file.
_SAVE_SETTINGS: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "torchderby", "pdf.fonttype": 42}
_METADATA: dict[str, dict[str, str | None]] = {
    "png": {"Software": FIGURE_MARK},
    "pdf": {"Creator": FIGURE_MARK, "CreationDate": None},
    "svg": {"Creator": FIGURE_MARK, "Date": None},
}


class NothingToDraw(BadInput):
    """The rows lack the data that the requested figure shows."""


class _Panel(NamedTuple):
    chart: charts.Chart
    title: str = ""
    subtitle: str = ""


def _set_title(axes: Axes, title: str, subtitle: str) -> None:
    axes.set_title(plain_text(title) + "\n" + plain_text(subtitle), loc="left", fontsize="medium")


def _draw_panels(figure: Figure, panels: Sequence[_Panel], panel_width: float = _PANEL_WIDTH) -> None:
    """Draw the panels in at most two columns, each `panel_width` inches wide."""
    if len(panels) > _MOST_PANELS:
        raise BadInput(
            f"this figure needs {len(panels)} panels, and the limit is {_MOST_PANELS}; give harness.plot fewer rows"
        )
    columns = min(len(panels), 2)
    grid_rows = math.ceil(len(panels) / columns)
    characters = int(_CHARACTERS_PER_INCH * panel_width)
    lines = max(sum(drawing.height(panel.chart, characters)) + _TITLE_LINES * bool(panel.title) for panel in panels)
    figure.set_size_inches(columns * panel_width, grid_rows * lines * _LINE_HEIGHT)
    figure.set_layout_engine("constrained")
    for number, panel in enumerate(panels, 1):
        axes = figure.add_subplot(grid_rows, columns, number)
        drawing.draw(axes, panel.chart, characters)
        if panel.title:
            _set_title(axes, panel.title, panel.subtitle)


def _by_title(rows: Sequence[Row]) -> list[list[Row]]:
    """Group the rows by model and setting, with the fastest row first in each group."""
    groups: dict[str, list[Row]] = {row.title: [] for row in rows}
    for row in sorted(rows, key=answers.place):
        groups[row.title].append(row)
    return list(groups.values())


def speedups(figure: Figure, rows: Sequence[Row]) -> None:
    """Draw the speed-up of each correct backend under its model's name. All models share one panel."""
    ordered = [row for group in _by_title(rows) for row in group]
    if not (chart := charts.speedups(ordered, rows, with_headings=True)):
        raise NothingToDraw("no row has a speed-up: that needs a correct, timed backend besides the baseline")
    _draw_panels(figure, [_Panel(chart)], panel_width=7)


def calls(figure: Figure, rows: Sequence[Row], samples: Mapping[str, Sequence[Sample]]) -> None:
    """Draw a panel for each model, with a histogram of the timed calls of each correct backend."""
    panels = [
        _Panel(chart, group[0].model, cells.setting(group[0]))
        for group in _by_title(rows)
        if (chart := charts.calls(group, samples))
    ]
    if not panels:
        raise NothingToDraw("no correct row has timed calls")
    _draw_panels(figure, panels, panel_width=6.5)


def sweep(figure: Figure, rows: Sequence[Row]) -> None:
    """Draw a panel of latency against throughput for each sweep in the rows."""
    panels = [
        _Panel(swept.latency_against_throughput(), f"{swept.model}, by {swept.axis}", swept.setting)
        for swept in sweeps.of(rows)
    ]
    if not panels:
        raise NothingToDraw("these rows are not a sweep: time several values of an axis, as with --batch 1,4,16")
    _draw_panels(figure, panels)


def history(figure: Figure, rows: Sequence[Row], series: Mapping[tuple[str, str], Sequence[HistoryStep]]) -> None:
    """Draw a panel for each row's case, with its time in every stored run on the row's machine."""
    panels = [
        _Panel(chart, case, machine)
        for machine, case in dict.fromkeys((row.machine, row.case) for row in rows)
        if (chart := charts.time_history(series.get((machine, case), ())))
    ]
    if not panels:
        raise NothingToDraw("these rows have no history: only finished runs without --quick count")
    _draw_panels(figure, panels)


def bisection(figure: Figure, result: Bisection) -> None:
    """Draw each step of a bisection above its candidate.

    The y axis is the change in time from the good end, or the status if the search was for a change of status.
    """
    figure.set_size_inches(max(_PANEL_WIDTH, 0.5 * len(result.candidates)), 3.6)
    figure.set_layout_engine("constrained")
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    is_timed = result.steps[1].ratio is not None
    styles = {"good": (COLOURS["blue"], "o"), "bad": (COLOURS["red"], "s"), "skipped": (COLOURS["soft"], "x")}
    statuses = list(dict.fromkeys(step.status for step in result.steps))
    for number, step in enumerate(result.steps, 1):
        x = result.candidates.index(step.candidate)
        y = 100 * ((step.ratio or 1) - 1) if is_timed else statuses.index(step.status)
        colour, marker = styles[step.side]
        if is_timed and step.low and step.high:
            axes.vlines(x, 100 * (step.low - 1), 100 * (step.high - 1), color=colour)
        if not is_timed or step.ratio or x == 0:
            axes.plot([x], [y], marker, color=colour)
        label = f"{number}: {step.side if step.status == 'ok' or not is_timed else step.status}"
        axes.annotate(label, (x, y), (5, 5), textcoords="offset points", size="small", color=colour)
    if result.last_good and result.first_bad:
        ends = map(result.candidates.index, (result.last_good, result.first_bad))
        axes.axvspan(*ends, color=COLOURS["line"], alpha=0.5, lw=0)
    if is_timed:
        axes.axhline(0, color="black", linewidth=1)
        axes.set_ylabel("time over the good end (%), 95% interval")
    else:
        axes.set_yticks(range(len(statuses)), statuses)
    variant = variant_of(result.candidates[0])
    names = [plain_text(name.removeprefix(variant).lstrip("=@"), _LONGEST_LABEL) for name in result.candidates]
    axes.set_xticks(range(len(names)), names, rotation=45, ha="right")
    axes.margins(y=0.2)
    axes.set_xlim(-0.5, len(names) + 0.1)
    _set_title(
        axes, variant, "Steps are numbered in order. The change is in the shaded range." if result.change else ""
    )


def to_file(draw: Callable[[Figure], None], extension: str) -> bytes:
    """Call `draw` on a new figure, and return the contents of a PNG, PDF or SVG file."""
    figure = Figure()
    draw(figure)
    file = io.BytesIO()
    with matplotlib.rc_context(_SAVE_SETTINGS), warnings.catch_warnings():
        if extension == "svg":  # the viewer draws the text in its own fonts
            warnings.filterwarnings("ignore", "Glyph .* missing from")
        figure.savefig(file, format=extension, dpi=150, metadata=_METADATA[extension])
    return file.getvalue()
