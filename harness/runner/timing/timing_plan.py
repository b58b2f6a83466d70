"""Decide which of a model's cases each trial times, and for how many rounds.

Trials are planned in stages: first a pilot, and then follow-up stages until the confidence intervals are narrow enough
or the time budget is spent. `results/stats/schedule.py` has the statistics.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.results.stats import controls, intervals, schedule
from harness.runner.options.run_options import RunOptions
from harness.runner.options.schema import DEFAULT_TIME_BUDGET_S
from harness.runner.preparing.outcomes import Verified
from harness.runner.timing.pairs import Pairs

_CHANGEOVER_S = 0.5  # the approximate time between two trials, apart from starting the cases' workers
_KEPT_START_S = 0.2  # the most that a trial pays, on average, for starting a worker that may serve several trials
# Until timing has taken this long, it aims for a narrow interval for every case, which makes `compare` more sensitive.
_SHORT_S = 8.0


@dataclass(frozen=True)
class Trial:
    """The plan of one trial: its number of rounds, and the ids of the cases that it times."""

    rounds: int
    cases: list[str]


@dataclass(frozen=True)
class _Goal:
    """A ratio whose confidence interval should reach the half-width `width`, and the cases that it depends on."""

    speedup: intervals.Speedup
    width: float
    cases: list[str]


class TimingPlan:
    """Plans the trials of one model.

    `correct` holds the cases to time, with the baseline first. `controlled` says whether the control workload takes
    turns too. The caller appends each trial to `done` once it has been timed.
    """

    def __init__(self, options: RunOptions, correct: Sequence[Verified], controlled: bool) -> None:
        self._options = options
        self._controlled = controlled
        self._verified = {verified.case.row.case: verified for verified in correct}
        self._narrow = options.resolve or schedule.NARROW
        self._is_thorough = bool(options.resolve) or options.time_budget_s > DEFAULT_TIME_BUDGET_S
        # These factors correct the estimated cost of starting a trial and of a round, by measured / estimated time.
        self._start_factor = self._round_factor = 1.0
        self.done: list[Trial] = []

    def _costs(self, cases: Sequence[str]) -> schedule.Costs:
        """Estimate the time to start a trial of these cases, and the time of one of its rounds."""
        outcomes = [self._verified[case] for case in cases]
        start_s = _CHANGEOVER_S + sum(
            min(outcome.start_s, _KEPT_START_S) if outcome.case.may_keep_worker else outcome.start_s
            for outcome in outcomes
        )
        costs = schedule.costs_of([outcome.verification.call_s for outcome in outcomes], start_s, self._controlled)
        return schedule.Costs(costs.start_s * self._start_factor, costs.round_s * self._round_factor)

    def seconds(self, trials: Sequence[Trial]) -> float:
        """Estimate how long these trials will take. The start of the model's first trial is not counted."""
        total_s = sum(self._costs(trial.cases).of([trial.rounds]) for trial in trials)
        return total_s if self.done else total_s - self._costs(trials[0].cases).start_s

    def pilot(self) -> list[Trial]:
        """Plan the first stage, which times every case and shows how noisy the timing is."""
        cases = list(self._verified)
        options = self._options
        return [
            Trial(rounds, cases) for rounds in schedule.pilot(self._costs(cases), options.time_budget_s, options.quick)
        ]

    def follow_up(
        self, pairs: Pairs, control: Mapping[str, controls.Series], spent_s: float, rounds_s: float
    ) -> list[Trial]:
        """Plan the next stage, which is empty if every goal is met or no time is left.

        `pairs` holds the cases that have not failed, and `control` the control workload's times. `spent_s` is all the
        time that timing has taken so far, and `rounds_s` is the part of it that was spent in rounds.
        """
        self._start_factor *= (spent_s - rounds_s) / sum(self._costs(trial.cases).start_s for trial in self.done[1:])
        self._round_factor *= rounds_s / sum(trial.rounds * self._costs(trial.cases).round_s for trial in self.done)
        time_budget_s = self._options.time_budget_s
        cases = list(pairs.samples)
        if not self._is_thorough and (stage := self._stage(self._needed_goals(pairs), cases, time_budget_s - spent_s)):
            return stage
        until_s = time_budget_s if self._is_thorough else min(_SHORT_S, time_budget_s)
        return self._stage(self._narrow_goals(pairs, control), cases, until_s - spent_s) if spent_s < until_s else []

    def _needed_goals(self, pairs: Pairs) -> Iterator[_Goal]:
        """Yield the goals of a default run, for each case against the baseline and against any case of similar speed.

        On an unsteady machine, trials alone cannot narrow the interval between unlike cases. They then only need to be
        as precise as the machine allows, unless the time budget could settle a verdict that is in doubt.
        """
        for first, second in itertools.combinations(pairs.samples, 2):
            if (measured := pairs.measured(first, second)) is None:
                continue
            unsteadiness = pairs.unsteadiness(first, second)
            speedup = unsteadiness.widen(measured)
            attainable = unsteadiness.half_width(self._options.time_budget_s)
            can_settle = speedup.verdict == "unclear" and attainable < intervals.width_to_settle(speedup.ratio)
            if can_settle or (schedule.is_close(speedup) and unsteadiness.half_width() < self._narrow):
                yield _Goal(speedup, self._narrow, [first, second])
            elif first == next(iter(pairs.samples)) or schedule.is_close(speedup):
                yield _Goal(measured, max(schedule.WIDE, unsteadiness.half_width()), [first, second])

    def _narrow_goals(self, pairs: Pairs, control: Mapping[str, controls.Series]) -> Iterator[_Goal]:
        """Yield a narrow goal for each case against the control workload, the baseline and any case of like speed."""
        for case, samples in pairs.samples.items() if control else ():
            adjusted, _ = controls.adjusted(controls.Timings(controls.series(samples), control))
            yield _Goal(adjusted.with_shared_workers(samples).as_ratio(), self._narrow, [case])
        for first, second in itertools.combinations(pairs.samples, 2):
            speedup = pairs.speedup(first, second)
            if speedup and (first == next(iter(pairs.samples)) or schedule.is_close(speedup)):
                yield _Goal(speedup, self._narrow, [first, second])

    def _stage(self, goals: Iterable[_Goal], cases: Sequence[str], left_s: float) -> list[Trial]:
        """Plan trials that should meet the missed goals within `left_s` seconds.

        The baseline is in every trial. Any other case is left out once its goals are predicted to be met.
        """

        def needed_cases() -> list[str]:
            return [case for case in cases if case == cases[0] or any(case in goal.cases for goal in missed)]

        if not (missed := [goal for goal in goals if goal.speedup.half_width > goal.width]):
            return []
        targets = [(goal.speedup, goal.width) for goal in missed]
        done_rounds = [trial.rounds for trial in self.done]
        stage: list[Trial] = []
        for rounds in schedule.follow_up(targets, done_rounds, self._costs(needed_cases()), left_s):
            stage.append(Trial(rounds, needed_cases()))
            planned_rounds = [*done_rounds, *(trial.rounds for trial in stage)]
            missed = [
                goal for goal in missed if schedule.needs_more(goal.speedup, goal.width, planned_rounds)
            ] or missed
        return stage
