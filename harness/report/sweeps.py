"""The charts of a sweep, which is a run over several values of the batch, the size, the threads or a named axis."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from harness.core.rows import Row
from harness.report import cells, charts

_LABELS = {"latency_ms": "median call (ms)", "throughput": "examples per second"}  # by field of `Row`


@dataclass(frozen=True)
class Sweep:
    """The rows of one model that differ only in their backend and in the value of `axis`."""

    axis: str
    rows: list[Row]
    backends: list[str]  # the labels of all correct backends in the run, in the order that selects their line styles

    @property
    def model(self) -> str:
        return self.rows[0].model

    @property
    def setting(self) -> str:
        return cells.setting(self.rows[0], self.axis)

    def against_axis(self) -> list[charts.Curves]:
        """Chart the latency, and the throughput if the rows have one, against the evenly spaced values of the axis."""

        def point(field: str, index: int, row: Row) -> charts.Point | None:
            if not (value := getattr(row, field)):
                return None
            name = f"{row.label}, {self.axis} {row.axes[self.axis]}: {cells.figure(value)}"
            return charts.Point(name, index, value, hollow=row.time_withheld, label=cells.figure(value))

        return [
            self._chart(partial(point, field), self.axis, label, steps_on_x=True)
            for field, label in _LABELS.items()
            if any(getattr(row, field) for row in charts.timed(self.rows))
        ]

    def latency_against_throughput(self) -> charts.Curves:
        def point(_: int, row: Row) -> charts.Point | None:
            if not (row.throughput and row.latency_ms):
                return None
            name = f"{row.label}, {self.axis} {row.axes[self.axis]}"
            return charts.Point(name, row.throughput, row.latency_ms, hollow=row.time_withheld)

        return self._chart(point, "throughput (examples per second)", _LABELS["latency_ms"], steps_on_x=False)

    def _chart(
        self, point: Callable[[int, Row], charts.Point | None], x_label: str, y_label: str, steps_on_x: bool
    ) -> charts.Curves:
        """Build a curve for each correct backend. `point` takes the index of a step and the backend's row there."""
        steps = sorted({row.axes[self.axis] for row in self.rows}, key=_sort_key)
        by_backend: dict[str, list[charts.Point | None]] = {}
        for row in charts.timed(self.rows):
            index = steps.index(row.axes[self.axis])
            by_backend.setdefault(row.label, [None] * len(steps))[index] = point(index, row)
        curves = [charts.Curve(name, self.backends.index(name), points) for name, points in by_backend.items()]
        return charts.Curves(curves, [str(step).replace("x", "×") for step in steps], x_label, y_label, steps_on_x)


def _sort_key(value: Any) -> tuple[int, str]:
    """Order numbers by their value, and sizes such as "64x48" by their area."""
    return math.prod(map(int, str(value).split("x"))), str(value)


def of(rows: Sequence[Row]) -> Iterator[Sweep]:
    """Yield each sweep in which correct rows were timed at two or more values of the axis."""
    backends = list(dict.fromkeys(row.label for row in charts.timed(rows)))
    for axis in dict.fromkeys(axis for row in rows for axis in row.axes):
        groups: dict[tuple[str, str], list[Row]] = {}
        for row in rows:
            if row.axes.get(axis):
                groups.setdefault((row.model, cells.setting(row, axis)), []).append(row)
        for group in groups.values():
            if len({row.axes[axis] for row in charts.timed(group)}) > 1:
                yield Sweep(axis, group, backends)
