"""Run builds beside eager on the calls that the model really makes, to find whether they are right and faster.

The model goes on with eager's output, so each build sees the inputs that it would see in the untouched model. The call
on which a build is furthest from eager is then judged against float64, as a whole model's input is.
"""

import copy
import math
import statistics
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.core import shape_conditions
from harness.core.backend import Backend
from harness.core.clock import Clock
from harness.core.errors import ErrorReport
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.tensors import shapes, trees
from harness.core.workload import Workload
from harness.models import outputs
from harness.programs.partial import builds, files, survey, swapping
from harness.programs.partial.candidates import Attempt, Candidate
from harness.programs.partial.inputs import Inputs
from harness.programs.partial.swapping import Arguments, Call, Forward, Part, Shapes
from harness.verify import arrays, judge
from harness.verify.reference.reference_calls import ModelPair
from harness.verify.tensors import FLOOR, ReferenceOutput, tensor_diff

# A build is timed in at least the first number of calls, and in up to the second if they take under `_TIMING_S` in all.
# Its first call at each shape may compile or allocate, and does not count.
_FEWEST_TIMED_CALLS, _MOST_TIMED_CALLS = 3, 50
_TIMING_S = 1.0
_CLEARLY_SLOWER = 1.05  # A build whose first timed calls take this multiple of eager's time is not tried further.
_BETWEEN = (0.13, 0.37, 0.71)  # how far the further shapes of a build lie from one end of its range to the other


class _PartPair(ModelPair):
    """The eager copy and the float64 copy of a single module."""

    def __init__(self, job: Job, workload: Workload) -> None:
        self._workload = workload
        super().__init__(replace(job, spec=replace(job.spec, origin="script")))

    def fresh(self, job: Job) -> Workload:
        return replace(self._workload, module=copy.deepcopy(self._workload.module))


def _error(expected: judge.Outputs, got: judge.Outputs) -> float:
    if expected.keys() != got.keys():
        return math.inf
    widened = (values.astype(np.float64) if values.dtype.kind == "f" else values for values in expected.values())
    return max(
        tensor_diff(ReferenceOutput(values), actual).error for values, actual in zip(widened, got.values(), strict=True)
    )


def cloned(call: Call) -> Call:
    return Call.of(*trees.map_tensors(lambda tensor: tensor.detach().clone(), call.arguments))


def eager_output(job: Job, path: str, output: Any) -> Any:
    """Return what a module's `forward` gave, as its build should give it."""
    return output if path else outputs.without(output, outputs.dropped_paths(job.program.outputs))


@contextmanager
def blaming(attempt: Attempt, candidate: Candidate, folder: Path) -> Iterator[None]:
    """Make an error, a crash or a time-out within the block the fault of this attempt."""
    with files.working_on(folder, candidate.key):
        try:
            yield
        except OSError:  # A full disk is not the module's fault.
            raise
        except (Exception, SystemExit) as error:
            traceback.print_exc()
            report = ErrorReport.of(error)
            attempt.fault = "failed", Note(report.reason, report.public_reason)


@dataclass(eq=False)
class _Trial:
    """What has been seen of an attempt so far."""

    candidate: Candidate
    attempt: Attempt
    module: torch.nn.Module  # the candidate's bare module
    loaded: dict[Part, builds.Loaded] = field(default_factory=dict)
    shapes_seen: set[Shapes] = field(default_factory=set)
    ratios: list[float] = field(default_factory=list)
    last_input: int | None = None  # the last of the model's inputs that reached a build
    worst_error: float = 0.0
    worst: tuple[Call, judge.Outputs] | None = None

    @property
    def is_ruled_out(self) -> bool:
        """Return whether the attempt cannot be chosen, so that it need not see further inputs."""
        is_slower = len(self.ratios) >= _FEWEST_TIMED_CALLS and statistics.median(self.ratios) > _CLEARLY_SLOWER
        return bool(self.attempt.fault) or (is_slower and self.candidate.must_be_faster)


