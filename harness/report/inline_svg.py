"""Turns a chart into an SVG element for a page. The chart is laid out for a phone, and grows on a wider screen."""

import io
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any
from xml.etree import ElementTree

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.report import drawing
from harness.report.charts import Chart

# Sizes are in the SVG's units. A unit is a point for matplotlib, and one CSS pixel on a screen that is 360 pixels wide.
_WIDTH = 304
_FONT_SIZE = 12
_LINE_HEIGHT = 16
_DIGIT_WIDTH = 7.7
_MARGIN = 8
_WIDTH_IN_CHARACTERS = 43
_POINTS_PER_INCH = 72
_SETTINGS: dict[Any, Any] = {
    "font.size": _FONT_SIZE,
    "text.color": drawing.COLOURS["ink"],
    "axes.labelcolor": drawing.COLOURS["soft"],
    "axes.titley": 1,  # saves matplotlib from measuring the axes to place a title
    "svg.fonttype": "none",  # keeps text as text
}
_NO_METADATA = dict.fromkeys(("Creator", "Date", "Format", "Type"))
_CSS_VARIABLES = {colour: f"var(--{name})" for name, colour in drawing.COLOURS.items()}
_COLOUR = re.compile("|".join(_CSS_VARIABLES))
_FONT_FAMILY = re.compile(r"font-family:[^;]*;? ?")
_XLINK_HREF = "{http://www.w3.org/1999/xlink}href"


def _left_margin(axes: Axes) -> float:
    """Estimate the room that the y axis needs. matplotlib's layout engines would measure it, at twice the time."""
    if not axes.yaxis.get_visible():
        return _MARGIN
    labels = axes.yaxis.get_major_formatter().format_ticks(list(axes.get_yticks()))
    return _MARGIN + _LINE_HEIGHT + _DIGIT_WIDTH * max(map(len, labels))


def _place(axes: Axes, height: drawing.Height) -> None:
    """Size the figure for a chart of this height, and position the axes and their labels in it."""
    plot_height = _LINE_HEIGHT * height.plot
    footer = _LINE_HEIGHT * height.footer
    total_height = _MARGIN + plot_height + footer
    left = _left_margin(axes)
    plot_width = _WIDTH - _MARGIN - left
    axes.figure.set(figwidth=_WIDTH / _POINTS_PER_INCH, figheight=total_height / _POINTS_PER_INCH)
    axes.set_position((left / _WIDTH, footer / total_height, plot_width / _WIDTH, plot_height / total_height))
    axes.xaxis.set_label_coords(0.5, -1.5 * _LINE_HEIGHT / plot_height)
    axes.yaxis.set_label_coords((_FONT_SIZE - left) / plot_width, 0.5)


def _for_html(document: str, description: str, tooltips: Mapping[str, Sequence[str]]) -> str:
    """Convert matplotlib's SVG document to an element that takes its colours and font from the page's style sheet.

    `tooltips` maps the id of a group to a text for each marker in the group.
    """
    svg = ElementTree.fromstring(document)
    for element in svg.iter():
        element.tag = element.tag.rpartition("}")[2]  # HTML has no namespaces
        element.tail = None
        if element.tag != "text":
            element.text = None  # indentation, and a style rule that would apply to the whole page
        if _XLINK_HREF in element.attrib:
            element.set("href", element.attrib.pop(_XLINK_HREF))
        if style := element.get("style"):
            element.set("style", _COLOUR.sub(lambda match: _CSS_VARIABLES[match[0]], _FONT_FAMILY.sub("", style)))
    for group in svg.findall(".//g[@id]"):
        texts = tooltips.get(group.attrib.pop("id"), ())  # every chart has the same group ids, so they are removed
        for marker, text in zip(group.findall(".//use"), texts, strict=False):
            ElementTree.SubElement(marker, "title").text = text
    svg.attrib = {"viewBox": svg.attrib["viewBox"], "role": "img", "aria-label": description}
    return ElementTree.tostring(svg, encoding="unicode")


class PageCharts:
    """Draws the charts of one page."""

    def __init__(self) -> None:
        self._count = 0
        self._axes_by_type: dict[type, Axes] = {}
        # A page must not depend on the user's matplotlib settings. Reading "backend" would import pyplot.
        defaults = (item for item in matplotlib.rcParamsDefault.items() if item[0] != "backend")
        self._settings = {key: value for key, value in defaults if matplotlib.rcParams[key] != value} | _SETTINGS

    def _empty_axes(self, chart: Chart) -> Axes:
        """Return the axes of the last chart of this type, emptied, because creating axes and ticks is slow."""
        if type(chart) not in self._axes_by_type:
            self._axes_by_type[type(chart)] = Figure(dpi=_POINTS_PER_INCH, frameon=False).add_axes((0, 0, 1, 1))
        axes = self._axes_by_type[type(chart)]
        for artist in filter(None, (*axes.lines, *axes.texts, *axes.collections, axes.get_legend())):
            artist.remove()
        return axes

    def svg(self, chart: Chart) -> str:
        """Return the chart as an `<svg>` element. The ids in it differ from those in the page's other charts."""
        self._count += 1
        settings: dict[Any, Any] = self._settings | {"svg.hashsalt": str(self._count)}
        document = io.StringIO()
        tooltips: dict[str, list[str]] = {}
        with matplotlib.rc_context(settings), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")  # the browser draws the text in its own fonts
            axes = self._empty_axes(chart)
            for line, texts in drawing.draw(axes, chart, _WIDTH_IN_CHARACTERS).items():
                line.set_gid(group_id := f"tooltips-{len(tooltips)}")
                tooltips[group_id] = texts
            _place(axes, drawing.height(chart, _WIDTH_IN_CHARACTERS))
            axes.figure.canvas.print_figure(document, format="svg", metadata=_NO_METADATA)
        return _for_html(document.getvalue(), chart.description, tooltips)
