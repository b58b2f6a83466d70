"""The steps of a run, in order, shared by the command and by `run`."""

from __future__ import annotations

import random
import secrets
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.core.rows import YARDSTICK_VERSION, Row
from harness.report import page
from harness.runner import machine, rounds, survey
from harness.runner import plan as planning
from harness.runner.heat import Heat
from harness.runner.lane import Lane
from harness.runner.ledger import Ledger
from harness.runner.lock import MachineLock
from harness.runner.plan import Name, Plan
from harness.runner.progress import Forecast, Progress
from harness.runner.workers import Crew
from harness.store import privacy, runs
from suites import _catalog

if TYPE_CHECKING:
    import pandas as pd


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after the run was opened. What was done is stored in `run`."""

    def __init__(self, run: runs.Run) -> None:
        super().__init__(f"what was done is stored in {run.folder}")
        self.run = run


def _describe(plan: Plan, heats: Sequence[Heat], found: survey.Survey) -> dict[str, Any]:
    """The plan as run.json holds it."""
    models = [
        {
            "name": model.name,
            "file": model.file and privacy.Scrubber()(privacy.portable(model.file)),
            "summary": None if model.file else _catalog.MODELS[model.name].summary,
            "weights": "own" if model.file else "synthetic",
            **heat.identity,
        }
        for model, heat in zip(plan.models, heats, strict=True)
    ]
    backends = [{"name": name, "version": facts.version, "note": facts.note} for name, facts in found.backends.items()]
    names = ("threads", "precision", "timeout_s", "quick", "inputs", "tolerance", "resolve", "budget_s")
    settings = {name: getattr(plan, name) for name in names} | {"slowdown": plan.backends[-1].slowdown or None}
    return {"models": models, "backends": backends, "device": found.device, "yardstick": YARDSTICK_VERSION, **settings}


def _warnings(plan: Plan) -> list[str]:
    budget = machine.thread_budget()
    if plan.timed and plan.threads > budget:
        return [f"{plan.threads} threads share {budget} CPUs, which slows some runtimes far more than others."]
    return []


def execute(plan: Plan, progress: Progress, command: Sequence[str] | None) -> runs.Run:
    """Plan, reference, export, build, verify, time and store."""
    lock = MachineLock(plan.lock, progress)
    with Crew(plan.threads, progress.tick) as crew:
        progress.stage("finding the backends", None)
        with lock.building():
            found = survey.take(crew, plan.backends, plan.device)
        platform = machine.platform_of(found.torch)
        heats = []
        for model in plan.models:  # all of them first, so that bad input is found before any build
            progress.stage(f"{model.name}: loading", None)
            with lock.building():
                heats.append(Heat(plan, model, crew, found, platform))

        seed = secrets.randbits(32)
        stored = runs.create(
            plan.results,
            kind=plan.kind,
            command=command and list(map(privacy.Scrubber(), map(privacy.portable, command))),
            plan=_describe(plan, heats, found),
            seed=seed,
            warnings=_warnings(plan),
            **platform,
        )
        files = [*(model.file for model in plan.models), *(backend.file for backend in plan.backends)]
        ledger = Ledger(stored, progress, [crew.scratch, plan.cache, *(Path(file).parent for file in files if file)])
        try:
            _run_heats(plan, heats, lock, ledger, Forecast(progress), random.Random(seed))
        except KeyboardInterrupt:
            raise Interrupted(stored) from None
        stored.update(finished=True)
        return stored


def _run_heats(
    plan: Plan, heats: list[Heat], lock: MachineLock, ledger: Ledger, forecast: Forecast, shuffler: random.Random
) -> None:
    field = {heat: [Lane(heat, backend, ledger) for backend in plan.backends] for heat in heats}
    for heat, lanes in field.items():
        for lane in lanes:
            lane.expect(forecast)
        if plan.timed:
            rounds.expect(heat, forecast)
    for heat, lanes in field.items():
        for lane in lanes:
            with lock.building():
                lane.qualify(forecast)
            if not plan.timed:
                lane.stop()
        if plan.timed:
            with lock.timing():
                rounds.Race(heat, lanes, ledger, forecast, shuffler).run()
        forecast.drop(heat.spec.name)


def run(
    models: Name | Sequence[Name] = (),
    *,
    suite: str | None = None,
    backends: Name | Sequence[Name] = (),
    device: str | None = None,
    threads: int | None = None,
    precision: str = "fp32",
    batch: int | None = None,
    size: str | None = None,
    timeout: float = planning.DEFAULT_TIMEOUT_S,
    quick: bool = False,
    results: Name = "results",
    reports: Name = "reports",
    cache: Name | None = None,
    inputs: int | None = None,
    tolerance: str | float | None = None,
    resolve: str | float | None = None,
    budget: float | None = None,
    lock: Name | None = None,
) -> pd.DataFrame:
    """Do what `torchderby run` does, and return the rows. The frame's `attrs` hold `run` (the id) and `warnings`.

    The arguments are the command's flags. What the command refuses raises `BadInput`.
    """
    plan = planning.make(kind="run", **locals())
    import pandas as pd

    stored = execute(plan, Progress(), command=None)
    page.write([stored], plan.reports)
    frame = pd.DataFrame([asdict(row) for row in stored.rows], columns=[field.name for field in fields(Row)])
    frame.attrs |= {"run": stored.id, "warnings": stored.info["warnings"]}
    return frame