class Checker:
    """Sets the `fault` or the `ratio` of attempts whose builds are in `folder`."""

    def __init__(self, backend: Backend, job: Job, inputs: Inputs, folder: Path) -> None:
        self._backend = backend
        self._job = job
        self._inputs = inputs
        self._folder = folder
        self._is_inside = False
        self._input_number = 0
        # A build that is as close to eager as the whole model has to be needs no float64 answer.
        self._surely_right = min(filter(math.isfinite, inputs.reference.shared_budgets().values()), default=FLOOR)

    def _compare(self, trial: _Trial, call: Call, expected: judge.Outputs) -> int | None:
        """Run the build that fits the call, and return its time. Return None if none fits, or if it raises."""
        part = next((part for part in trial.loaded if part.fits(call.shapes)), None)
        if part is None or trial.attempt.fault:
            return None
        with blaming(trial.attempt, trial.candidate, self._folder):
            started = survey.now_ns(self._inputs.device)
            output = trial.loaded[part](call)
            elapsed_ns = survey.now_ns(self._inputs.device) - started
            got = arrays.to_arrays(output)
            if (error := _error(expected, got)) > max(trial.worst_error, self._surely_right):
                trial.worst_error, trial.worst = error, (call, got)
            return elapsed_ns
        return None

    def _handle(self, trials: Sequence[_Trial], forward: Forward, arguments: Arguments) -> Any:
        call = Call.of(*arguments)
        trials = [trial for trial in trials if trial.candidate.signature == call.signature and not trial.is_ruled_out]
        if self._is_inside or not trials:
            return swapping.in_pytorch(forward, call)
        self._is_inside = True
        try:
            untouched = cloned(call)
            started = survey.now_ns(self._inputs.device)
            output = swapping.in_pytorch(forward, call)
            eager_ns = survey.now_ns(self._inputs.device) - started
            expected = arrays.to_arrays(eager_output(self._job, trials[0].candidate.path, output))
            for trial in trials:
                if (compiled_ns := self._compare(trial, untouched, expected)) is not None:
                    trial.ratios += [compiled_ns / eager_ns] if call.shapes in trial.shapes_seen else []
                    trial.shapes_seen.add(call.shapes)
                    trial.last_input = self._input_number
        finally:
            self._is_inside = False
        return output

    def _run(self, number: int) -> None:
        self._input_number = number
        self._inputs.run(number)

    def _run_model(self, trials: Sequence[_Trial]) -> None:
        """Run every input, and then repeat inputs until each build has been timed often enough."""
        by_module: dict[torch.nn.Module, list[_Trial]] = {}
        for trial in trials:
            by_module.setdefault(trial.candidate.module, []).append(trial)
        with survey.intercepting({module: partial(self._handle, own) for module, own in by_module.items()}):
            for number in range(len(self._inputs)):
                if not all(trial.is_ruled_out for trial in trials):
                    self._run(number)
            deadline = Clock.seconds() + _TIMING_S
            for _ in range(_MOST_TIMED_CALLS):
                wanted = _MOST_TIMED_CALLS if Clock.seconds() < deadline else _FEWEST_TIMED_CALLS
                lacking = (trial for trial in trials if len(trial.ratios) < wanted and not trial.is_ruled_out)
                for number in {trial.last_input for trial in lacking if trial.last_input is not None}:
                    self._run(number)

    def _try_between(self, trial: _Trial, part: Part) -> bool:
        """Compare a build at shapes inside its range that the model did not use. Return whether any could be."""
        example, _ = trial.candidate.examples[tuple(map(tuple, part.shapes[0]))]
        ends = [
            [list(map(end, zip(*of_input, strict=True))) for of_input in zip(*part.shapes, strict=True)]
            for end in (min, max)
        ]
        compared = False
        for share in _BETWEEN:
            between = [
                np.rint(np.add(low, share * np.subtract(high, low))).astype(int)
                for low, high in zip(*ends, strict=True)
            ]
            call = Call.of(*trees.with_tensors(example.arguments, list(map(shapes.tiled, example.tensors, between))))
            if call.shapes not in trial.shapes_seen and part.fits(call.shapes):
                try:
                    expected = arrays.to_arrays(swapping.in_pytorch(trial.module, cloned(call)))
                except Exception:  # The module itself does not take these shapes.
                    continue
                compared |= self._compare(trial, call, expected) is not None
        return compared

    def _within_evidence(self, trial: _Trial, part: Part) -> Part:
        """Return the part, limited to the shapes that were compared if none between them could be."""
        free = [(position, axis) for position, axes in enumerate(shapes.varying(part.shapes)) for axis in axes]  # type: ignore[arg-type]
        if not free or self._try_between(trial, part) or not trial.shapes_seen:
            return part
        listed = " or ".join(shape_conditions.as_in(seen, free) for seen in sorted(trial.shapes_seen))
        return replace(part, conditions=[listed])

    def _judge_worst(self, trial: _Trial) -> None:
        if trial.worst is None or trial.attempt.fault:
            return
        call, got = trial.worst
        inputs, kwargs = call.arguments
        pair = _PartPair(self._job, Workload(module=trial.module, inputs=inputs, kwargs=kwargs))
        description = Note("On one of its calls")
        (sample,) = pair.with_allowance([pair.evaluate(description, call.tensors, out_of_range=False)])
        budgets = {path: min(budget, pair.limits.ceiling) for path, budget in sample.budgets.items()}
        if (diff := judge.worst(sample.answer, budgets, got)).wrong and diff.error > self._surely_right:
            trial.attempt.fault = "wrong", diff.reason(description)

    @torch.no_grad()
    def check(self, attempts: Sequence[tuple[Candidate, Attempt]]) -> None:
        trials = []
        for candidate, attempt in attempts:
            trial = _Trial(candidate, attempt, builds.bare(candidate.module, candidate.path, self._job))
            with blaming(attempt, candidate, self._folder):
                for part in attempt.parts:
                    module = copy.deepcopy(trial.module) if self._backend.reads == "module" else trial.module
                    trial.loaded[part] = builds.Loaded(self._backend, self._job, part, module, self._folder)
                trials.append(trial)
        self._run_model(trials)
        for trial in trials:
            attempt = trial.attempt
            attempt.parts = [self._within_evidence(trial, part) for part in attempt.parts]
            self._judge_worst(trial)
            if trial.ratios:
                attempt.ratio = statistics.median(trial.ratios)
            elif not attempt.fault:
                attempt.fault = "unsuitable", Note("The model did not repeat the calls that it was built for.")
