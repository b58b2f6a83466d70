"""Writes the page of a run, of several runs, or of a comparison. A page is one HTML file that loads nothing else."""

import base64
import hashlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from harness.core import digest
from harness.core.rows import Row
from harness.report import (
    answers,
    boxes,
    cells,
    changes,
    charts,
    decisions,
    diagnoses,
    next_steps,
    ownership,
    part_lists,
    public,
    sweeps,
    tuning,
)
from harness.results import decision
from harness.results.compare.outcome import Comparison
from harness.results.files import write_if_changed
from harness.results.privacy import Scrubber
from harness.results.runs import Run

if TYPE_CHECKING:
    from harness.report.inline_svg import PageCharts

TEMPLATES = Path(__file__).with_name("templates")


def history_path(machine: str, case: str) -> str:
    """Return the path of the case's history page within the site."""
    return f"history/{digest.slug(machine)}/{digest.slug(case)}.html"


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    style, script = ((TEMPLATES / name).read_text(encoding="utf-8") for name in ("style.css", "page.js"))
    environment.globals |= {
        "answers": answers,
        "cells": cells,
        "part_lists": part_lists,
        "changes": changes,
        "charts": charts,
        "decision": decision,
        "decisions": decisions,
        "history_path": history_path,
        "next_steps": next_steps,
        "sweeps": sweeps,
        "tuning": tuning,
        "style": Markup(style),
        "script": Markup(script),
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    return environment


def render(template: str, /, private: bool = False, **values: Any) -> str:
    """Return the HTML of a page. A `private` page shows the user's own text and images."""

    @cache
    def page_charts() -> "PageCharts":
        from harness.report.inline_svg import PageCharts  # matplotlib is slow to import, and some pages have no chart

        return PageCharts()

    def draw(chart: charts.Chart) -> Markup | None:
        """Return the chart as SVG, or None without matplotlib, which a stock GPU image lacks."""
        return Markup(page_charts().svg(chart)) if find_spec("matplotlib") else None

    return _environment().get_template(f"{template}.jinja").render(private=private, draw=draw, **values)


@dataclass(frozen=True)
class Section:
    """The part of a page that shows one run."""

    run: Run
    logs: dict[str, str]  # the text of each log that may be published, by case
    prefix: str  # keeps the run's anchors and file names apart from those of the page's other runs
    private: bool
    results_link: str | None  # the relative link from the page to the run's folder
    histories: Mapping[str, str]  # the path of each case's history within the site, if the page is part of a site

    def anchor(self, name: str) -> str:
        return self.prefix + digest.slug(name)

    def diagnosis(self, row: Row) -> diagnoses.DiagnosisText:
        return diagnoses.of(self.run, row, withhold=not self.private and public.ran_own_code(self.run, row))

    def log_name(self, row: Row) -> str:
        return self.prefix + public.log_name(row)

    def log_excerpt(self, row: Row) -> diagnoses.LogExcerpt:
        return diagnoses.log_excerpt(row, self.logs[row.case])

    def drawing(self, row: Row) -> boxes.Drawing | None:
        """Return the drawing of the row's boxes. A public page leaves out the user's own image and its name."""
        return boxes.drawing(self.run, row, withhold=not self.private and public.saw_own_images(self.run, row))


def _link_to(run: Run, folder: Path) -> str | None:
    """Return the relative link from `folder` to the run, or None if it would name any folder above the results."""
    steps = Path(os.path.relpath(run.folder.resolve(), folder.resolve())).parts
    return quote("/".join(steps)) if sum(step != ".." for step in steps) <= 2 else None


def write(
    runs: Sequence[Run], reports: Path, private: bool = False, histories: Mapping[str, str] | None = None
) -> Path:
    """Write the page of these runs, and return its path. `histories` is as in `Section`."""
    folder = reports / (f"{runs[0].id}-and-{digest.of([run.id for run in runs])[:6]}" if runs[1:] else runs[0].id)
    ownership.require_free_for_run(folder)
    scrub = Scrubber(published=True)
    runs = [public.shown(part, scrub, private) for run in runs for part in run.parts]
    sections = [
        Section(
            run,
            public.logs(run, scrub, private),
            f"{run.id}-" if len(runs) > 1 else "",
            private,
            _link_to(run, folder),
            histories or {},
        )
        for run in runs
    ]
    # The page is written first, because it marks the downloads beside it as ours.
    files: dict[str, bytes | str] = {"index.html": render("runs.html", private, sections=sections)}
    for section in sections:
        log_names = {row.case: section.log_name(row) for row in section.run.rows if row.case in section.logs}
        files |= {section.prefix + name: content for name, content in public.downloads(section.run, log_names)}
        files |= {name: section.logs[case] for case, name in log_names.items()}
    for name, content in files.items():
        write_if_changed(folder / name, content)
    ownership.remove({*ownership.downloads_in(folder)} - {folder / name for name in files}, reports)
    return folder / "index.html"


def write_changes(comparison: Comparison, reports: Path, private: bool) -> Path:
    """Write the page of a comparison, and return its path."""
    ownership.require_free(reports, [name := f"{comparison.old.id}-to-{comparison.new.id}.html"])
    write_if_changed(reports / name, render("changes.html", private, comparison=comparison))
    return reports / name
