"""Judge a backend's training steps: first its loss on every input, and then all that a few steps change."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from harness.core.job import Job
from harness.core.notes import Note
from harness.core.verdict import Verdict
from harness.programs.training import measures
from harness.programs.training import reference as steps
from harness.programs.training.measures import BUFFER, GRADIENT, GROUPS, UPDATE
from harness.programs.training.step import Step
from harness.verify.comparators import Call, Comparator, verdict_of
from harness.verify.reference.stored import Reference
from harness.verify.tasks.task import RunModel, Task

# The largest error budget that can give `ok`. A gradient that is halved is off by twice this.
CEILING = 0.25
# Other random numbers move the loss by less than this multiple of its range over the reference's seeds.
_RANGES_BY_CHANCE = 3
_NOUNS = {GRADIENT: "the gradient of", BUFFER: "the change of", UPDATE: "the update of"}
_OTHER_NUMBERS = (
    "Other random numbers than eager's would move the loss as far, so this may be no fault; "
    "set each dropout's p to 0 to tell."
)
_KEEPS_STATE = (
    "The model keeps state outside its parameters and buffers, so a step cannot be repeated, and only its loss was "
    "compared; register that state as a buffer."
)


class _Result(NamedTuple):
    """How one tensor of one step compares with the reference."""

    step: int
    group: str
    name: str
    error: float
    budget: float
    is_absent: bool  # whether the backend left a gradient out, or a tensor unchanged

    @property
    def is_wrong(self) -> bool:
        return self.error > self.budget

    def finding(self) -> str:
        if self.is_absent:
            return (
                f"the gradient of {self.name} is missing or zero"
                if self.group == GRADIENT
                else f"{self.name} is not updated"
            )
        if not math.isfinite(self.error):
            return f"{_NOUNS[self.group]} {self.name} differs from the reference"
        return (
            f"{_NOUNS[self.group]} {self.name} is off by {self.error:.1e} of its norm, and {self.budget:.1e} is allowed"
        )


class StepComparator(Comparator):
    """`loaded` returns the backend's step, once the worker has loaded it."""

    def __init__(self, job: Job, reference: Reference, task: type[Task], loaded: Callable[[], Step]) -> None:
        super().__init__(job, reference, task)
        self._loaded = loaded

    @cached_property
    def _summary(self) -> steps.Summary:
        return self.reference.load_extra(steps.EXTRA, steps.Summary)

    def doubt_about_reference(self, call: Call) -> str | None:
        """Doubt a wrong loss that other random numbers could explain. A backend that draws none is wrong."""
        if not (self.job.program.cache_parts[steps.IS_RANDOM] and self._loaded().has_drawn):
            return None
        if call.input == 0 and len(self.reference.descriptions) > 1:  # A further input's reference has no others.
            ((path, expected),) = self.reference.answer(0).items()
            distance = np.abs(call.outputs.get(path, np.nan) - expected.values).max()
            if not distance <= _RANGES_BY_CHANCE * self._summary.loss_range:
                return None
        return _OTHER_NUMBERS

    def _results(self, run: RunModel, numbers: Sequence[int]) -> Iterator[_Result]:
        """Take these steps, and yield the result for each tensor. Parameters come in order from the loss."""
        summary, step = self._summary, self._loaded()
        usual_start = step.start
        places = {name: place for place, name in enumerate(summary.from_the_loss)}
        for number in numbers:
            step.start, expected = steps.read_step(self.reference.folder, number)
            run(self.reference.inputs(number % len(self.reference.descriptions)))
            effects = measures.effects_of(step)
            for group in GROUPS:
                for name in sorted(expected[group], key=lambda name: places.get(name, len(places))):
                    got, budget = effects[group].get(name), summary.budgets[group][name]
                    error = expected[group][name].error(got)
                    yield _Result(number, group, name, error, budget, is_absent=got is None or not got.any())
        step.start = usual_start

    def _fault(self, results: Sequence[_Result]) -> Verdict | None:
        """Return the verdict on the first wrong tensor, if there is one.

        A small excess in a single step may be a rare input of a ReLU that crossed zero, so it decides nothing.
        """
        if not (wrong := [result for result in results if result.is_wrong]):
            return None
        first = wrong[0]
        count = sum((result.step, result.group) == (first.step, first.group) for result in wrong)
        description = self.reference.descriptions[first.step % len(self.reference.descriptions)]
        reason = description + f", in step {first.step + 1}, {first.finding()}."
        if count > 1:
            reason += f" In all, {count:,} {first.group}s differ in that step."
        is_certain = len({result.step for result in wrong}) > 1 or any(result.error > CEILING for result in wrong)
        doubt = None if is_certain else "No other step shows that."
        verdict = verdict_of("unverified" if doubt else "wrong", Note.join([reason, doubt]), first.error, first.budget)
        return verdict if doubt else replace(verdict, wrong_tensor=first.name)

    def _weakness(self, results: Sequence[_Result]) -> str | None:
        """Return why agreement on these steps proves too little, or None."""
        if not self._summary.has_gradients:
            return "In eager, every gradient is zero or some are not finite, so agreement proves nothing."
        if loose := [result for result in results if result.budget > max(CEILING, self._summary.tolerance or 0)]:
            names = {result.name for result in loose}
            return (
                f"Rounding alone moves {_NOUNS[loose[0].group]} {loose[0].name} so far in eager that agreement would "
                f"prove little, as it does for {len(names):,} of {len({result.name for result in results}):,} tensors; "
                "trained weights or a larger batch may do better."
            )
        return None

    def _what_was_compared(self) -> str:
        summary = self._summary
        gradients, buffers = summary.budgets[GRADIENT], summary.budgets[BUFFER]
        return (
            f"Over {summary.steps} steps, the gradients ({len(gradients):,}), buffers ({len(buffers):,}) and updates "
            f"were compared with {'float64' if summary.in_float64 else 'eager in float32'}. The least certain gradient "
            f"may be off by {max(gradients.values(), default=0):.1e} of its norm."
        )

    def conclude(self, calls: Sequence[Call], run: RunModel) -> Verdict:
        verdict = self.judge(calls)
        if any(self.compare(call).wrong for call in calls):  # With another loss, the gradients must differ too.
            return verdict
        if self.reference.stateful:
            return verdict_of("unverified", _KEEPS_STATE, math.nan, math.nan)
        summary = self._summary
        results = list(self._results(run, range(summary.steps)))
        fault = self._fault(results)
        if fault and (fault.status == "wrong" or verdict.status == "ok"):
            return fault
        judged = [result for result in results if math.isfinite(result.budget)]
        if worst := max(judged, key=lambda result: result.error / result.budget, default=None):
            verdict = replace(verdict, error=worst.error, error_budget=worst.budget)
            verdict.notes.append(Note(self._what_was_compared()))
        if verdict.status == "ok" and (weakness := self._weakness(results)):
            verdict.status = "unverified"
            verdict.set_reason(weakness)
        return verdict

    def recheck(self, run: RunModel) -> Verdict | None:
        """Take one of the steps again, since timed calls are compared only by their loss."""
        fault = self._fault(list(self._results(run, range(self._summary.steps)[-1:])))
        return fault if fault and fault.status == "wrong" else None
