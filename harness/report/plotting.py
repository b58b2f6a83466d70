"""Finds what each kind of figure needs in the stored runs, and writes a run's figures beside its page."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import BadInput, did_you_mean
from harness.core.rows import Row
from harness.report import ownership
from harness.results import history
from harness.results.files import write_if_changed
from harness.results.run_index import RunIndex
from harness.results.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _series(rows: Sequence[Row], results: Path) -> dict[tuple[str, str], list[history.HistoryStep]]:
    index, models = RunIndex(results, warn=lambda _: None), {row.model for row in rows}
    summaries = [one for one in index.newest_first() if one.full and not models.isdisjoint(one.models)]
    runs = filter(None, map(index.open, reversed(summaries)))
    return history.series([history.record(part) for run in runs for part in run.parts])


def drawer(kind: str, rows: Sequence[Row], run: Run | None, results: Path) -> "Callable[[Figure], None]":
    """A function that draws these rows, or raises `BadInput` if they lack what this kind shows. `run` has them."""
    if kind not in ownership.FIGURES:
        hint = did_you_mean(kind, ownership.FIGURES) or f"the kinds are {', '.join(ownership.FIGURES)}"
        raise BadInput(f"unknown kind of figure {kind!r}: {hint}")
    from harness.report import figures  # matplotlib is slow to import

    if kind == "history":
        return partial(figures.history, rows=rows, series=_series(rows, results))
    if len({(row.case, row.platform) for row in rows}) < len(rows) or len({row.platform for row in rows}) > 1:
        raise BadInput("these rows come from several runs or machines, whose times cannot share a figure; choose one")
    if kind != "calls":
        return partial(figures.speedups if kind == "speedups" else figures.sweep, rows=rows)
    if run is None:
        raise BadInput("the timed calls are stored with the run: give its id or folder, or the rows of harness.run")
    return partial(figures.calls, rows=rows, samples=run.part_of(rows[0]).samples if rows else {})


def write(run: Run, kinds: Sequence[str], extensions: Sequence[str], reports: Path) -> list[Path]:
    """Into the folder of the run's page, which must have been written. A kind that has nothing to show is left out."""
    from harness.report import figures

    written = []
    for kind in kinds:
        draw = drawer(kind, run.rows, run, run.folder.parent)
        with suppress(figures.NothingToDraw):
            for extension in extensions:
                ownership.require_free_for_figure(path := reports / run.id / f"{kind}.{extension}")
                write_if_changed(path, figures.to_file(draw, extension))
                written.append(path)
    return written
