"""The report: one HTML file that needs nothing else."""

import base64
import shlex
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from harness.core import digest
from harness.report import answers, cells, drawing, plot
from harness.store.files import write_atomically
from harness.store.runs import Run

_LOG_CHARACTERS = 20_000


def write(runs: Sequence[Run], reports: Path) -> Path:
    """Write the page of these runs, and return its path. A single run's plot is also saved beside it."""
    name = runs[0].id if len(runs) == 1 else f"{runs[0].id}-and-{digest.of([run.id for run in runs])[:6]}"
    plots = {run.id: image for run in runs if (image := plot.speedups(run))}
    environment = Environment(
        loader=PackageLoader("harness.report", "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    html = environment.get_template("page.html.jinja").render(
        runs=runs,
        plots={run_id: base64.b64encode(image).decode() for run_id, image in plots.items()},
        answers=answers,
        cells=cells,
        drawing_of=drawing.of,
        quote=shlex.join,
        log_of=lambda run, row: (run.read_file(row.log) or "")[-_LOG_CHARACTERS:],
    )
    if name in plots:
        write_atomically(reports / name / "speedups.svg", plots[name])
    write_atomically(reports / name / "index.html", html)
    return reports / name / "index.html"
