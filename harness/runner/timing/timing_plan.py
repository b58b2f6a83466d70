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
from harness.runner.timing.ranking import Samples

IMPORT_S = 2.0  # the approximate time that a trial's fork server takes to import torch
# Until timing has taken this long, it aims for a narrow interval for every case, which makes `compare` more sensitive.
_SHORT_S = 30.0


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
        self._wide = self._narrow if options.resolve or options.time_budget_s > DEFAULT_TIME_BUDGET_S else schedule.WIDE
        # These factors correct the estimated cost of starting a trial and of a round, by measured / estimated time.
        self._start_factor = self._round_factor = 1.0
        self.done: list[Trial] = []

    def _costs(self, cases: Sequence[str]) -> schedule.Costs:
        """Estimate the time to start a trial of these cases, and the time of one of its rounds."""
        outcomes = [self._verified[case] for case in cases]
        start_s = IMPORT_S + sum(outcome.start_s for outcome in outcomes)
        costs = schedule.costs_of([outcome.verification.call_s for outcome in outcomes], start_s, self._controlled)
        return schedule.Costs(costs.start_s * self._start_factor, costs.round_s * self._round_factor)

    def seconds(self, trials: Sequence[Trial]) -> float:
        """Estimate how long these trials will take. The model's first trial costs no start, since its workers exist."""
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
        self, samples: Samples, control: Mapping[str, controls.Series], spent_s: float, rounds_s: float
    ) -> list[Trial]:
        """Plan the next stage, which is empty if every goal is met or no time is left.

        `samples` holds the cases that have not failed, and `control` the control workload's times. `spent_s` is all the
        time that timing has taken so far, and `rounds_s` is the part of it that was spent in rounds.
        """
        self._start_factor *= (spent_s - rounds_s) / sum(self._costs(trial.cases).start_s for trial in self.done[1:])
        self._round_factor *= rounds_s / sum(trial.rounds * self._costs(trial.cases).round_s for trial in self.done)
        time_budget_s = self._options.time_budget_s
        for width, until_s in ((self._wide, time_budget_s), (self._narrow, min(_SHORT_S, time_budget_s))):
            if stage := self._stage(self._goals(samples, control, width), list(samples), until_s - spent_s):
                return stage
        return []

    def _goals(self, samples: Samples, control: Mapping[str, controls.Series], width: float) -> Iterator[_Goal]:
        """Yield a goal for each case against the control workload, the baseline, and any case of similar speed.

        A pair of similar speed always gets the narrow half-width. The other goals get `width`.
        """
        for case in samples if control else ():
            adjusted, _ = controls.adjusted(controls.Timings(controls.series(samples[case]), control))
            yield _Goal(adjusted.as_ratio(), width, [case])
        for first, second in itertools.combinations(samples, 2):
            if (speedup := intervals.speedup(samples[first], samples[second])) is None:
                continue
            if schedule.is_close(speedup):
                yield _Goal(speedup, self._narrow, [first, second])
            elif first == next(iter(samples)):
                yield _Goal(speedup, width, [first, second])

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
