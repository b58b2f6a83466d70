"""Compare a loaded backend with eager on the further inputs. `verify/further` describes the method."""

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from harness.core.errors import in_call
from harness.core.notes import Note
from harness.core.verdict import Verdict
from harness.core.workload import Workload
from harness.models import fingerprint
from harness.models.dataset import Loader
from harness.models.readers.reader import Batch
from harness.programs.program import Program
from harness.verify import judge
from harness.verify.comparators import BY_TASK, Call, verdict_of
from harness.verify.further import choosing
from harness.verify.further.screen import Screen
from harness.verify.further.stored import Entry, FurtherInputs
from harness.verify.judge import Outputs
from harness.verify.reference import build_reference
from harness.verify.reference.reference_calls import ModelPair, Tensors, run_model
from harness.verify.reference.stored import Reference
from harness.verify.tensors import CEILING, ReferenceOutput, limits_for

Run = Callable[[Tensors], Outputs]  # calls the backend, and returns its outputs by the paths that it gave them

# A backend that a task judges may be this many times as far from eager at another size as on any verified input.
_TASK_MARGIN = 4


class Expected(NamedTuple):
    """A further input with eager's outputs."""

    description: Note
    tensors: Tensors
    outputs: Outputs


def with_paths(outputs: Outputs, paths: Sequence[str], is_flat: bool) -> Outputs:
    """Return a backend's outputs by the model's paths, if it returned a flat list of the right length.

    `is_flat` says that the backend runs an exported graph, whose outputs are a flat list in any case.
    """
    is_flat_list = list(outputs) == [f"output[{position}]" for position in range(len(paths))]
    if is_flat_list and (is_flat or set(outputs) != set(paths)):
        return dict(zip(paths, outputs.values(), strict=True))
    return outputs


def _unverified(reason: Note) -> Verdict:
    return verdict_of("unverified", reason, math.nan, math.nan)


