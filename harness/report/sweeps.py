"""Latency and throughput against the batch, the size, a named axis or the threads."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from harness.core.rows import Row
from harness.report import cells, charts
from harness.report.charts import Scale

_MEASURES = {"latency_ms": "median call (ms)", "throughput": "examples per second"}
_MOST_LABELS, _MOST_SIZES = 8, 3  # that fit under a plot on a phone
_LOOKS = 6  # pairs of a colour and a dash in the style sheet


class Point(NamedTuple):
    x: float
    y: float
    text: str


class Curve(NamedTuple):
    name: str
    look: int
    points: list[Point]
    links: list[tuple[Point, Point]]  # none across a value at which the backend was not correct


@dataclass(frozen=True)
class Sweep:
    """The axis's values stand in order, at even steps."""

    model: str
    setting: str
    axis: str
    measure: str
    ticks: list[tuple[float, str]]
    y: Scale
    curves: list[Curve]


def _extent(value: Any) -> tuple[int, str]:
    return math.prod(map(int, str(value).split("x"))), str(value)


def values(rows: Sequence[Row], axis: str) -> list[Any]:
    """The axis's values in these rows, in order."""
    return sorted({row.axes[axis] for row in rows}, key=_extent)


def groups(rows: Sequence[Row]) -> Iterator[tuple[str, list[Row]]]:
    """Each axis, with the rows of one model that differ only in it and in their backend."""
    for axis in dict.fromkeys(axis for row in rows for axis in row.axes):
        found: dict[tuple[str, str], list[Row]] = {}
        for row in rows:
            if row.axes.get(axis):
                found.setdefault((row.model, cells.setting(row, axis)), []).append(row)
        yield from ((axis, group) for group in found.values())


def _sweep(rows: Sequence[Row], axis: str, measure: str, names: list[str]) -> Sweep | None:
    steps = values(rows, axis)
    shown = [row for row in rows if row.status == "ok" and getattr(row, measure)]
    if len({row.axes[axis] for row in shown}) < 2:
        return None
    y, curves = Scale.from_zero(getattr(row, measure) for row in shown), []
    places = {value: charts.step_at(index, len(steps)) for index, value in enumerate(steps)}
    for name in dict.fromkeys(row.label for row in shown):
        own = {row.axes[axis]: getattr(row, measure) for row in shown if row.label == name}
        points = [
            Point(x, round(100 - y.at(own[value]), 2), f"{name}, {axis} {value}: {cells.figure(own[value])}")
            if value in own
            else None
            for value, x in places.items()
        ]
        links = [(one, other) for one, other in itertools.pairwise(points) if one and other]
        curves.append(Curve(name, names.index(name) % _LOOKS, [point for point in points if point], links))
    ticks = [(x, str(value).replace("x", "×")) for value, x in places.items()][
        :: math.ceil(len(steps) / (_MOST_SIZES if axis == "size" else _MOST_LABELS))
    ]
    return Sweep(rows[0].model, cells.setting(rows[0], axis), axis, _MEASURES[measure], ticks, y, curves)


def of(rows: Sequence[Row]) -> Iterator[Sweep]:
    names = list(dict.fromkeys(row.label for row in rows if row.status == "ok"))
    plots = (_sweep(group, axis, measure, names) for axis, group in groups(rows) for measure in _MEASURES)
    yield from filter(None, plots)
