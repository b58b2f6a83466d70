"""Collects the stored data that each figure needs, and writes a run's figures beside its page."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from harness.core.errors import BadInput, did_you_mean
from harness.core.rows import Row
from harness.report import ownership, public
from harness.results import history
from harness.results.files import write_if_changed
from harness.results.privacy import Scrubber
from harness.results.run_index import RunIndex
from harness.results.runs import Run

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _series(rows: Sequence[Row], results: Path) -> dict[tuple[str, str], list[history.HistoryStep]]:
    """Return the history of each machine and case, from the full runs that have any of the rows' models."""
    index = RunIndex(results, warn=lambda _: None)
    models = {row.model for row in rows}
    summaries = [summary for summary in index.newest_first() if summary.full and not models.isdisjoint(summary.models)]
    runs = filter(None, map(index.open, reversed(summaries)))
    scrub = Scrubber(published=True)
    return history.series(
        [history.record(public.shown(part, scrub, private=False)) for run in runs for part in run.parts]
    )


def drawer(kind: str, rows: Sequence[Row], run: Run | None, results: Path) -> "Callable[[Figure], None]":
    """Return a function that draws the rows into an empty figure. `kind` is one of `ownership.FIGURES`.

    `run` is the stored run that the rows come from, if it is known. This function and the returned function both raise
    `BadInput` if the rows do not suit the figure.
    """
    if kind not in ownership.FIGURES:
        hint = did_you_mean(kind, ownership.FIGURES) or f"the kinds are {', '.join(ownership.FIGURES)}"
        raise BadInput(f"unknown kind of figure {kind!r}: {hint}")
    from harness.report import figures  # matplotlib is slow to import

    if kind == "history":
        names = public.case_names(rows)  # The figure shows each `case`, and is written beside the published pages.
        renamed = [replace(row, case=names.get(row.case, row.case)) for row in rows]
        return partial(figures.history, rows=renamed, series=_series(rows, results))
    if len({(row.case, row.platform) for row in rows}) < len(rows) or len({row.platform for row in rows}) > 1:
        raise BadInput(
            "these rows come from several runs or machines, whose times cannot share a figure; choose one run"
        )
    if kind != "calls":
        return partial(figures.speedups if kind == "speedups" else figures.sweep, rows=rows)
    if run is None:
        raise BadInput("the timed calls are stored with the run: give its id or folder, or the rows of harness.run")
    return partial(figures.calls, rows=rows, samples=run.part_of(rows[0]).samples if rows else {})


def write(run: Run, kinds: Sequence[str], extensions: Sequence[str], reports: Path) -> list[Path]:
    """Write the run's figures into the folder of its page, and return their paths.

    The page must be written first. A figure for which the run has no data is skipped.
    """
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
