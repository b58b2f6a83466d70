"""Which of a model's cases each trial times, and for how many rounds."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from harness.results.stats import controls, intervals, schedule
from harness.runner.options.run_options import RunOptions
from harness.runner.options.schema import DEFAULT_TIME_BUDGET_S
from harness.runner.preparing.outcomes import Verified
from harness.runner.timing.ranking import Samples

IMPORT_S = 2.0  # roughly, for a trial's fork server
_SHORT_S = 30.0  # within this time, every interval is made narrow, since `compare` gains by that


@dataclass(frozen=True)
class Trial:
    rounds: int
    cases: list[str]


@dataclass(frozen=True)
class _Goal:
    """An interval between these cases, and the half-width that it should reach."""

    found: intervals.Speedup
    width: float
    cases: list[str]


class TimingPlan:
    """`correct` has the baseline first. `done` lists the trials that have been timed."""

    def __init__(self, options: RunOptions, correct: Sequence[Verified], controlled: bool) -> None:
        self._options, self._controlled = options, controlled
        self._verified = {one.case.row.case: one for one in correct}
        self._narrow = options.resolve or schedule.NARROW
        self._wide = self._narrow if options.resolve or options.time_budget_s > DEFAULT_TIME_BUDGET_S else schedule.WIDE
        self._start_factor = self._round_factor = 1.0  # the time that they have taken, over what was expected
        self.done: list[Trial] = []

    def _costs(self, cases: Sequence[str]) -> schedule.Costs:
        verified = [self._verified[case] for case in cases]
        start_s = IMPORT_S + sum(one.start_s for one in verified)
        costs = schedule.costs_of([one.verification.call_s for one in verified], start_s, self._controlled)
        return schedule.Costs(costs.start_s * self._start_factor, costs.round_s * self._round_factor)

    def seconds(self, trials: Sequence[Trial]) -> float:
        """How long these next ones should take. The workers of the very first are running already."""
        total_s = sum(self._costs(one.cases).of([one.rounds]) for one in trials)
        return total_s if self.done else total_s - self._costs(trials[0].cases).start_s

    def pilot(self) -> list[Trial]:
        cases, options = list(self._verified), self._options
        return [
            Trial(rounds, cases) for rounds in schedule.pilot(self._costs(cases), options.time_budget_s, options.quick)
        ]

    def follow_up(
        self, samples: Samples, control: Mapping[str, controls.Series], spent_s: float, rounds_s: float
    ) -> list[Trial]:
        """The next stage, if any. `samples` are of the cases that have not failed. `spent_s` includes `rounds_s`."""
        self._start_factor *= (spent_s - rounds_s) / sum(self._costs(one.cases).start_s for one in self.done[1:])
        self._round_factor *= rounds_s / sum(one.rounds * self._costs(one.cases).round_s for one in self.done)
        budget_s = self._options.time_budget_s
        for width, until_s in ((self._wide, budget_s), (self._narrow, min(_SHORT_S, budget_s))):
            if stage := self._stage(self._goals(samples, control, width), list(samples), until_s - spent_s):
                return stage
        return []

    def _goals(self, samples: Samples, control: Mapping[str, controls.Series], width: float) -> Iterator[_Goal]:
        """For each case against the control workload, against the baseline, and against any other that is close."""
        for case in samples if control else ():
            adjusted, _ = controls.adjusted(controls.Timings(controls.series(samples[case]), control))
            yield _Goal(adjusted.as_ratio(), width, [case])
        for one, other in itertools.combinations(samples, 2):
            if (found := intervals.speedup(samples[one], samples[other])) is None:
                continue
            if schedule.is_close(found):
                yield _Goal(found, self._narrow, [one, other])
            elif one == next(iter(samples)):
                yield _Goal(found, width, [one, other])

    def _stage(self, goals: Iterable[_Goal], cases: Sequence[str], left_s: float) -> list[Trial]:
        """The baseline is in every trial. Another case stays for as long as its intervals should need it."""

        def needed() -> list[str]:
            return [case for case in cases if case == cases[0] or any(case in goal.cases for goal in missed)]

        if not (missed := [goal for goal in goals if goal.found.half_width > goal.width]):
            return []
        wanted, done = [(goal.found, goal.width) for goal in missed], [one.rounds for one in self.done]
        stage: list[Trial] = []
        for rounds in schedule.follow_up(wanted, done, self._costs(needed()), left_s):
            stage.append(Trial(rounds, needed()))
            planned = [*done, *(one.rounds for one in stage)]
            missed = [goal for goal in missed if schedule.needs_more(goal.found, goal.width, planned)] or missed
        return stage
