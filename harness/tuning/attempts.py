"""Build and judge the candidates of `tune` with a run's ordinary stages, and plan the run that ends the search."""

import time
from collections.abc import Callable
from dataclasses import replace

from harness.causes import reading
from harness.core.errors import Failure
from harness.core.job import TuningStep
from harness.core.notes import Note
from harness.core.tuning import Attempt, Candidate, LayerHarm, Tuning
from harness.report import tuning as wording
from harness.runner.planning import cache_keys, run_setup
from harness.runner.planning.cases import Case, LoadedModel, case_of
from harness.runner.planning.plan import LoadedPlan
from harness.runner.preparing import recipe_search
from harness.runner.preparing.outcomes import Failed, Outcome, Verified, row_of
from harness.runner.preparing.stages import Stages
from harness.runner.progress import Progress
from harness.runner.resources import Resources
from harness.runner.storing.run_writer import RunWriter
from harness.tuning.brief_timer import BriefTimer
from harness.tuning.search import OutOfTime, Search

Prepare = Callable[[Case, Stages], Outcome]

_SEARCH_INPUTS = 2  # The task judges the search, so its float64 reference has only the fewest inputs.


class _Builder:
    """Answers the search from the run's stored `Tuning` if it can, and otherwise does the work and stores it."""

    def __init__(self, plan: LoadedPlan, resources: Resources, store: RunWriter, prepare: Prepare) -> None:
        self._plan = plan
        self._resources = resources
        self._store = store
        self._stages = Stages(resources.pool, resources.cache, Progress(), plan)
        self._prepare: recipe_search.Prepare = lambda case: prepare(case, self._stages)
        self._models = {model.settings.precision: model for model in plan.cases}
        self.first = next(iter(plan.cases))
        self._backends = {backend.name: backend for backend in self.first.config.backends}
        manifest = store.run.manifest
        manifest.tuning = self.record = manifest.tuning or Tuning(
            budget_s=plan.options.search_budget_s, examples=self.first.info.split
        )
        self.timer = BriefTimer(keeps_worker=not (plan.capabilities.gpu and plan.capabilities.gpu.exclusive))
        self._spent_s = 0.0  # the time of the steps that the search has asked for, whenever they were done
        self._measured: set[str] = set()  # the precisions whose layers the search has asked for

    def model_of(self, candidate: Candidate) -> LoadedModel:
        """Return the model as the verdict judges this candidate. It is the only one in its run."""
        model = self._models.get(candidate.precision)
        if model is None:
            model = replace(self.first, info=replace(self.first.info, cannot_run=None))
        return replace(
            model,
            config=replace(model.config, precision=candidate.precision, names_precision=False),
            settings=replace(model.settings, precision=candidate.precision, mix=candidate.mix),
        )

    def case_of(self, model: LoadedModel, backend: str) -> Case:
        return case_of(model, self._backends[backend], self._plan.capabilities)

    def _case(self, candidate: Candidate, step: TuningStep) -> Case:
        model = self.model_of(candidate)
        if step == "search":
            model = replace(model, tuning=step, inputs=_SEARCH_INPUTS)
        return self.case_of(model, candidate.backend)

    def can_build(self, candidate: Candidate) -> bool:
        case = self._case(candidate, "search")
        return case.info.runs and not case.info.unavailable and not case.backend.implied

    def _begin(self, doing: str) -> None:
        left_s = max(self.record.budget_s - self._spent_s, 0)
        self._resources.progress.stage(f"{self.first.spec.name}: {doing}; {left_s:.0f} s of the budget are left")

    def _require_time(self) -> None:
        if self._spent_s >= self.record.budget_s:
            self.record.out_of_time = True
            raise OutOfTime

    def _make(self, candidate: Candidate, step: TuningStep) -> Attempt:
        self._begin(f"{'trying' if step == 'search' else 'judging'} {wording.name(candidate)}")
        started = time.monotonic()
        case = self._case(candidate, step)
        with self._resources.lock.building():
            outcome = self._prepare(case)
            if isinstance(outcome, Failed):
                outcome = recipe_search.first_that_works(case, self._prepare)
        row = row_of(outcome)
        ms = None
        if isinstance(outcome, Verified) and step == "search":
            with self._resources.lock.timing():
                ms = self.timer.time_ms(outcome, is_right=row.status == "ok")
        elif isinstance(outcome, Verified):
            outcome.process.stop()
        if row.status == "failed":
            failed = f"{wording.name(candidate)} failed at {row.stage}"
            self._store.warn(Note(f"{failed}: {row.reason}", redacted=f"{failed}."))
        if row.status != "ok" and candidate.precision != "fp32" and step == "search":
            for key in (cache_keys.export(outcome.case), cache_keys.build(outcome.case)):
                self._resources.cache.discard(key)  # Each is as large as the model, and no run will ask for it.
        return Attempt(
            candidate=candidate,
            step=step,
            status=row.status,
            reason=row.public_reason,
            error=row.error,
            error_high=row.error_high,
            error_budget=row.error_budget,
            examples_needed=row.examples_needed,
            ms=ms,
            seconds=time.monotonic() - started,
        )

    def attempt(self, candidate: Candidate, step: TuningStep = "search") -> Attempt:
        if step == "search":
            self._require_time()
        attempts = self.record.attempts
        attempt = next((made for made in attempts if (made.candidate, made.step) == (candidate, step)), None)
        if attempt is None:
            attempts.append(attempt := self._make(candidate, step))
            self._store.run.save_manifest()
        self._resources.progress.attempted(attempts.index(attempt) + 1, attempt)
        self._spent_s += attempt.seconds
        return attempt

    def _measure_layers(self, precision: str) -> None:
        self._begin(f"measuring the harm of {precision} in each layer")
        started = time.monotonic()
        try:
            with self._resources.lock.timing():
                self.record.layers[precision] = self._stages.measure_layers(self._models[precision])
        except Failure as failure:
            self.record.layers[precision] = []
            text = f"the layers could not be measured at {precision}, so none was kept in fp32"
            self._store.warn(Note(f"{text}: {reading.cause_of_failure(failure).message}", redacted=f"{text}."))
        self.record.layers_s[precision] = time.monotonic() - started
        self._store.run.save_manifest()

    def layers(self, precision: str) -> list[LayerHarm]:
        if precision not in self._measured:
            self._require_time()
            if precision not in self.record.layers:
                self._measure_layers(precision)
            self._measured.add(precision)
            self._spent_s += self.record.layers_s[precision]
        return self.record.layers[precision]


