"""The time stage, which times all the cases of one model together.

Timing is a series of trials. A trial is made of rounds, and in each round every case takes a short turn, in random
order. A change in the machine's speed therefore affects all the cases in the same rounds.

The same code is a little faster or slower from one process to the next, so workers are replaced between trials. A
worker that is slow to start serves several trials if its case allows that.

The control workload takes a turn in each round too. It is fixed work that involves no compiler, by which `compare` can
later tell a slower machine from a slower compiler.
"""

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
from harness.core.rows import RACES, Row, Sample, by_case, control_parts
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
from harness.runner.timing.call_plan import CallPlan
from harness.runner.timing.control_process import ControlProcess
from harness.runner.timing.pairs import Pairs, Samples
from harness.runner.timing.timing_plan import TimingPlan

_USABLE_MEMORY_FRACTION = 0.85  # the fraction of the free memory that a group of workers may take
_WARM_UP_CALLS = 2  # the number of calls that `Verified.start_s` includes
_SLOW_LOAD_S = 2.0  # A worker loads slowly if it takes longer than this, apart from those calls.
_LIFETIME_STARTS = 10  # A worker that may be kept is replaced once it has served this many times as long as it starts.
_RETRIES = 2  # the most times that a trial's rounds are repeated
_STORE_EVERY_S = 2.0  # Storing rewrites all the samples, which takes longer than a short turn.
_PATIENCE_S = 15.0  # the longest total wait for a busy machine to become quiet, for each model
_DRIFT_P_VALUE = 0.02  # A trial's rounds are repeated if a warm-up trend has a p-value below this.


@dataclass(eq=False)
class _TimedCase:
    """A case that is being timed, with the measurements that its samples do not hold."""

    verified: Verified
    active: bool = True  # False once the case has failed or proved wrong
    first_trial: int = 0  # the first trial of the present worker
    serving_since: float = 0.0  # when that trial's rounds began
    calls_compared: int = 0  # the number of timed calls whose outputs were compared
    requests: dict[int, protocol.TakeTurn] = field(default_factory=dict)  # for each round of the present trial
    turns_ms: list[float] = field(default_factory=list)  # the median call of each turn
    # If a call has two phases, as a generation has, the duration of the first, by the time at which the call started.
    phases_ns: dict[int, list[int]] = field(default_factory=dict)
    host_ns: list[int] = field(default_factory=list)  # on a GPU, the times of calls that include copying the data
    device_ns: list[int] = field(default_factory=list)  # on a GPU, the times for which the device worked on a call

    def __post_init__(self) -> None:
        self.case = self.verified.case
        self.process = self.verified.process
        self.id = self.case.row.case
        self.call_s = self.verified.verification.call_s

    @property
    def loads_slowly(self) -> bool:
        """Return whether the worker spends long on one core before it can be timed, as Inductor does in tracing."""
        return self.verified.start_s - _WARM_UP_CALLS * self.call_s > _SLOW_LOAD_S

    @property
    def loads_beside_others(self) -> bool:
        """Return whether the worker may load while others do. Other work would mislead a backend that autotunes."""
        return not self.case.may_autotune

    @property
    def warms_up_as_it_loads(self) -> bool:
        """Return whether the warm-up is part of loading, and so may run in parallel with other workers.

        Inductor traces the model in its first call, which is slow. On a GPU that call also searches for kernels, so
        there it must run alone.
        """
        return self.loads_slowly and self.case.row.device == "cpu"

    @property
    def can_serve_again(self) -> bool:
        """Return whether the present worker should serve the next trial too."""
        served_s = time.monotonic() - self.serving_since
        return self.case.may_keep_worker and served_s < _LIFETIME_STARTS * self.verified.start_s

    def load(self) -> None:
        self.process.start()
        self.process.load()
        if self.warms_up_as_it_loads:
            self.warm_up()

    def warm_up(self) -> None:
        self.process.warm_up(self.verified.verification.timing)

    def with_further_times(self, row: Row, samples: Sequence[Sample]) -> Row:
        """Return the row with its compared calls, and with the times of a GPU and of a call's phases, if measured."""
        row = replace(row, timed_calls_compared=self.calls_compared or None)
        row = replace(row, host_latency_ms=_median_ms(self.host_ns), device_ms=_median_ms(self.device_ns))
        if not (self.phases_ns and samples):
            return row
        earlier = [self.phases_ns[sample.started_ns] for sample in samples]
        calls = [[*phases, sample.duration_ns - sum(phases)] for sample, phases in zip(samples, earlier, strict=True)]
        phases_ms = [statistics.median(durations) / 1e6 for durations in zip(*calls, strict=True)]
        fields: Any = self.case.model.kind.phase_fields(phases_ms, self.case.model.info.shapes)
        return replace(row, **fields)


