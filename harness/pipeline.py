"""The main path of a run: load the models, and then build, verify, time and store each model's cases.

A case is one model on one backend. A recipe is a set of our own additions to a compiler that make it faster, such as
freezing the weights, and the plain recipe has none. A case is built with its fastest recipe that works.

The command line, `harness.run` and each node of a cluster all call `execute`. Work is done under a lock on the machine.
Several runs may build at once, but a run that is taking the times that it reports holds the lock alone.
"""

import random
from collections.abc import Sequence

from harness.core.errors import Failure
from harness.core.rows import Row
from harness.explain import diagnosis
from harness.results.runs import Run
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import plan as planning
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.planning.plan import LoadedPlan
from harness.runner.preparing import building_ahead, recipe_search
from harness.runner.preparing.backend_process import Artefacts
from harness.runner.preparing.outcomes import Built, Failed, Outcome, Unavailable, shape_warnings, timeable
from harness.runner.preparing.stages import Stages
from harness.runner.progress import Progress
from harness.runner.resources import Resources, open_resources
from harness.runner.storing import opening
from harness.runner.storing.run_writer import RunWriter
from harness.tuning import attempts


def execute(
    options: RunOptions,
    progress: Progress,
    command: Sequence[str] | None,
    resumed: Run | None = None,
    kept: Sequence[Row] = (),
) -> Run:
    """Carry out a run, and return it once it has finished.

    `command` is the command line to record. `resumed` is a stored run that was stopped, whose finished cases are
    skipped. A cluster's node has no stored run to resume, so it gets the rows of its finished cases as `kept` instead.
    """
    with open_resources(options, progress) as resources:
        survey = planning.survey_machine(options, resources.pool, progress)
        stored_run = resumed or opening.store_before_loading(options, survey, command)
        # The pool owns the temporary folder, and the process that tells the user how to resume if this one is killed.
        with opening.loading(stored_run, is_new=not resumed, scratch=resources.pool):
            plan = planning.load_models(survey, resources.pool, progress)
            opening.add_models(stored_run, plan)

        # This block stores the run if that has not been done yet, and marks it as finished at its end.
        with opening.opened(options, plan, command, stored_run, kept, resources.pool, progress) as (store, finished):
            if options.verb == "tune":
                plan = attempts.final_plan(plan, resources, store, prepare)
            runner = _ModelRunner(plan, resources, store)
            pending = _unfinished_cases(plan, finished)
            for batch in building_ahead.batches(pending, options.cache_limit_mb):
                for model in batch:
                    cases = pending.pop(model)
                    progress.begin_model(_heading(model, plan, len(pending)), [case.row for case in cases])
                    if model is batch[0]:
                        runner.build_ahead([*cases, *(case for later in batch[1:] for case in pending[later])])
                    runner.run(model, cases)
                resources.prune_cache(plan, pending)
            # One dynamic build can be right at some shapes and wrong at others, which only all the rows together show.
            for warning in shape_warnings(store.run.rows):
                store.warn(warning)
    return store.run


def prepare(case: Case, stages: Stages) -> Outcome:
    """Take one case, with one recipe, through every stage before timing, and return the outcome.

    The reference, the export and the build come from the cache if they are there.
    """
    artefacts = Artefacts()
    if case.import_failure:
        return Failed(case, artefacts, case.import_failure)
    if case.info.unavailable:
        return Unavailable(case)
    try:
        artefacts.reference = stages.reference(case)
        artefacts.add_export(stages.export(case))
        artefacts.build = stages.build(case, artefacts.export)
        if not case.info.runs:  # The backend only builds, as it does for a device that this machine lacks.
            return Built(case, artefacts)
        return stages.verify(case, artefacts)
    except Failure as failure:
        return Failed(case, artefacts, failure)


