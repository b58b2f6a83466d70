"""The commands that make a run, and those that show, publish or save a stored one. Each returns its exit status."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console

from harness import launch
from harness.cli.display import print_json, short_path, stored_runs, table_console, warn
from harness.cli.live import LiveProgress
from harness.core.errors import BadInput
from harness.core.paths import path_from
from harness.report import answers, next_steps, ownership, page, plotting, terminal
from harness.report.cells import printable
from harness.results import decision
from harness.results.runs import Run
from harness.runner import saving
from harness.runner.options import run_options, schema, values
from harness.runner.storing import opening, resume


def _show(runs: Sequence[Run], console: Console, links: list[str], advice: Sequence[str] = ()) -> None:
    """The answer comes first, and the command to give next comes last."""
    parts = [part for run in runs for part in run.parts]
    if len(parts) > 1:
        terminal.show_winners(parts, console)
    for part in parts:
        terminal.show(part, console, heading=f"{part.platform or part.id}:" if len(parts) > 1 else None)
    finishing = [f"To finish the run: {again}" for again in map(resume.finish_command, runs) if again]
    for line in (*links, *finishing, *advice):
        console.print(terminal.plain(line), soft_wrap=True)


def run_models(as_json: bool, kind: str, arguments: Mapping[str, Any], command: list[str]) -> int:
    """`run`, `check`, `explain` or `calibrate`. `command` is recorded in the run."""
    prepared = launch.prepare(kind, arguments)
    try:
        with LiveProgress() as progress:
            run = prepared.start(progress, command)
        nothing_fits = any(one.best is None for one in decision.of_parts(run))
        status = 1 if nothing_fits or (kind == "check" and answers.findings(run)) else 0
    except opening.Interrupted as interruption:
        run, status = interruption.run, 130
    links = [f"Results: {short_path(run.folder)}", f"Report: {short_path(launch.report(run, prepared.reports))}"]
    typed = schema.as_arguments(arguments)
    repeatable = (run.manifest.arguments or typed) if prepared.resumed else typed
    _show([run], table_console(as_json), links, next_steps.advice(run, repeatable) if run.manifest.finished else ())
    if as_json:
        extra = answers.calibration_figures(run) | {"warnings": run.manifest.warnings} if kind == "calibrate" else {}
        if run.manifest.plan.max_latency_ms:
            extra["decisions"] = [one.as_json() for one in decision.of_parts(run)]
        print_json(run=run.id, results=[asdict(row) for row in run.rows], **extra)
    return status


def _figure_formats(text: str | None) -> list[str]:
    formats = [] if text is None else list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
    for word in formats:
        if word not in ownership.FIGURE_FORMATS:
            raise BadInput(f"--figures {word!r} is not one of {', '.join(ownership.FIGURE_FORMATS)}")
    return formats


def report(
    as_json: bool, runs: Sequence[str], results: str, reports: str, include_private: bool, figures: str | None
) -> int:
    folder, index = values.writable_folder("--reports", reports), stored_runs(results)
    formats = _figure_formats(figures)
    found = list({run.id: run for run in map(index.find, runs or ["latest"])}.values())
    path, drawn = short_path(page.write(found, folder, include_private)), []
    if formats:
        for part in (part for run in found for part in run.parts):
            page.write([part], folder, include_private)  # figures lie beside the page of their own run
            drawn += [str(short_path(file)) for file in plotting.write(part, ownership.FIGURES, formats, folder)]
        if not drawn:
            warn("there is no figure to draw, since nothing correct was timed")
    if as_json:
        print_json(runs=[run.id for run in found], report=str(path), figures=drawn)
    else:
        _show(found, table_console(), [f"Report: {path}", *(f"Figure: {file}" for file in drawn)])
    return 0


def publish(as_json: bool, results: str, reports: str, include_private: bool) -> int:
    from harness.report import site

    published = site.publish(path_from(results), values.writable_folder("--reports", reports), warn, include_private)
    for warning in published.warnings:
        warn(warning)
    if as_json:
        print_json(
            runs=published.runs,
            site=str(short_path(published.index)),
            drawn=published.drawn,
            warnings=published.warnings,
        )
    else:
        print(f"Runs: {len(published.runs)}. Pages drawn: {len(published.drawn)}. Site: {short_path(published.index)}")
    return 0


def save(
    as_json: bool, run: str, model: str, backend: str, folder: str, results: str, cache: str | None, force: bool
) -> int:
    found = stored_runs(results).find(run, kinds=("run", "check"))
    saved = saving.save(
        found, model, backend, values.writable_folder("DIR", folder), run_options.cache_folder(cache), force
    )
    if as_json:
        print_json(run=found.id, case=saved.row.case, folder=str(short_path(saved.folder)), files=saved.files)
    else:
        script = shlex.quote(str(short_path(saved.folder) / "run.py"))
        script += f" {saved.operand}" if saved.operand else ""
        name = f"the dynamic {saved.row.precision} build of {saved.row.model}" if saved.row.dynamic else saved.row.title
        print(printable(f"Saved {name} on {saved.row.backend}, and verified it again. Try: python {script}"))
    return 0