class FurtherChecks:
    """Judges calls on further inputs by their values. A check returns a verdict only if it finds a fault.

    If the backend `is_eager`, the reference stage has already made its calls, and they are not made again.
    """

    def __init__(self, program: Program, reference: Reference, run: Run, is_flat: bool, is_eager: bool) -> None:
        self._program = program
        job = self._job = program.job
        self._reference = reference
        self._run = run
        self._is_flat = is_flat
        self.inputs = FurtherInputs(reference.folder, self._read_batch, self._run_eager)
        self._is_eager = is_eager and self.inputs.index.torch_version == torch.__version__
        has_tolerance = self.inputs.index.tolerance is not None
        ceiling = 0 if has_tolerance else limits_for(job.judged_precision, job.settings.device).ceiling
        self.screen = Screen(reference, ceiling)
        self.sizes_compared = 0

    @staticmethod
    def class_for(reference: Reference) -> type["FurtherChecks"]:
        return _ByTask if reference.comparator == BY_TASK else FurtherChecks

    # These copies of the model are loaded only if something was not stored, or if the screen stops a call.

    @cached_property
    def _workload(self) -> Workload:
        return self._program.float_workload()

    @cached_property
    def _loader(self) -> Loader:
        return Loader.open(self._job, self._workload)

    @cached_property
    def _pair(self) -> ModelPair:
        return self._program.model_pair(self._job)

    def release(self) -> None:
        """Free the copies of the model, which would otherwise stay in memory during timing."""
        if [vars(self).pop(name) for name in ("_workload", "_loader", "_pair") if name in vars(self)]:
            torch.cuda.empty_cache()

    def _read_batch(self, names: Sequence[str]) -> Batch:
        batch = self._loader.reader.batch(names)
        return batch._replace(tensors=self._program.input_set.completed(self._workload, batch.tensors))

    def _run_eager(self, tensors: Tensors) -> Outputs:
        return run_model(self._job, self._workload, tensors)

    def _judged(self, outputs: Outputs) -> Outputs:
        """Return those of eager's outputs that the backend has too."""
        places = self._reference.places
        return {path: outputs[path] for place, path in enumerate(outputs) if places is None or place in places}

    def _expected(self, entry: Entry, tensors: Tensors | None = None) -> Expected:
        tensors = self.inputs.batch(entry).tensors if tensors is None else tensors
        return Expected(entry.description, tensors, self._judged(self.inputs.outputs(entry, tensors)))

    def _outputs_for(self, expected: Expected) -> Outputs:
        with in_call(expected.description):
            return with_paths(self._run(expected.tensors), list(expected.outputs), self._is_flat)

    def _outputs_like(self, expected: Expected, tensors: Tensors) -> Outputs:
        """Return the backend's outputs for other tensors of the same call."""
        return self._outputs_for(expected._replace(tensors=tensors))

    def _can_be_trusted(self, reference: Reference, expected: Expected) -> bool:
        """Return whether a reference that was computed in this process stands for the eager whose outputs are stored.

        The backend may have changed PyTorch here, or may run in another version of it.
        """
        if not self.screen.excesses(expected.outputs, self._judged(self._run_eager(expected.tensors))):
            return True
        comparator = self._program.comparator(replace(reference, places=self._reference.places))
        return comparator.judge([Call(expected.description, 0, expected.outputs)]).status == "ok"

    def _reference_for(self, expected: Expected) -> Reference | None:
        """Return a float64 reference for this input, or None if it cannot be trusted.

        The run's other workers find it on disk, and need not compute it.
        """
        index = self.inputs.index
        folder = self._job.folder / f"further-{index.token}-{fingerprint.of_values(list(expected.tensors))}"
        if not folder.exists():
            draft = Path(tempfile.mkdtemp(dir=self._job.folder))
            reference = build_reference.for_one_input(
                self._job, self._pair, self._reference, draft, expected.description, expected.tensors, index.tolerance
            )
            self._program.comparator(reference).prepare(index.tolerance, None)
            if not self._can_be_trusted(reference, expected):
                return None
            reference.write()
            draft.rename(folder)
        return replace(Reference.read(folder), places=self._reference.places)

    def _judge(self, expected: Expected, got: Outputs) -> tuple[Verdict | None, bool]:
        """Return the verdict on a call if it is not right, and whether the call could be judged at all."""
        if not (excesses := self.screen.excesses(expected.outputs, got)):
            return None, True
        name = self._program.model_pair.eager_name
        differs = expected.description + f", {next(iter(excesses))} differs from {name}'s"
        if self._reference.stateful:
            return _unverified(differs + ". The model keeps state, so float64 cannot tell which is right."), True
        if (reference := self._reference_for(expected)) is None:
            return _unverified(differs + f", and so does {name}'s own output in this backend's process."), True
        comparator = self._program.comparator(reference)
        call = Call(expected.description, 0, got)
        verdict = comparator.judge([call])
        if verdict.status == "ok":
            self.screen.widen(excesses)
        elif verdict.status == "wrong" or comparator.compare(call).wrong:
            return replace(verdict, wrong_reference=reference.folder), True
        return None, verdict.status == "ok"

    def _at_other_sizes(self, conditions: Sequence[str]) -> Iterator[Expected]:
        """Yield inputs at sizes inside the build's range that meet the export's conditions, and that eager accepts."""
        stored = {entry.shapes: entry for entry in map(self.inputs.entry, self.inputs.index.sizes)}
        for shapes in choosing.shapes_inside(self._job, self._reference, conditions) if conditions else stored:
            if shapes in stored:
                self.sizes_compared += 1
                yield self._expected(stored[shapes])
                continue
            description, tensors = choosing.at_shapes(self._reference, shapes)
            expected = None
            with suppress(Exception):
                tensors = self._program.input_set.completed(self._workload, tensors)
                expected = Expected(description, tensors, self._judged(self._run_eager(tensors)))
            if expected:
                self.sizes_compared += 1
                yield expected

    def on_generated(self, calls: Sequence[Call], conditions: Sequence[str]) -> Verdict | None:
        """Check the remaining generated inputs, and the sizes inside the range. `calls` are the verified calls."""
        generated = map(self._expected, map(self.inputs.entry, () if self._is_eager else self.inputs.index.generated))
        for inputs in (generated, self._at_other_sizes(conditions)):
            for expected in inputs:
                if fault := self._judge(expected, self._outputs_for(expected))[0]:
                    return fault
        return None

    def on_examples(self, verdict: Verdict) -> Verdict:
        """Return the verdict after all of the user's examples, with their count and the accuracy on their labels."""
        job = self._job
        task = self._program.task
        scorer = task.scorer(job, self._workload) if job.spec.labels else None
        compared = undecided = 0
        for entry in map(self.inputs.entry, range(*self.inputs.index.examples)):
            if self._is_eager and scorer is None and entry.outputs_at is not None:
                compared += len(entry.names)
                continue
            if verdict.status == "wrong" and scorer is None:
                break
            batch = self.inputs.batch(entry)
            expected = self._expected(entry, batch.tensors)
            got = expected.outputs if self._is_eager else self._outputs_for(expected)
            if verdict.status != "wrong":
                fault, is_judged = self._judge(expected, got)
                verdict = with_fault(verdict, fault)
                compared += len(entry.names) if is_judged else 0
                undecided += 0 if is_judged else len(entry.names)
            try:
                if scorer:
                    run = partial(self._outputs_like, expected)
                    scorer.add(entry.names, batch, task.own_outputs(self._workload, run, batch.tensors, got))
            except Exception:
                if verdict.status != "wrong":  # A wrong backend's outputs may not even fit the post-processing.
                    raise
                scorer = None
        if undecided:
            note = f"On {undecided:,} of your examples, the model's own answer depends too much on rounding to compare."
            verdict.notes.append(Note(note))
        is_wrong = verdict.status == "wrong"  # Comparing stopped at the first fault, so a count would say nothing.
        return replace(
            verdict,
            examples_compared=None if is_wrong else compared or None,
            accuracy=scorer.result() if scorer else None,
        )

    def _timed_description(self, entry: Entry) -> Note:
        return entry.description + ", in a timed call" if entry.names else entry.description

    def on_timed(self, sampled: Sequence[tuple[Entry, Outputs]]) -> Verdict | None:
        """Check the outputs that timed calls gave on these inputs."""
        for entry, outputs in sampled:
            expected = self._expected(entry)._replace(description=self._timed_description(entry))
            if fault := self._judge(expected, with_paths(outputs, list(expected.outputs), self._is_flat))[0]:
                return fault
        return None