class _ModelRunner:
    """Runs the cases of one model at a time, and stores each result as soon as it is known."""

    def __init__(self, plan: LoadedPlan, resources: Resources, store: RunWriter) -> None:
        self._plan = plan
        self._resources = resources
        self._store = store
        self._stages = Stages(resources.pool, resources.cache, resources.progress, plan)
        self._shuffler = random.Random(store.run.manifest.seed)

    def build_ahead(self, cases: Sequence[Case]) -> None:
        """Make most of these cases' exports and builds side by side, so that `run` finds them in the cache."""
        with self._resources.lock.building():
            building_ahead.build_ahead(cases, self._stages, self._resources.pool, self._plan.capabilities.gpu)

    def run(self, model: LoadedModel, cases: Sequence[Case]) -> None:
        """Build and verify these cases, and then explain or time them if the run's verb asks for that."""
        options = self._plan.options
        resources = self._resources
        outcomes = self._prepare_all(model, cases)
        if options.verb == "explain":
            pool, lock, progress = resources.pool, resources.lock, resources.progress
            diagnosis.explain(outcomes, self._plan, pool, self._store, lock, progress, self._prepare, self._stages)
        while options.timed and outcomes:
            self._time(model, outcomes)
            outcomes = self._retry_late_faults(model, outcomes)

    def _prepare(self, case: Case) -> Outcome:
        return prepare(case, self._stages)

    def _store_outcome(self, model: LoadedModel, outcome: Outcome) -> None:
        baseline = self._plan.cases[model][0]
        self._store.add(outcome, baseline)

    def _prepare_all(self, model: LoadedModel, cases: Sequence[Case]) -> list[Outcome]:
        """Return the outcome of each case with its best recipe.

        `prepare` builds whatever was not built ahead, such as a plainer recipe for a case that fails.
        """
        outcomes: list[Outcome] = []
        for case in cases:
            with self._resources.lock.building():
                outcome = recipe_search.first_that_works(case, self._prepare)
                if self._plan.options.timed:  # A few rough calls choose between two recipes, and are not reported.
                    outcome = recipe_search.fastest(outcome, self._prepare)
                self._store_outcome(model, outcome)
                self._stages.keep_or_stop_worker(outcome, earlier=outcomes)
                outcomes.append(outcome)
        return outcomes

    def _time(self, model: LoadedModel, outcomes: Sequence[Outcome]) -> None:
        """Time the cases that passed verification in shared rounds, and store their times."""
        # This import loads SciPy, which is slow, and which `check` does not need.
        from harness.runner.timing.timing_loop import TimingLoop

        pool, progress = self._resources.pool, self._resources.progress
        with self._resources.lock.timing():
            if correct := timeable(outcomes):
                TimingLoop(self._plan, model, correct, pool, self._store, progress, self._shuffler).run()

    def _retry_late_faults(self, model: LoadedModel, outcomes: Sequence[Outcome]) -> list[Outcome]:
        """Try the plain recipe for each case that failed or was wrong during timing. Return the cases to time again.

        If no retried case passes verification, there is nothing to time again. Otherwise the cases that had no fault
        are timed again too, since a speed-up is measured only between cases that were timed in the same rounds.
        """
        to_time_again = []
        any_recovered = False
        with self._resources.lock.building():
            for outcome in outcomes:
                row = self._store.row(outcome.case)
                if row.status != "ok":
                    self._stages.statuses.discard(outcome.case)
                if plain_case := recipe_search.plain_case_to_retry(outcome, row):
                    retried = self._prepare(plain_case)
                    self._store_outcome(model, retried)
                    to_time_again.append(retried)
                    any_recovered |= bool(timeable([retried]))
                elif row.is_timed:
                    to_time_again.append(outcome)
            if not any_recovered:
                return []
            for outcome in to_time_again:
                self._store_outcome(model, outcome)  # This drops the times that the case's row had.
        return to_time_again


def _unfinished_cases(plan: LoadedPlan, finished: set[str]) -> dict[LoadedModel, list[Case]]:
    """Return the cases whose ids are not in `finished`, by model. A model with no such case is left out."""
    by_model = {model: [case for case in cases if case.row.case not in finished] for model, cases in plan.cases.items()}
    return {model: cases for model, cases in by_model.items() if cases}


def _heading(model: LoadedModel, plan: LoadedPlan, models_after: int) -> str:
    """Return the heading under which a model's progress is shown, such as "fcos: 1 of 2"."""
    count = len(plan.cases)
    return model.title + (f": {count - models_after} of {count}" if count > 1 else "")
