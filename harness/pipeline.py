"""The main path of a run: load, reference, export, build, verify, time, store.

The command, `harness.run` and each node of a cluster all come through `execute`.
"""

import os
import random
from collections.abc import Collection, Sequence
from functools import partial

from harness.core.errors import Failure
from harness.core.rows import Row
from harness.explain import diagnosis, slowness
from harness.results.cache import Cache
from harness.results.runs import Run
from harness.runner.host.lock import MachineLock
from harness.runner.options.run_options import RunOptions
from harness.runner.planning import plan as planning
from harness.runner.planning.cases import Case, Model
from harness.runner.planning.plan import LoadedPlan
from harness.runner.preparing import recipe_search
from harness.runner.preparing.backend_process import Artefacts
from harness.runner.preparing.outcomes import Built, Failed, Outcome, Unavailable, Verified, shape_warnings
from harness.runner.preparing.stages import Stages
from harness.runner.processes.workers import WorkerPool
from harness.runner.progress import Progress
from harness.runner.storing import resume
from harness.runner.storing.run_writer import RunWriter

_PRUNE_AFTER = 0.02  # of its limit has been added to the cache; pruning looks at every file


def execute(
    options: RunOptions,
    progress: Progress,
    command: Sequence[str] | None,
    resumed: Run | None = None,
    kept: Sequence[Row] = (),
) -> Run:
    """A new run is a resumed run with nothing stored. A cluster's node gets the rows to keep as `kept`."""
    with pool_for(options, progress) as pool, Cache(options.cache, pool.tick) as cache:
        lock = MachineLock(options.lock, progress, pool.wait_until_idle)
        with lock.building():
            planning.start_servers(options, pool)
            if options.timed:  # SciPy is slow to import, so that happens while the servers import torch
                from harness.runner.timing.timing_loop import TimingLoop
        plan = planning.begin(options, pool, progress)
        plan, resumed = resume.loaded(options, plan, command, resumed, pool, progress)
        stages = Stages(pool, cache, progress, plan)
        with resume.opened(options, plan, command, resumed, kept, pool, progress) as (store, done):
            shuffler = random.Random(store.run.manifest.seed)
            pending = _pending(plan, done)
            for model in list(pending):
                cases, outcomes = pending.pop(model), list[Outcome]()
                progress.begin_model(_heading(model, plan, pending), [case.row for case in cases])
                with lock.building():
                    stages.build_side_by_side(cases)
                for case in cases:
                    with lock.building():
                        outcomes.append(_with_best_recipe(case, stages, options.timed))
                        store.add(outcomes[-1], baseline=plan.cases[model][0])
                        _keep_or_stop_worker(outcomes, plan, pool)
                if options.kind == "explain":
                    diagnosis.explain(outcomes, plan, pool, store, lock, progress)
                while options.timed and outcomes:
                    with lock.timing():
                        TimingLoop(plan, model, _correct(outcomes), pool, store, progress, shuffler).run()
                    with lock.building():
                        outcomes = _to_time_again(outcomes, plan.cases[model][0], stages, store)
                _prune_cache(cache, plan, pending, lock)
            for warning in shape_warnings(store.run.rows):
                store.warn(warning)
    return store.run


def prepare(case: Case, stages: Stages) -> Outcome:
    """Take one model on one backend, with one recipe, as far as a status."""
    made = Artefacts()
    if case.broken:
        return Failed(case, made, case.broken)
    if case.info.unavailable:
        return Unavailable(case)
    try:
        made.reference = stages.reference(case)
        made.add_export(stages.export(case))
        made.build = stages.build(case, made.export)
        if not case.info.runs:
            return Built(case, made)
        return stages.verify(case, made)
    except Failure as failure:
        return Failed(case, made, failure)


def _with_best_recipe(case: Case, stages: Stages, timed: bool) -> Outcome:
    attempt = partial(prepare, stages=stages)
    outcome = recipe_search.first_that_works(case, attempt)
    return recipe_search.fastest(outcome, attempt) if timed else outcome


def _to_time_again(outcomes: Sequence[Outcome], baseline: Case, stages: Stages, store: RunWriter) -> list[Outcome]:
    """Give the plain recipe to each case that went wrong during timing. Returns the cases to time again, if any.

    Speed-ups come from shared rounds, so the cases that were right are timed again too.
    """
    again, replaced = [], False
    for outcome in outcomes:
        row = store.row(outcome.case)
        if plain := recipe_search.after_timing(outcome, row):
            store.add(retried := prepare(plain, stages), baseline)
            again.append(retried)
            replaced |= bool(_correct([retried]))
        elif row.is_timed:
            again.append(outcome)
    if not replaced:
        return []
    for outcome in again:
        store.add(outcome, baseline)  # without the times that it had
    return again


def pool_for(options: RunOptions, progress: Progress) -> WorkerPool:
    pool = WorkerPool(options.threads, progress.tick, options.cache, options.folder, options.gpu_index)
    if options.kind == "explain":
        pool.environment["TORCH_LOGS"] = slowness.LOGS
    if options.python_path:
        pool.environment["PYTHONPATH"] = os.pathsep.join(filter(None, [*options.python_path, os.getenv("PYTHONPATH")]))
    return pool


def _pending(plan: LoadedPlan, done: set[str]) -> dict[Model, list[Case]]:
    """The cases that are still to do."""
    left = {model: [case for case in cases if case.row.case not in done] for model, cases in plan.cases.items()}
    return {model: cases for model, cases in left.items() if cases}


def _heading(model: Model, plan: LoadedPlan, pending: Collection[Model]) -> str:
    count = len(plan.cases)
    return model.title + (f": {count - len(pending)} of {count}" if count > 1 else "")


def _prune_cache(cache: Cache, plan: LoadedPlan, pending: Collection[Model], lock: MachineLock) -> None:
    """Unless a model that is still to come shares a build with one that is done, as with --dynamic."""
    built = {model.built_as for model in plan.cases if model not in pending}
    if any(model.built_as in built for model in pending):
        return
    cache.release()
    limit_mb = plan.options.cache_limit_mb
    if not pending or cache.unpruned_mb > _PRUNE_AFTER * limit_mb:
        with lock.building():
            cache.prune(limit_mb)


def _correct(outcomes: Sequence[Outcome]) -> list[Verified]:
    return [one for one in outcomes if isinstance(one, Verified) and one.verification.verdict.status != "wrong"]


def _keep_or_stop_worker(outcomes: Sequence[Outcome], plan: LoadedPlan, pool: WorkerPool) -> None:
    """The worker of the last outcome waits to be timed, unless it would be in the way of the next build."""
    last, gpu = outcomes[-1], plan.capabilities.gpu
    if not isinstance(last, Verified) or (worker := last.process.worker) is None:
        return
    held_mb = sum(one.gpu_memory_mb or 0 for one in _correct(outcomes) if one.process.worker)
    if plan.options.kind == "check" or (gpu is not None and (gpu.exclusive or held_mb > gpu.free_mb())):
        last.process.stop()
    else:
        pool.spare[worker] = worker.held_mb()
