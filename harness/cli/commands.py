"""What each command does and prints. Each returns its exit status."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console

from harness.backends import registry
from harness.cli.display import Display
from harness.report import calibration, page, terminal
from harness.runner import plan as planning
from harness.runner import survey
from harness.runner.workers import Crew
from harness.store import runs as store
from suites import _catalog


def _print_json(**content: Any) -> None:
    print(json.dumps(content, indent=1, allow_nan=False))


def _near(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path


def _has_finding(plan: planning.Plan, run: store.Run) -> bool:
    named = {backend.name for backend in plan.backends if backend.by_name}
    return any(row.status != "ok" and (row.status != "unavailable" or row.backend in named) for row in run.rows)


def race(as_json: bool, command: list[str], **options: Any) -> int:
    plan = planning.make(**options)
    from harness import pipeline  # SciPy takes a moment to import, which a bad argument need not wait for

    try:
        with Display() as display:
            run = pipeline.execute(plan, display, command)
        status = int(not plan.timed and _has_finding(plan, run))
    except pipeline.Interrupted as interruption:
        run, status = interruption.run, 130
    links = [f"Results: {_near(run.folder)}", f"Report: {_near(page.write([run], plan.reports))}"]
    terminal.show(run, Console(stderr=as_json), links)
    if as_json:
        extra = calibration.figures(run) | {"warnings": run.info["warnings"]} if plan.kind == "calibrate" else {}
        _print_json(run=run.id, results=[asdict(row) for row in run.rows], **extra)
    return status


def report(as_json: bool, runs: Sequence[str], results: str, reports: str) -> int:
    folder = planning.writable_folder("--reports", reports)
    found = {run.id: run for run in (store.read(name, Path(results).expanduser()) for name in runs or ["latest"])}
    path = _near(page.write(list(found.values()), folder))
    if as_json:
        _print_json(runs=list(found), report=str(path))
    else:
        for run in found.values():
            terminal.show(run, Console(), [f"Report: {path}"])
    return 0


def catalogue(as_json: bool, device: str | None) -> int:
    planning.require_device(device)
    with Crew(threads=1) as crew:
        found = survey.take(crew, [planning.BackendSpec(name) for name in registry.names()], device)
    models = [
        {"name": name, "size": "{}x{}".format(*entry.size), "summary": entry.summary}
        for name, entry in _catalog.MODELS.items()
    ]
    backends = [
        {"name": name, "available": not facts.unavailable, "version": facts.version, "reason": facts.unavailable}
        for name, facts in found.backends.items()
    ]
    if as_json:
        _print_json(suites=_catalog.SUITES, models=models, device=found.device, backends=backends)
        return 0
    sections = {
        "Suites": {name: ", ".join(members) for name, members in _catalog.SUITES.items()},
        "Models": {model["name"]: f"{model['size']:<9} {model['summary']}" for model in models},
        f"Backends on {found.device}": {
            name: facts.version or f"unavailable: {facts.unavailable}" for name, facts in found.backends.items()
        },
    }
    blocks = (
        "\n".join([title, *(f"  {name:<15} {text}" for name, text in lines.items())])
        for title, lines in sections.items()
    )
    print("\n\n".join(blocks))
    return 0