def _in_search_order(plan: LoadedPlan) -> list[str]:
    """Return the backends' names, beginning with those that read ONNX, since they build in seconds."""
    names = [backend.name for backend in plan.options.backends]
    return sorted(names, key=lambda name: plan.capabilities.backends[name].reads != "onnx")


def final_plan(plan: LoadedPlan, resources: Resources, store: RunWriter, prepare: Prepare) -> LoadedPlan:
    """Search, and return the plan of the run that times the result. The plan is stored too.

    The chosen candidate is timed in the same rounds as the baseline and the fastest backend in fp32. If no candidate
    was chosen, those two are an ordinary run in fp32.
    """
    builder = _Builder(plan, resources, store, prepare)
    config = builder.first.config
    precisions = [model.settings.precision for model in plan.cases]
    search = Search(builder, _in_search_order(plan), precisions, config.mix, plan.options.max_latency_ms)
    builder.record.chosen = chosen = search.run()
    builder.timer.stop()

    baseline = config.backends[0].name
    rival = search.fastest_in_fp32.candidate.backend if search.fastest_in_fp32 else baseline
    model = builder.model_of(chosen or Candidate(rival, "fp32"))
    in_fp32 = model.in_fp32() if chosen else model
    cases = [builder.case_of(in_fp32, backend) for backend in dict.fromkeys([baseline, rival])]
    final = replace(plan, cases={model: [*cases, builder.case_of(model, chosen.backend)] if chosen else cases})
    if not store.run.rows:  # A resumed run that has rows has this plan already, with the keys of the builds it kept.
        store.run.manifest.plan = run_setup.describe(final).plan
    store.run.save_manifest()
    return final
