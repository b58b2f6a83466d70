"""The steps of a run, in order, shared by the command and by `harness.run`."""

import random
import secrets
from collections.abc import Sequence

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
    with Crew(plan.threads, progress.tick) as crew:
        progress.stage("finding the backends", None)
        with lock.building():
            found = survey.take(crew, plan.backends, plan.device)
        platform = machine.platform_of(found.torch)
        heats = []
        for entrant in plan.entrants:  # all of them first, so that bad input is found before any build
            progress.stage(f"{entrant.title}: loading", None)
            with lock.building():
                heats.append(Heat(plan, entrant, crew, found, platform))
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
            _run_heats(plan, heats, lock, ledger, Forecast(progress), random.Random(seed))
        except KeyboardInterrupt:
            raise Interrupted(stored) from None
        stored.update(finished=True)
        return stored


def _run_heats(
    plan: Plan, heats: list[Heat], lock: MachineLock, ledger: Ledger, forecast: Forecast, shuffler: random.Random
) -> None:
    field = {heat: [Lane(heat, backend, ledger) for backend in heat.backends] for heat in heats}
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
        forecast.drop(heat.title)
