"""The time stage: a model's backends take short turns in shuffled rounds, in trials that each have new workers."""

import math
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from harness.core import protocol
from harness.core.errors import Failure
from harness.core.notes import Note
from harness.core.rows import Row, Sample, by_case, control_parts
from harness.results.stats import controls, drift, intervals, memory_groups, schedule
from harness.runner.host import machine
from harness.runner.host.conditions import Conditions, wait_for_quiet
from harness.runner.planning.cases import Case, LoadedModel
from harness.runner.planning.plan import LoadedPlan
from harness.runner.preparing.outcomes import Verified
from harness.runner.processes.workers import Worker, WorkerPool
from harness.runner.progress import Progress
from harness.runner.storing.run_writer import RunWriter
from harness.runner.timing import ranking
from harness.runner.timing.control_process import ControlProcess
from harness.runner.timing.server_schedule import ServerSchedule
from harness.runner.timing.timing_plan import IMPORT_S, TimingPlan

_USABLE = 0.85  # of the memory that is left
_WARM_UP_CALLS = 2
_RETRIES = 2  # of one trial's rounds
_PATIENCE_S = 15.0  # for a busy machine, in all of a model's rounds
_HINT = 0.02  # a trend with this chance is worth another try


@dataclass(eq=False)
class _Timed:
    """A case that is being timed. It is `active` until it fails or proves wrong."""

    verified: Verified
    active: bool = True
    turns_ms: list[float] = field(default_factory=list)
    first_phase_ns: dict[int, int] = field(default_factory=dict)  # by the call's start
    host_ns: list[int] = field(default_factory=list)
    device_ns: list[int] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.case, self.process = self.verified.case, self.verified.process
        self.id, self.call_s = self.case.row.case, self.verified.verification.call_s

    @property
    def loads_slowly(self) -> bool:
        """Whether it takes long on one core before its calls, as Inductor does to trace the model."""
        return self.verified.start_s - _WARM_UP_CALLS * self.call_s > IMPORT_S

    @property
    def loads_beside_others(self) -> bool:
        return not self.case.may_autotune

    @property
    def warms_up_as_it_loads(self) -> bool:
        """Inductor traces in its first call. On a GPU that call also searches for kernels, so it must run alone."""
        return self.loads_slowly and self.case.row.device == "cpu"

    def load(self) -> None:
        self.process.start()
        self.process.load()
        if self.warms_up_as_it_loads:
            self.warm_up()

    def warm_up(self) -> None:
        self.process.warm_up(self.verified.verification.deferred)

    def with_further_times(self, row: Row, samples: Sequence[Sample]) -> Row:
        row = replace(row, host_latency_ms=_median_ms(self.host_ns), device_ms=_median_ms(self.device_ns))
        if not (self.first_phase_ns and samples):
            return row
        first_ns = [self.first_phase_ns[sample.started_ns] for sample in samples]
        rest_ns = [sample.duration_ns - first for sample, first in zip(samples, first_ns, strict=True)]
        first_ms, rest_ms = statistics.median(first_ns) / 1e6, statistics.median(rest_ns) / 1e6
        fields: Any = self.case.model.kind.phase_fields(first_ms, rest_ms, self.case.model.info.shapes)
        return replace(row, **fields)


def _active(cases: Sequence[_Timed]) -> list[_Timed]:
    return [one for one in cases if one.active]


def _median_ms(durations_ns: list[int]) -> float | None:
    return statistics.median(durations_ns) / 1e6 if durations_ns else None


def _groups_warning(needs: Sequence[memory_groups.Need], limits: memory_groups.Need) -> str:
    effect = "timed in groups. That is as fair, but less precise"
    for place, kind in enumerate(("memory", "GPU memory")):
        need_mb = sum(need[place] for need in needs)
        if need_mb > limits[place]:
            return (
                f"the backends need {need_mb / 1e3:.1f} GB of {kind} together, and {limits[place] / 1e3:.1f} GB was "
                f"free, so they were {effect}; free some memory, or run fewer backends."
            )
    return f"the GPU is in exclusive-process mode, so the backends were {effect}."


