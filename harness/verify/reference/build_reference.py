"""Work out a model's `Reference`: which inputs to use, their answers and budgets, and what agreement would prove."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from harness.core.job import Job
from harness.core.notes import Note
from harness.models.inputs import example_of
from harness.models.restoring import fresh_workload
from harness.verify import judge
from harness.verify.large_arrays import kept
from harness.verify.reference import convolutions, index_limits, timing_inputs
from harness.verify.reference.input_set import InputSet
from harness.verify.reference.reference_calls import InputSample, ModelPair, Outputs, run_model
from harness.verify.reference.stored import Reference
from harness.verify.tensors import FLOOR, ReferenceOutput, as_reference, tensor_diff


def _noise(calls: Iterable[tuple[InputSample, Outputs]]) -> dict[str, float]:
    """The budget that each output needs because it differs between two eager calls on the same input."""
    changes: dict[str, float] = {}
    for sample, second in calls:
        if judge.identical(sample.eager, second):
            continue
        for path, wanted in as_reference(sample.eager, sample.answer).items():
            error = tensor_diff(wanted, second[path]).error if path in second else math.inf
            if error > (0 if wanted.exact else FLOOR):
                changes[path] = max(changes.get(path, 0.0), math.inf if wanted.exact else wanted.budget(error))
    return changes


def _in_sequence(job: Job, pair: ModelPair, samples: Sequence[InputSample]) -> list[InputSample] | None:
    """For a model that keeps state: the same inputs, and the first again, in order through fresh copies.

    Returns None if two copies disagree, since the model is then random.
    """
    second = fresh_workload(job)
    calls = [
        (sample.description + f", as call {number}", sample) for number, sample in enumerate([*samples, samples[0]], 1)
    ]
    sequence = [pair.evaluate(description, sample.inputs, sample.out_of_range) for description, sample in calls]
    return None if _noise((sample, run_model(job, second, sample.inputs)) for sample in sequence) else sequence


def _budgets(
    samples: Sequence[InputSample],
    noise: Mapping[str, float],
    transforms: Sequence[Mapping[str, float]],
    tolerance: float | None,
) -> list[dict[str, float]]:
    """Each sample's budgets.

    An output gets its largest budget over all samples. An input that is out of range may be harder to compute than the
    others, so its budget is not passed on to them. `transforms` has what a GPU's convolutions may need.
    """
    own = [sample.budgets for sample in samples]
    shared = [budgets for sample, budgets in zip(samples, own, strict=True) if not sample.out_of_range] or own

    def budget(path: str, wanted: ReferenceOutput, budgets: Mapping[str, float]) -> float:
        if noise.get(path, 0) > max(samples[0].limits.ceiling, tolerance or 0):
            return math.inf  # disagreement with one random answer proves nothing
        if tolerance is not None and not wanted.exact:
            return tolerance
        return max(other.get(path, 0.0) for other in (budgets, noise, *transforms, *shared))

    return [
        {path: budget(path, wanted, budgets) for path, wanted in sample.answer.items()}
        for sample, budgets in zip(samples, own, strict=True)
    ]


def _is_judged(wanted: ReferenceOutput) -> bool:
    """Whether any value of this output is neither NaN nor unspecified."""
    left_out = np.isnan(wanted.values) | (False if wanted.unspecified is None else wanted.unspecified)
    return not wanted.values.size or not left_out.all()


def _output_problem(
    samples: Sequence[InputSample],
    budgets: Sequence[Mapping[str, float]],
    noise: Mapping[str, float],
    tolerance: float | None,
) -> Note | None:
    """Why agreement with these answers would prove too little, if so."""
    ceiling = max(samples[0].limits.ceiling, tolerance or 0)
    for sample, limits in zip(samples, budgets, strict=True):
        if loose := next((path for path, budget in limits.items() if budget > ceiling), None):
            compared = [path for path, budget in limits.items() if budget <= ceiling]
            rest = f" Only {', '.join(compared[:4])} could be checked." if compared else ""
            if loose in noise:
                return Note(
                    f"Eager disagrees with itself on {loose}, as a random model does, so it has no one answer.{rest}"
                )
            return sample.description + (
                f", eager itself is so far from the reference on {loose} that agreement would "
                f"prove little; --tolerance sets the allowed error.{rest}"
            )
    if paths := [path for path, wanted in samples[0].answer.items() if not _is_judged(wanted)]:
        return Note(
            f"On the example, all of {', '.join(paths[:4])} is NaN or unspecified in eager, so it cannot be judged."
        )
    if len(samples) > 1 and not judge.depends_on_input([sample.answer for sample in samples], budgets):
        return Note(
            "Within the allowed error, the output was the same for every valid input, so agreement proves nothing."
        )
    return None


def _select(pair: ModelPair, samples: Sequence[InputSample], inputs: int, tolerance: float | None) -> list[InputSample]:
    """The example and the samples on which eager agrees with the reference. Without any, the first `inputs`."""
    example, agreeing = samples[0], [sample for sample in samples[1:] if sample.eager_agrees]
    if not agreeing or (tolerance is not None and not example.eager_agrees):
        return list(samples[:inputs])
    if not example.eager_agrees:
        example = replace(pair.against_eager(example), out_of_range=True)  # its budget is not passed on
    return [example, *agreeing]


def _for_timing(found: InputSet, selected: Sequence[InputSample]) -> tuple[int, list[int]]:
    """Which input is timed (the example, or the next if that is blank), and which of its tensors keep changing."""
    for same_work, (index, sample) in itertools.product((True, False), enumerate(selected[:2])):
        if positions := timing_inputs.accepted(sample.inputs, found.accepts, same_work):
            return index, positions
    return 0, []


def compute(
    job: Job, folder: Path, inputs: int, tolerance: float | None, pair_class: type[ModelPair], set_class: type[InputSet]
) -> Reference:
    """Return a reference with up to `inputs` test inputs, whose tensors are stored in `folder`.

    A `set_class` chooses the inputs, and a `pair_class` computes their right answers.
    """
    with convolutions.with_direct_sums(job):
        return _compute(job, folder, inputs, tolerance, pair_class, set_class)


def _compute(
    job: Job, folder: Path, inputs: int, tolerance: float | None, pair_class: type[ModelPair], set_class: type[InputSet]
) -> Reference:
    limits = index_limits.find(job, set_class.table_lengths)  # first, since it loads the model once more
    pair = pair_class(job)
    before = kept(pair.run_eager(example_of(pair.eager)))
    found = set_class(job, pair, inputs, limits)
    samples = found.samples
    notes: list[str | Note] = list(pair.notes.values())
    selected = _select(pair, samples, inputs, tolerance)

    again = ((sample, pair.run_eager(sample.inputs)) for sample in reversed(selected))
    noise = _noise(itertools.chain([(samples[0], before)], again))
    sequence = _in_sequence(job, pair_class(job, once=True), samples[:inputs]) if noise else None
    if sequence:
        selected, noise = sequence, {}
        notes.append(
            f"The model keeps state, so {len(selected)} calls were compared in order from a fresh copy, "
            "and no later one."
        )
    elif noise:
        selected = samples[:inputs]
        notes.append("Eager's output varies from call to call, and the allowed error includes that.")
    elif selected[0].eager_agrees and not samples[0].eager_agrees:
        notes.append("Float64 takes another branch on the example, so eager's own answer is the reference for it.")
    unspecified = sum(any(one.unspecified is not None for one in sample.answer.values()) for sample in selected)
    if unspecified:
        notes.append(
            f"On {unspecified} of {len(selected)} inputs, values that eager itself leaves unspecified, "
            "as in padded places, were not compared."
        )

    # Before the allowance, which would hide eager's error where it is large, and so shrink the budget elsewhere.
    transforms = [convolutions.budgets_for(pair, sample) for sample in selected[:2] if convolutions.applies(job)]
    budgets = _budgets(selected, noise, transforms, tolerance)
    if not sequence and not noise:
        selected = pair.with_allowance(selected)
    input_problem = found.problem(selected)
    timed_input, timed_positions = _for_timing(found, selected)
    reference = Reference(
        folder,
        descriptions=[sample.description for sample in selected],
        paths=[list(sample.answer) for sample in selected],
        budgets=budgets,
        input_problem=input_problem,
        output_problem=_output_problem(selected, budgets, noise, tolerance),
        stateful=sequence is not None,
        notes=list(map(Note.of, notes)),
        timed_input=timed_input,
        timed_positions=timed_positions,
    )
    reference.save_tensors([sample.inputs for sample in selected], [sample.answer for sample in selected])
    return reference
