"""The commands that make a run, and `report`, `publish`, `export` and `save`, which read stored runs."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from rich.console import Console

from harness import launch
from harness.cli.compare import rules_of
from harness.cli.display import print_json, short_path, stored_runs, table_console, warn
from harness.cli.live import LiveProgress
from harness.core.conclusion import Conclusion
from harness.core.errors import BadInput
from harness.core.paths import path_from
from harness.core.rows import RACES
from harness.report import answers, next_steps, ownership, page, plotting, public, terminal, tuning
from harness.report.cells import printable
from harness.results import decision
from harness.results import runs as stored
from harness.results.runs import Run
from harness.runner import saving
from harness.runner.options import run_options, schema, values
from harness.runner.storing import opening, resume


def _show(runs: Sequence[Run], console: Console, links: list[str], advice: Sequence[str] = ()) -> None:
    """Print the results of the runs, then the paths in `links`, and last the commands that the user may give next."""
    parts = [part for run in runs for part in run.parts]
    if len(parts) > 1:
        terminal.show_winners(parts, console)
    for part in parts:
        terminal.show(part, console, heading=f"{part.platform or part.id}:" if len(parts) > 1 else None)
    finishing = [f"To finish the run: {command}" for command in map(resume.finish_command, runs) if command]
    for line in (*links, *finishing, *advice):
        console.print(terminal.plain(line), soft_wrap=True)


def run_models(as_json: bool, verb: str, arguments: Mapping[str, Any], command: list[str]) -> int:
    """Make a run, write its report, print its results, and return the exit status.

    `verb` is any that makes a single run. `command` is the command line, which is stored with the run.
    """
    prepared = launch.prepare(verb, arguments)
    try:
        with LiveProgress() as progress:
            run = prepared.start(progress, command)
        checked = Conclusion.FAILED if verb == "check" and answers.findings(run) else Conclusion.PASSED
        status = Conclusion.of_all([checked, *(choice.conclusion for choice in decision.of_parts(run))]).exit_status
    except opening.Interrupted as interruption:
        run = interruption.run
        status = 130
    links = [f"Results: {short_path(run.folder)}", f"Report: {short_path(launch.report(run, prepared.reports))}"]
    typed_arguments = schema.as_arguments(arguments)
    run_arguments = (run.manifest.arguments or typed_arguments) if prepared.resumed else typed_arguments
    advice = next_steps.advice(run, run_arguments) if run.manifest.finished else ()
    _show([run], table_console(as_json), links, advice)
    if as_json:
        extra = answers.calibration_figures(run) | {"warnings": run.manifest.warnings} if verb == "calibrate" else {}
        if run.manifest.tuning:
            extra["tuning"] = tuning.as_json(run)
        if run.manifest.plan.max_latency_ms:
            extra["decisions"] = [part_decision.as_json() for part_decision in decision.of_parts(run)]
        print_json(run=run.id, results=[asdict(row) for row in run.rows], **extra)
    return status


def _figure_formats(text: str | None) -> list[str]:
    """Return the distinct file formats in the value of --figures."""
    formats = [] if text is None else list(dict.fromkeys(word.strip().lower() for word in text.split(",")))
    for word in formats:
        if word not in ownership.FIGURE_FORMATS:
            raise BadInput(f"--figures {word!r} is not one of {', '.join(ownership.FIGURE_FORMATS)}")
    return formats


def report(
    as_json: bool, runs: Sequence[str], results: str, reports: str, include_private: bool, figures: str | None
) -> int:
    """Write the page of the named runs, and their figures if --figures is given. Print the results again."""
    folder = values.writable_folder("--reports", reports)
    index = stored_runs(results)
    formats = _figure_formats(figures)
    selected_runs = list({run.id: run for run in map(index.find, runs or ["latest"])}.values())
    page_path = short_path(page.write(selected_runs, folder, include_private))
    figure_paths = []
    if formats:
        for part in (part for run in selected_runs for part in run.parts):
            page.write([part], folder, include_private)  # a run's figures are written beside that run's own page
            written = plotting.write(part, ownership.FIGURES, formats, folder)
            figure_paths += [str(short_path(file)) for file in written]
        if not figure_paths:
            warn("there is no figure to draw, since nothing correct was timed")
    if as_json:
        print_json(runs=[run.id for run in selected_runs], report=str(page_path), figures=figure_paths)
    else:
        _show(selected_runs, table_console(), [f"Report: {page_path}", *(f"Figure: {file}" for file in figure_paths)])
    return 0


def publish(
    as_json: bool, results: str, reports: str, include_private: bool, threshold: str, expected: str | None
) -> int:
    """Write a static site of all stored runs."""
    from harness.report import site

    folder = values.writable_folder("--reports", reports)
    published = site.publish(path_from(results), folder, warn, include_private, rules_of(threshold, expected))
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


def export(as_json: bool, folder: str, results: str) -> int:
    """Copy each stored run that `folder` lacks into it, in the form that may be published."""
    target = values.writable_folder("DIR", folder)
    if target.resolve() == path_from(results).resolve():
        raise BadInput(f"{folder} is the folder of --results, whose runs are never replaced; name another folder")
    if not (folders := stored_runs(results).folders()):
        raise BadInput(f"no run in {results}: make one with 'torchderby run', or give --results")
    exported = []
    for run in map(stored.read, folders):
        if not (target / run.id).exists():
            public.export(run, target)
            exported.append(run.id)
    if as_json:
        print_json(runs=exported, folder=str(short_path(target)))
    else:
        print(
            f"Runs exported: {len(exported)}. Already there: {len(folders) - len(exported)}. "
            f"Folder: {short_path(target)}"
        )
    return 0


def save(
    as_json: bool, run: str, model: str, backend: str, folder: str, results: str, cache: str | None, force: bool
) -> int:
    """Copy a build from a stored run into `folder`, and print how to try the saved build."""
    stored_run = stored_runs(results).find(run, verbs=(*RACES, "check"))
    saved = saving.save(
        stored_run, model, backend, values.writable_folder("DIR", folder), run_options.cache_folder(cache), force
    )
    if as_json:
        print_json(run=stored_run.id, case=saved.row.case, folder=str(short_path(saved.folder)), files=saved.files)
    else:
        usage = saved.usage.format(folder=shlex.quote(str(short_path(saved.folder))))
        name = f"the dynamic {saved.row.precision} build of {saved.row.model}" if saved.row.dynamic else saved.row.title
        print(printable(f"Saved {name} on {saved.row.backend}, and verified it again. {usage}"))
    return 0
