"""The steps of a run, in order, shared by the command and by `harness.run`."""

import random
import secrets
from collections.abc import Sequence
from typing import Any

from harness.diagnose import explaining, slowness
from harness.runner import machine, programme, rounds, survey
from harness.runner.heat import Heat
from harness.runner.lane import Lane
from harness.runner.ledger import Ledger
from harness.runner.lock import MachineLock
from harness.runner.plan import Plan
from harness.runner.progress import Forecast, Progress
from harness.runner.workers import Crew
from harness.store import privacy, runs


class Interrupted(KeyboardInterrupt):
    """Ctrl-C after the run was opened. What was done is stored in `run`."""

    def __init__(self, run: runs.Run) -> None:
        super().__init__(f"what was done is stored in {run.folder}")
        self.run = run


def execute(plan: Plan, progress: Progress, command: Sequence[str] | None) -> runs.Run:
    """Plan, reference, export, build, verify, time and store."""
    lock = MachineLock(plan.lock, progress)
    with Crew(plan.threads, progress.tick, plan.cache) as crew:
        if plan.kind == "explain":
            crew.environment["TORCH_LOGS"] = slowness.LOGS
        progress.stage("finding the backends", None)
        with lock.building():
            found = survey.take(crew, plan.backends, plan.device, plan.options)
        plan, platform = plan.on(found.device), machine.platform_of(found.torch)
        heats = _load(
            plan, crew, found, platform, lock, progress
        )  # all first, so that bad input comes before any build
        programme.require_options_used(heats)

        seed = secrets.randbits(32)
        stored = runs.create(
            plan.results,
            kind=plan.kind,
            command=command and list(map(privacy.Scrubber(), map(privacy.portable, command))),
            plan=programme.describe(plan, heats, found),
            seed=seed,
            warnings=programme.warnings(plan, heats),
            **platform,
        )
        ledger = Ledger(stored, progress, [crew.scratch, *programme.private_folders(plan)])
        try:
            _run_heats(plan, heats, lock, ledger, progress, random.Random(seed))
        except KeyboardInterrupt:
            raise Interrupted(stored) from None
        for warning in dict.fromkeys(programme.shape_warnings(stored.rows)):
            ledger.warn(warning)
        stored.update(finished=True)
        return stored


def _load(
    plan: Plan, crew: Crew, found: survey.Survey, platform: dict[str, Any], lock: MachineLock, progress: Progress
) -> list[Heat]:
    families: dict[object, list[Heat]] = {}
    for entrant in sorted(plan.entrants, key=lambda entrant: not entrant.leads):
        progress.stage(f"{entrant.title}: loading", None)
        family = families.setdefault(entrant.family, [])
        with lock.building():
            family.append(Heat(plan, entrant, crew, found, platform, next(iter(family), None)))
    for lead, *others in families.values():
        lead.lead(others)
    heats = {heat.title: heat for family in families.values() for heat in family}
    return [heats[entrant.title] for entrant in plan.entrants]


def _lanes(heat: Heat, ledger: Ledger) -> list[Lane]:
    first, *others = heat.line_up()
    baseline = Lane(*first, ledger, None)
    return [baseline, *(Lane(*entry, ledger, baseline) for entry in others)]


def _run_heats(
    plan: Plan, heats: list[Heat], lock: MachineLock, ledger: Ledger, progress: Progress, shuffler: random.Random
) -> None:
    forecast = Forecast(progress)
    field = {heat: _lanes(heat, ledger) for heat in heats}
    for heat, lanes in field.items():
        for lane in lanes:
            lane.expect(forecast)
        if plan.timed:
            rounds.expect(heat, forecast)
    for heat, lanes in field.items():
        for lane in lanes:
            with lock.building():
                lane.qualify(forecast)
            if plan.kind == "check":
                lane.stop()
        if plan.kind == "explain":
            explaining.explain(lanes, ledger, lock, progress)
        if plan.timed:
            with lock.timing():
                rounds.Race(heat, lanes, ledger, forecast, shuffler).run()
        forecast.drop(heat.title)