def _active(cases: Sequence[_TimedCase]) -> list[_TimedCase]:
    return [timed for timed in cases if timed.active]


def _median_ms(durations_ns: list[int]) -> float | None:
    return statistics.median(durations_ns) / 1e6 if durations_ns else None


def _groups_warning(needs: Sequence[memory_groups.Need], limits: memory_groups.Need) -> str:
    """Return the warning that the backends were timed in groups, with the limit that made groups necessary."""
    effect = "timed in groups. The comparison is still fair, but less precise"
    for index, resource in enumerate(("memory", "GPU memory")):
        need_mb = sum(need[index] for need in needs)
        if need_mb > limits[index]:
            return (
                f"the backends need {need_mb / 1e3:.1f} GB of {resource} together, and {limits[index] / 1e3:.1f} GB "
                f"was free, so they were {effect}; free some memory, or run fewer backends."
            )
    return f"the GPU is in exclusive-process mode, so the backends were {effect}."


class TimingLoop:
    """Times the cases of one model that passed verification, and stores their samples, times and warnings.

    `correct` holds those cases, at least one, with the baseline first. The first trial reuses the workers that
    verified them, if the workers are still alive.
    """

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
        self._options = plan.options
        self._model = model
        self._gpu = plan.capabilities.gpu
        self._pool = pool
        self._store = store
        self._progress = progress
        self._shuffler = shuffler
        self._all_cases: list[Case] = plan.cases[model]
        self._cases = list(map(_TimedCase, correct))
        # Only runs whose times `compare` reads need the control workload, and it says nothing about a GPU.
        controlled = plan.options.verb in RACES and not plan.options.quick and plan.capabilities.device == "cpu"
        self._control = ControlProcess(model, pool, store, controlled)
        self._conditions = Conditions(model.settings.threads, self._gpu)
        self._calls: list[Sample] = []
        self._control_calls: list[Sample] = []
        self._groups_warning: str | None = None
        self._recompiled: Counter[str] = Counter()  # the number of compilations during timing, by case id
        self._patience_s = _PATIENCE_S
        self._timing_plan = TimingPlan(plan.options, correct, controlled)
        verifications = [verified.verification for verified in correct]
        self._call_plan = CallPlan(verifications, self._timing_plan.pilot()[0].rounds, shuffler)
        self._stored_at = -math.inf  # when the samples were last stored
        self._first_start_s = 0.0  # the time spent in starting the first trial's workers, which no budget covers
        self._rounds_s = 0.0  # the time spent in the rounds that were kept
        self._cpu: int | None = None  # the core on which the last turn ended, and on which the next turn begins

    def run(self) -> None:
        """Time the cases and store the results. If timing is interrupted, store the times so far without verdicts."""
        finished = False
        try:
            self._time_trials()
            self._control.stop()
            self._for_each_active([timed for timed in self._cases if timed.process.worker], self._recheck)
            finished = True
        finally:
            self._store_samples()
            self._store_times(finished)

    def _time_trials(self) -> None:
        """Run the pilot trials, then more for the cases whose intervals are too wide, while the time budget lasts."""
        plan = self._timing_plan
        started = time.monotonic()
        groupings = self._groupings()
        trials = plan.pilot()
        while trials:
            total = len(plan.done) + len(trials)
            for index, trial in enumerate(trials):
                label = f"{self._model.title}: timing, trial {len(plan.done) + 1} of {total}"
                self._progress.stage(label, plan.seconds(trials[index:]))
                cases = [timed for timed in self._cases if timed.id in trial.cases]
                for group in next(groupings):
                    if group := [timed for timed in group if timed in cases]:
                        self._time_group(group, trial.rounds)
                plan.done.append(trial)
            # A quick run and a busy machine give no verdict, so more trials would not help.
            if self._options.quick or self._conditions.heavy:
                return
            spent_s = time.monotonic() - started - self._first_start_s
            trials = plan.follow_up(self._pairs(), self._control_series(), spent_s, self._rounds_s)

    def _memory_limits(self) -> memory_groups.Need:
        """Return the limits on a group of workers: MB of RAM, MB of GPU memory, and processes on the GPU.

        The memory that the model's workers already hold counts as free.
        """
        memory_mb = machine.available_mb() + sum(worker.held_mb() for worker in self._workers())
        if self._gpu is None:
            return _USABLE_MEMORY_FRACTION * memory_mb, math.inf, math.inf
        gpu_mb = self._gpu.free_mb() + sum(
            timed.verified.gpu_memory_mb or 0 for timed in self._cases if timed.process.worker
        )
        return (
            _USABLE_MEMORY_FRACTION * memory_mb,
            _USABLE_MEMORY_FRACTION * gpu_mb,
            1 if self._gpu.exclusive else math.inf,
        )

    def _groupings(self) -> Iterator[list[list[_TimedCase]]]:
        """Yield each trial's groups of cases. A group fits in memory at once, and usually holds every case."""
        self._pool.spare.clear()  # The waiting workers are needed now, so the pool may no longer end them for memory.
        needs = [(timed.verified.verification.peak_mb, timed.verified.gpu_memory_mb or 0, 1) for timed in self._cases]
        limits = self._memory_limits()
        for groups in memory_groups.random_groups(needs, limits, self._shuffler):
            if len(groups) > 1 and not self._groups_warning:
                self._groups_warning = _groups_warning(needs, limits)
                for timed in self._cases:
                    timed.process.stop()
            yield [[self._cases[index] for index in group] for group in groups]

    def _for_each_active(
        self, cases: Sequence[_TimedCase], step: Callable[[_TimedCase], object], at_once: int = 1
    ) -> None:
        """Run `step` on each active case, `at_once` at a time. If the step fails, store that and drop the case."""

        def attempt(timed: _TimedCase) -> Failure | None:
            try:
                step(timed)
            except Failure as failure:
                return failure
            return None

        cases = _active(cases)
        for timed, failure in zip(cases, self._pool.side_by_side(attempt, cases, at_once), strict=True):
            if failure:
                timed.active = False
                self._store.add_late_fault(timed.case, failure)

    def _start_workers(self, group: Sequence[_TimedCase]) -> None:
        """Start, load and warm up a worker for each case of the group that has no live worker.

        Workers load in parallel, but warm up one at a time, since calls that share cores take many times as long.
        """
        trial = len(self._timing_plan.done)
        stopped = [timed for timed in group if not timed.process.worker]
        self._shuffler.shuffle(stopped)  # No backend should always be the first to be forked.
        stopped.sort(key=lambda timed: not timed.loads_slowly)  # The workers that load slowly start first.
        short_of_memory = self._groups_warning is not None
        at_once = 1 if short_of_memory else machine.usable_threads()
        self._for_each_active([timed for timed in stopped if timed.loads_beside_others], _TimedCase.load, at_once)
        if self._cases[0] in group:
            self._control.begin_trial(trial)
        self._pool.wait_until_idle()
        self._for_each_active([timed for timed in stopped if not timed.loads_beside_others], _TimedCase.load)
        self._for_each_active([timed for timed in stopped if not timed.warms_up_as_it_loads], _TimedCase.warm_up)
        for timed in stopped if trial else group:
            timed.first_trial = trial
            timed.serving_since = time.monotonic()

    def _time_group(self, group: Sequence[_TimedCase], rounds: int) -> None:
        """Time one trial of a group of cases that are in memory together."""
        started = time.monotonic()
        self._start_workers(group)
        if not self._timing_plan.done:
            self._first_start_s += time.monotonic() - started
        self._time_until_settled(group, rounds)
        if self._groups_warning:
            self._control.stop()
        self._for_each_active(group, self._finish_trial)

    def _time_until_settled(self, group: Sequence[_TimedCase], rounds: int) -> None:
        """Time a trial's rounds. If they were disturbed, discard them and repeat them with the same workers."""
        first_call = len(self._calls)
        first_control_call = len(self._control_calls)
        for retries_left in range(_RETRIES, -1, -1):
            del self._calls[first_call:], self._control_calls[first_control_call:]
            started = time.monotonic()
            conditions, compiled = self._time_rounds(group, rounds)
            taken_s = time.monotonic() - started
            if not retries_left or not self._worth_repeating(conditions, compiled, self._calls[first_call:]):
                break
        self._rounds_s += taken_s
        self._conditions.add(conditions)
        self._recompiled += compiled

    def _time_rounds(self, group: Sequence[_TimedCase], rounds: int) -> tuple[Conditions, Counter[str]]:
        """Time these rounds. Return the machine's other activity meanwhile, and how often each case compiled."""
        conditions = Conditions(self._model.settings.threads, self._gpu)
        compiled = Counter[str]()
        first_round = sum(trial.rounds for trial in self._timing_plan.done)
        round_numbers = range(first_round, first_round + rounds)
        for timed in group:
            timed.requests = self._call_plan.turns(timed.verified.verification, round_numbers)
        with conditions.watching(self._workers()):
            for round_number in round_numbers:
                self._time_round(group, round_number, conditions)

        def count_compilations(timed: _TimedCase) -> None:
            if count := timed.process.call(protocol.CountCompilations()).count:
                compiled[timed.id] = count

        self._for_each_active(group, count_compilations)
        return conditions, compiled

    def _time_round(self, group: Sequence[_TimedCase], round_number: int, conditions: Conditions) -> None:
        """Give each case of the group and the control workload one turn, in random order, and store the samples."""
        samples: list[Sample] = []
        control_samples: list[Sample] = []
        trial = len(self._timing_plan.done)

        def take_turn(timed: _TimedCase) -> None:
            request = timed.requests[round_number]
            reply = timed.process.call(replace(request, cpu=self._cpu))
            scale = 1 + timed.case.backend.slowdown  # `calibrate` plants a known slowdown, to see if it is found.
            calls = [(started_ns, round(scale * duration_ns)) for started_ns, duration_ns in reply.calls]
            for index, call in enumerate(calls):
                batch = request.batches[index] if request.batches else None
                samples.append(Sample(timed.id, trial, round_number, index, *call, batch, timed.first_trial))
            for (started_ns, _), phases in zip(calls, reply.phases_ns, strict=False):
                timed.phases_ns[started_ns] = [round(scale * duration_ns) for duration_ns in phases]
            timed.turns_ms.append(statistics.median(duration_ns for _, duration_ns in calls) / 1e6)
            self._cpu = reply.cpu
            if conditions.on_gpu:
                conditions.on_gpu.after_turn()

        order: list[_TimedCase | ControlProcess] = [*group, self._control]
        self._shuffler.shuffle(order)
        for member in order:
            if isinstance(member, _TimedCase):
                self._for_each_active([member], take_turn)
            elif member.worker:
                turn = schedule.control_turn([timed.call_s for timed in _active(self._cases)])
                control_samples, self._cpu = member.take_turn(turn, self._cpu, trial, round_number)
        if conditions.on_gpu:
            conditions.on_gpu.count_others(self._workers())
        self._calls += samples
        self._control_calls += control_samples
        if time.monotonic() - self._stored_at > _STORE_EVERY_S:
            self._store_samples()
        for timed in _active(group):
            self._progress.provisional(timed.case.row, statistics.median(timed.turns_ms))
        self._pool.tick()

    def _store_samples(self) -> None:
        self._store.add_samples(self._all_cases, self._calls, self._control_calls)
        self._stored_at = time.monotonic()

    def _worth_repeating(self, conditions: Conditions, compiled: Counter[str], calls: Sequence[Sample]) -> bool:
        """Return whether these rounds were disturbed by something that may pass.

        Rounds are worth repeating if a case compiled during timing for the first time, or was still warming up. If the
        machine was busy, this method waits for it, and returns whether it became quiet.
        """
        if conditions.heavy:
            if self._options.quick:
                return False
            started = time.monotonic()
            quiet = wait_for_quiet(self._model.settings.threads, self._gpu, self._workers(), self._patience_s)
            self._patience_s -= time.monotonic() - started
            return quiet
        return bool(compiled.keys() - self._recompiled.keys() or drift.warming_up(by_case(calls), _DRIFT_P_VALUE))

    def _finish_trial(self, timed: _TimedCase) -> None:
        """Take a case's extra GPU measurements, and check the outputs of its timed calls."""
        if timed.case.row.device == "cuda":
            times = timed.process.call(protocol.TimeOnGpu())
            timed.host_ns += times.host_ns
            timed.device_ns += times.device_ns
        self._recheck(timed, is_last=bool(self._groups_warning) or not timed.can_serve_again)

    def _recheck(self, timed: _TimedCase, is_last: bool = True) -> None:
        """Check the outputs of a case's timed calls. If this `is_last`, check the example and stop the worker."""
        rechecked = timed.process.call(protocol.Recheck(is_last))
        timed.calls_compared += rechecked.calls_compared
        if fault := rechecked.fault:
            timed.active = fault.status != "wrong"
            self._store.add_late_fault(timed.case, fault)
        if is_last or not timed.active:
            timed.process.stop()

    def _workers(self) -> list[Worker]:
        """Return the live workers of the cases and of the control workload."""
        workers = [*(timed.process.worker for timed in self._cases), self._control.worker]
        return [worker for worker in workers if worker]

    def _samples(self) -> Samples:
        """Return the samples of each active case, by case id."""
        calls = by_case(self._calls)
        return {timed.id: calls.get(timed.id, []) for timed in _active(self._cases)}

    def _pairs(self) -> Pairs:
        """Return the active cases' samples. Cases are alike if they differ at most in their compiler's version."""
        work = {case.row.case: (case.source, case.model.settings, case.options) for case in self._all_cases}
        return Pairs(self._samples(), work)

    def _speedups(self) -> list[intervals.Speedup]:
        """Return the speed-up of each active case over the first, which is normally the baseline."""
        pairs = self._pairs()
        cases = list(pairs.samples)
        return [speedup for case in cases[1:] if (speedup := pairs.speedup(cases[0], case))]

    def _control_series(self) -> dict[str, controls.Series]:
        """Return the times of each part of the control workload. The result is empty if the workload is not enabled."""
        parts = control_parts(self._model.title, by_case(self._control_calls)) if self._control.enabled else {}
        return {part: controls.series(samples) for part, samples in parts.items()}

    def _warnings(self, rows: Sequence[Row], finished: bool) -> Iterator[str | Note]:
        options = self._options
        yield from self._conditions.warnings()
        if self._groups_warning:
            yield self._groups_warning
        yield from ranking.drift_warnings(rows, self._samples())
        for timed in self._cases:
            if timed.verified.verification.remembers:
                yield (
                    f"{timed.case.backend.name} is much quicker on an input that it has seen, so all backends were "
                    "timed on new values made from one of your examples, and not on the mix of them."
                )
            if count := self._recompiled[timed.id]:
                yield (
                    f"{timed.case.backend.name} recompiled {count} times during timing, so it gets no speed-up; "
                    "TORCH_LOGS=recompiles shows which guard fails."
                )
        widest = max((speedup.half_width for speedup in self._speedups()), default=0.0)
        if finished and options.resolve and widest > options.resolve:
            yield (
                f"the widest interval is ±{widest:.2%}, not the ±{options.resolve:.2%} that --resolve asks for; raise "
                f"--budget above {options.time_budget_s:g} s, or use a quieter machine."
            )

    def _store_times(self, finished: bool) -> None:
        """Store the model's warnings and each row's times. Rows get verdicts and ranks only if timing `finished`."""
        title = self._model.title
        samples = self._samples()
        rows = [
            timed.with_further_times(self._store.row(timed.case), samples[timed.id]) for timed in _active(self._cases)
        ]
        rows = [replace(row, examples_timed=self._call_plan.examples) for row in rows]
        for warning in self._warnings(rows, finished):
            self._store.warn(Note.of(warning).about(title))
        if self._conditions.on_gpu:
            self._store.add_gpu_readings(title, self._conditions.on_gpu.describe())
        disturbed = set(samples) if self._conditions.heavy else {*self._recompiled, *drift.warming_up(samples)}
        give_verdicts = finished and not self._options.quick
        scored = ranking.score(rows, self._all_cases[0].row, self._pairs(), give_verdicts, disturbed)
        self._store.add_times(title, list(map(ranking.with_launch_note, scored.values())), finished)