class TimingLoop:
    """Times the `correct` cases of one model. The workers that verified them, if still alive, are timed first."""

    def __init__(
        self,
        plan: LoadedPlan,
        model: LoadedModel,
        correct: Sequence[Verified],
        pool: WorkerPool,
        store: RunWriter,
        progress: Progress,
        shuffler: random.Random,
    ) -> None:
        self._options, self._model, self._gpu = plan.options, model, plan.capabilities.gpu
        self._pool, self._store, self._progress, self._shuffler = pool, store, progress, shuffler
        self._all_cases: list[Case] = plan.cases[model]
        self._cases = list(map(_Timed, correct))
        # Only runs whose times `compare` reads need the control workload, and it says nothing about a GPU.
        controlled = plan.options.verb == "run" and not plan.options.quick and plan.capabilities.device == "cpu"
        self._control = ControlProcess(model, pool, store, controlled)
        self._conditions = Conditions(model.settings.threads, self._gpu)
        self._calls: list[Sample] = []
        self._control_calls: list[Sample] = []
        self._groups_warning: str | None = None
        self._recompiled: Counter[str] = Counter()  # by case
        self._patience_s = _PATIENCE_S
        self._plan = TimingPlan(plan.options, correct, controlled)
        self._rounds_s = 0.0
        self._servers = ServerSchedule(pool)
        self._cpu: int | None = None  # where the last turn ended, and the next begins

    def run(self) -> None:
        if not self._cases:
            return
        finished = False
        try:
            self._time_trials()
            finished = True
        finally:  # if it is interrupted, it keeps the times that it has, without verdicts
            self._store_times(finished)

    def _time_trials(self) -> None:
        """A pilot stage, and then more for the cases whose intervals are too wide, until the budget is spent."""
        plan, started, groupings = self._plan, time.monotonic(), self._groupings()
        stage = plan.pilot()
        while stage:
            total = len(plan.done) + len(stage)
            for index, trial in enumerate(stage):
                label = f"{self._model.title}: timing, trial {len(plan.done) + 1} of {total}"
                self._progress.stage(label, plan.seconds(stage[index:]))
                cases = [one for one in self._cases if one.id in trial.cases]
                if plan.done:
                    interpreters = [one.case.interpreter() for one in _active(cases)]
                    loads_slowly = any(one.loads_slowly for one in cases)
                    self._servers.begin_trial(interpreters, loads_slowly, more_trials=index + 1 < len(stage))
                for group in next(groupings):
                    if group := [one for one in group if one in cases]:
                        self._time_group(group, trial.rounds)
                plan.done.append(trial)
            if self._options.quick or self._conditions.heavy:  # neither gives a verdict, however long it runs
                return
            stage = plan.follow_up(self._samples(), self._control_series(), time.monotonic() - started, self._rounds_s)

    def _memory_limits(self) -> memory_groups.Need:
        """Megabytes on the machine and on the GPU, and how many processes may use the GPU."""
        memory_mb = machine.available_mb() + sum(worker.held_mb() for worker in self._workers())
        if self._gpu is None:
            return _USABLE * memory_mb, math.inf, math.inf
        gpu_mb = self._gpu.free_mb() + sum(one.verified.gpu_memory_mb or 0 for one in self._cases if one.process.worker)
        return _USABLE * memory_mb, _USABLE * gpu_mb, 1 if self._gpu.exclusive else math.inf

    def _groupings(self) -> Iterator[list[list[_Timed]]]:
        """For each trial, the groups that are in memory together. Where all fit, that is one."""
        self._pool.spare.clear()
        needs = [(one.verified.verification.peak_mb, one.verified.gpu_memory_mb or 0, 1) for one in self._cases]
        limits = self._memory_limits()
        for groups in memory_groups.random_groups(needs, limits, self._shuffler):
            if len(groups) > 1 and not self._groups_warning:
                self._groups_warning = _groups_warning(needs, limits)
                for one in self._cases:
                    one.process.stop()
            yield [[self._cases[place] for place in group] for group in groups]

    def _each(self, cases: Sequence[_Timed], step: Callable[[_Timed], object], at_once: int = 1) -> None:
        """A case whose step fails is stored as failed, and is timed no more."""

        def attempt(one: _Timed) -> Failure | None:
            try:
                step(one)
            except Failure as failure:
                return failure
            return None

        cases = _active(cases)
        for one, failure in zip(cases, self._pool.side_by_side(attempt, cases, at_once), strict=True):
            if failure:
                one.active = False
                self._store.add_late_fault(one.case, failure)

    def _start(self, group: Sequence[_Timed]) -> None:
        """Workers load side by side, but warm up in turn: calls that share cores take many times as long."""
        stopped = [one for one in group if not one.process.worker]
        self._shuffler.shuffle(stopped)  # so that none is always the first fork
        stopped.sort(key=lambda one: not one.loads_slowly)  # the slow ones begin at once
        at_once = 1 if self._groups_warning else machine.usable_threads()
        self._each([one for one in stopped if one.loads_beside_others], _Timed.load, at_once)
        if self._cases[0] in group:
            self._control.start()
        self._pool.wait_until_idle()
        self._each([one for one in stopped if not one.loads_beside_others], _Timed.load)
        self._each([one for one in stopped if not one.warms_up_as_it_loads], _Timed.warm_up)

    def _time_group(self, group: Sequence[_Timed], rounds: int) -> None:
        """One trial of the cases that are in memory together."""
        self._start(group)
        self._time_until_settled(group, rounds)
        self._control.stop()
        self._each(group, self._recheck)

    def _time_until_settled(self, group: Sequence[_Timed], rounds: int) -> None:
        """Rounds that are known to be bad are dropped and timed again, by the same workers."""
        calls, control_calls = len(self._calls), len(self._control_calls)
        for retries in range(_RETRIES, -1, -1):
            del self._calls[calls:], self._control_calls[control_calls:]
            started = time.monotonic()
            conditions, compiled = self._time_rounds(group, rounds)
            taken_s = time.monotonic() - started
            if not retries or not self._worth_repeating(conditions, compiled, self._calls[calls:]):
                break
        self._rounds_s += taken_s
        self._conditions.add(conditions)
        self._recompiled += compiled

    def _time_rounds(self, group: Sequence[_Timed], rounds: int) -> tuple[Conditions, Counter[str]]:
        """Returns what else the machine did meanwhile, and how often each case compiled."""
        conditions, compiled = Conditions(self._model.settings.threads, self._gpu), Counter[str]()
        with conditions.watching(self._workers()):
            first = sum(trial.rounds for trial in self._plan.done)
            for number in range(first, first + rounds):
                self._time_round(group, number, conditions)

        def count_compilations(one: _Timed) -> None:
            if count := one.process.call(protocol.CountCompilations()).count:
                compiled[one.id] = count

        self._each(group, count_compilations)
        return conditions, compiled

    def _time_round(self, group: Sequence[_Timed], number: int, conditions: Conditions) -> None:
        samples: list[Sample] = []
        control: list[Sample] = []
        trial = len(self._plan.done)

        def take_turn(one: _Timed) -> None:
            turn = schedule.turn_for(one.call_s)
            timed = one.process.call(protocol.TakeTurn(warm_s=turn.warm_s, calls=turn.calls, cpu=self._cpu))
            scale = 1 + one.case.backend.slowdown
            calls = [(started_ns, round(scale * duration_ns)) for started_ns, duration_ns in timed.calls]
            samples.extend(Sample(one.id, trial, number, index, *call) for index, call in enumerate(calls))
            for (started_ns, _), first_ns in zip(calls, timed.first_phase_ns, strict=False):
                one.first_phase_ns[started_ns] = round(scale * first_ns)
            one.turns_ms.append(statistics.median(duration_ns for _, duration_ns in calls) / 1e6)
            self._cpu = timed.cpu
            if conditions.on_gpu:
                conditions.on_gpu.after_turn()

        order: list[_Timed | ControlProcess] = [*group, self._control]
        self._shuffler.shuffle(order)
        for member in order:
            if isinstance(member, _Timed):
                self._each([member], take_turn)
            elif member.worker:
                turn = schedule.control_turn([one.call_s for one in _active(self._cases)])
                control, self._cpu = member.take_turn(turn, self._cpu, trial, number)
        if conditions.on_gpu:
            conditions.on_gpu.count_others(self._workers())
        self._calls += samples
        self._control_calls += control
        self._store.add_samples(self._all_cases, self._calls, self._control_calls)
        for one in _active(group):
            self._progress.provisional(one.case.row, statistics.median(one.turns_ms))
        self._pool.tick()

    def _worth_repeating(self, conditions: Conditions, compiled: Counter[str], calls: Sequence[Sample]) -> bool:
        """Whether these rounds are known to be bad, in a way that may pass. It waits for a busy machine."""
        if conditions.heavy:
            if self._options.quick:
                return False
            started = time.monotonic()
            quiet = wait_for_quiet(self._model.settings.threads, self._gpu, self._workers(), self._patience_s)
            self._patience_s -= time.monotonic() - started
            return quiet
        return bool(compiled.keys() - self._recompiled.keys() or drift.warming_up(by_case(calls), _HINT))

    def _recheck(self, one: _Timed) -> None:
        """End this trial's worker with a last check of its answers."""
        if one.case.row.device == "cuda":
            times = one.process.call(protocol.TimeOnGpu())
            one.host_ns += times.host_ns
            one.device_ns += times.device_ns
        if verdict := one.process.call(protocol.Recheck()).wrong:
            one.active = False
            self._store.add_late_fault(one.case, verdict)
        one.process.stop()

    def _workers(self) -> list[Worker]:
        workers = [*(one.process.worker for one in self._cases), self._control.worker]
        return [worker for worker in workers if worker]

    def _samples(self) -> ranking.Samples:
        calls = by_case(self._calls)
        return {one.id: calls.get(one.id, []) for one in _active(self._cases)}

    def _speedups(self) -> list[intervals.Speedup]:
        first, *others = list(self._samples().values()) or [[]]
        return [found for samples in others if (found := intervals.speedup(first, samples))]

    def _control_series(self) -> dict[str, controls.Series]:
        parts = control_parts(self._model.title, by_case(self._control_calls)) if self._control.enabled else {}
        return {part: controls.series(samples) for part, samples in parts.items()}

    def _warnings(self, rows: Sequence[Row], finished: bool) -> Iterator[str]:
        options = self._options
        yield from self._conditions.warnings()
        if self._groups_warning:
            yield self._groups_warning
        yield from ranking.drift_warnings(rows, self._samples())
        for one in self._cases:
            if count := self._recompiled[one.id]:
                yield (
                    f"{one.case.backend.name} recompiled {count} times during timing, so it gets no speed-up; "
                    "TORCH_LOGS=recompiles shows which guard fails."
                )
        widest = max((found.half_width for found in self._speedups()), default=0.0)
        if finished and options.resolve and widest > options.resolve:
            yield (
                f"the widest interval is ±{widest:.2%}, not the ±{options.resolve:.2%} that --resolve asks for; raise "
                f"--budget above {options.time_budget_s:g} s, or use a quieter machine."
            )

    def _store_times(self, finished: bool) -> None:
        title, samples = self._model.title, self._samples()
        rows = [one.with_further_times(self._store.row(one.case), samples[one.id]) for one in _active(self._cases)]
        for warning in self._warnings(rows, finished):
            self._store.warn(Note(warning).about(title))
        if self._conditions.on_gpu:
            self._store.add_gpu_readings(title, self._conditions.on_gpu.describe())
        bad = set(samples) if self._conditions.heavy else {*self._recompiled, *drift.warming_up(samples)}
        verdicts = finished and not self._options.quick
        scored = ranking.score(rows, self._all_cases[0].row, samples, verdicts, bad)
        self._store.add_times(title, list(map(ranking.with_launch_note, scored.values())), finished)