def with_fault(verdict: Verdict, fault: Verdict | None) -> Verdict:
    """Return the graver of two verdicts, with the notes of the first."""
    if fault is None or (verdict.status != "ok" and fault.status != "wrong"):
        return verdict
    return replace(fault, notes=verdict.notes, examples_compared=verdict.examples_compared, accuracy=verdict.accuracy)


@np.errstate(invalid="ignore", over="ignore")
def _relative_errors(expected: Outputs, got: Outputs) -> dict[str, float]:
    """Return the norm of each float output's error over that of the output. It is infinite for another shape."""
    errors = {}
    for path, values in expected.items():
        if path not in got or got[path].shape != values.shape:
            errors[path] = math.inf
        elif values.dtype.kind == "f":
            finite = values[np.isfinite(values)].astype(np.float64)
            error = np.linalg.norm(got[path][np.isfinite(values)] - finite) / (np.linalg.norm(finite) or 1)
            errors[path] = float(np.nan_to_num(error, nan=math.inf, posinf=math.inf))
    return errors


class _ByTask(FurtherChecks):
    """The checks for a reduced precision, whose values are too coarse to have an error budget against eager."""

    def on_generated(self, calls: Sequence[Call], conditions: Sequence[str]) -> Verdict | None:
        """Check that the backend is about as close to eager inside the range as on the verified inputs."""
        usual: Mapping[str, float] | None = None
        for expected in self._at_other_sizes(conditions):
            usual = self._usual_errors(calls) if usual is None else usual
            for path, error in _relative_errors(expected.outputs, self._outputs_for(expected)).items():
                if error > max(_TASK_MARGIN * usual.get(path, math.inf), CEILING):
                    return _unverified(
                        expected.description
                        + f", {path} is off by {error:.1%}, and by at most {usual[path]:.1%} on the verified inputs."
                    )
        return None

    def _usual_errors(self, calls: Sequence[Call]) -> dict[str, float]:
        usual: dict[str, float] = {}
        for call in calls:
            values = {path: output.values for path, output in self._reference.answer(call.input).items()}
            for path, error in _relative_errors(values, call.outputs).items():
                usual[path] = max(usual.get(path, 0.0), error)
        return usual

    def on_examples(self, verdict: Verdict) -> Verdict:
        """Return the verdict as it is, since the task has been judged on all of the examples."""
        return verdict

    def on_timed(self, sampled: Sequence[tuple[Entry, Outputs]]) -> Verdict | None:
        """Check that each timed call gave what the backend gives for that input when it is not being timed."""
        for entry, outputs in sampled:
            again = self._run(self.inputs.batch(entry).tensors)
            if judge.identical(again, outputs) or math.inf in self._reference.budgets[0].values():
                continue
            expected = {path: ReferenceOutput(values).with_values(values) for path, values in again.items()}
            diff = judge.worst(expected, dict.fromkeys(expected, CEILING), outputs, source="its own untimed answer")
            if diff.wrong:
                return verdict_of("wrong", diff.reason(self._timed_description(entry)), diff.error, diff.budget)
        return None
