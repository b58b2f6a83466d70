"""Build a model's `Reference`: its test inputs, their answers and error budgets, and what agreement would prove."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from harness.core.job import Job
from harness.core.notes import Note
from harness.models.inputs import example_of
from harness.models.restoring import fresh_workload
from harness.verify import judge
from harness.verify.further import screen
from harness.verify.large_arrays import kept
from harness.verify.reference import convolutions, dependence, index_limits, output_problems, timing_inputs
from harness.verify.reference.input_set import InputSet
from harness.verify.reference.reference_calls import InputSample, ModelPair, Outputs, Tensors, run_model
from harness.verify.reference.stored import Reference
from harness.verify.tensors import FLOOR, ReferenceOutput, as_reference, tensor_diff


def _noise(calls: Iterable[tuple[InputSample, Outputs]]) -> dict[str, float]:
    """Return the error budget that each output needs because it differs between two eager calls on the same input.

    Each of the `calls` is a sample with the outputs of a second call. Outputs that do not differ are left out.
    """
    budgets: dict[str, float] = {}
    for sample, second in calls:
        if judge.identical(sample.eager, second):
            continue
        for path, expected in as_reference(sample.eager, sample.answer).items():
            error = tensor_diff(expected, second[path]).error if path in second else math.inf
            if error > (0 if expected.exact else FLOOR):
                budgets[path] = max(budgets.get(path, 0.0), math.inf if expected.exact else expected.budget(error))
    return budgets


def _in_sequence(job: Job, pair: ModelPair, samples: Sequence[InputSample]) -> list[InputSample] | None:
    """Return the samples of a model that keeps state, from running a fresh `pair` on each input and on the first again.

    Return None if another fresh copy gives other outputs for the same calls, since the model is then random.
    """
    second_copy = fresh_workload(job)
    calls = [
        (sample.description + f", as call {number}", sample) for number, sample in enumerate([*samples, samples[0]], 1)
    ]
    sequence = [pair.evaluate(description, sample.inputs, sample.out_of_range) for description, sample in calls]
    return None if _noise((sample, run_model(job, second_copy, sample.inputs)) for sample in sequence) else sequence


def _budgets(
    samples: Sequence[InputSample],
    noise: Mapping[str, float],
    transforms: Sequence[Mapping[str, float]],
    tolerance: float | None,
) -> list[dict[str, float]]:
    """Return the final error budget of each output, for each sample.

    An output gets its largest error budget over all samples. An input that is out of range may be harder to compute
    than the others, so its error budget is not passed on to them. `noise` and `transforms` hold the error budgets that
    a random model and a GPU's convolutions need. The user's `tolerance` replaces the error budget of float outputs.
    """
    per_sample = [sample.budgets for sample in samples]
    shared = [
        budgets for sample, budgets in zip(samples, per_sample, strict=True) if not sample.out_of_range
    ] or per_sample

    def budget(path: str, expected: ReferenceOutput, budgets: Mapping[str, float]) -> float:
        if noise.get(path, 0) > max(samples[0].limits.ceiling, tolerance or 0):
            return math.inf  # Disagreement with a single answer of a random model proves nothing.
        if tolerance is not None and not expected.exact:
            return tolerance
        return max(source.get(path, 0.0) for source in (budgets, noise, *transforms, *shared))

    return [
        {path: budget(path, expected, budgets) for path, expected in sample.answer.items()}
        for sample, budgets in zip(samples, per_sample, strict=True)
    ]


def _select(pair: ModelPair, samples: Sequence[InputSample], inputs: int, tolerance: float | None) -> list[InputSample]:
    """Return the samples to verify on: the example, and the other samples on which eager agrees with the reference.

    The first `inputs` samples are returned instead if eager agrees on no other sample, or if the user gave a
    `tolerance` and eager disagrees on the example.
    """
    example = samples[0]
    agreeing = [sample for sample in samples[1:] if sample.eager_agrees]
    if not agreeing or (tolerance is not None and not example.eager_agrees):
        return list(samples[:inputs])
    if not example.eager_agrees:
        # Marking the example as out of range keeps its error budget from being passed on to the other samples.
        example = replace(pair.against_eager(example), out_of_range=True)
    return [example, *agreeing]


def _for_timing(input_set: InputSet, selected: Sequence[InputSample]) -> tuple[int, list[int], bool]:
    """Return the index of the input that is timed, the positions of its tensors that change, and whether gently.

    The example is timed if it can be changed, and otherwise the next input is, as when the example is blank. Both are
    tried with changes that keep the amount of work, before either is tried with other changes.
    """
    for same_work, (index, sample), gently in itertools.product((True, False), enumerate(selected[:2]), (False, True)):
        if positions := timing_inputs.accepted(sample.inputs, input_set.accepts, same_work, gently):
            return index, positions, gently
    return 0, [], False


def for_one_input(
    job: Job,
    pair: ModelPair,
    like: Reference,
    folder: Path,
    description: Note,
    tensors: Tensors,
    tolerance: float | None,
) -> Reference:
    """Return a reference for a single further input, whose error budgets are at least those of `like`."""
    shared = like.shared_budgets()
    noise = {path: budget for path, budget in shared.items() if math.isinf(budget)}
    with convolutions.with_direct_sums(job):
        sample = pair.with_own_ceiling(pair.evaluate(description, list(tensors), out_of_range=False))
        sample = pair.with_more_nudges(sample if sample.eager_agrees else pair.against_eager(sample))
        budgets = _budgets([sample], noise, [shared], tolerance)
        (sample,) = pair.with_allowance([sample])
    ceiling = max(pair.limits.ceiling, tolerance or 0)
    is_loose = any(budget > max(ceiling, shared.get(path, 0)) for path, budget in budgets[0].items())
    reference = replace(
        like,
        folder=folder,
        descriptions=[description],
        paths=[list(sample.answer)],
        budgets=budgets,
        input_problem=None,
        output_problem=description + f", {pair.eager_name} itself is far from the reference." if is_loose else None,
        notes=[],
        timed_input=0,
        places=None,
    )
    reference.save_tensors([sample.inputs], [sample.answer])
    return reference


def compute(
    job: Job, folder: Path, inputs: int, tolerance: float | None, pair_class: type[ModelPair], set_class: type[InputSet]
) -> tuple[Reference, InputSet]:
    """Return a reference with up to `inputs` test inputs, whose tensors are stored in `folder`.

    An instance of `set_class` chooses the inputs, and is returned too. An instance of `pair_class` computes their right
    answers.
    """
    with convolutions.with_direct_sums(job):
        return _compute(job, folder, inputs, tolerance, pair_class, set_class)


def _compute(
    job: Job, folder: Path, inputs: int, tolerance: float | None, pair_class: type[ModelPair], set_class: type[InputSet]
) -> tuple[Reference, InputSet]:
    # The search loads its own copy of the model, so it runs before the pair's two copies take up memory.
    limits = index_limits.find(job, set_class.table_lengths)
    pair = pair_class(job)
    first_outputs = kept(pair.run_eager(example_of(pair.eager)))
    input_set = set_class(job, pair, inputs, limits)
    samples = input_set.samples
    notes: list[str | Note] = list(pair.notes.values())
    selected = _select(pair, samples, inputs, tolerance)

    repeated_calls = ((sample, pair.run_eager(sample.inputs)) for sample in reversed(selected))
    noise = _noise(itertools.chain([(samples[0], first_outputs)], repeated_calls))
    sequence = _in_sequence(job, pair_class(job, once=True), samples[:inputs]) if noise and not pair.is_random else None
    if sequence:
        selected = sequence
        noise = {}
        notes.append(
            f"The model keeps state, so {len(selected)} calls were compared in order from a fresh copy, "
            "and no timed call or other size was."
        )
    elif noise:
        selected = samples[:inputs]
        notes.append("The model's output varies from call to call, and the allowed error includes that.")
    elif selected[0].eager_agrees and not samples[0].eager_agrees:
        notes.append("Float64 takes another branch on the example, so eager's own answer is the reference for it.")
    unspecified_count = sum(
        any(output.unspecified is not None for output in sample.answer.values()) for sample in selected
    )
    if unspecified_count:
        notes.append(
            f"On {unspecified_count} of {len(selected)} inputs, values that eager itself leaves unspecified, "
            "as in padded places, were not compared."
        )

    # The error budgets are computed before the allowance is added. The allowance would hide eager's error on the values
    # where that error is largest, and so shrink the error budget of all other values.
    transforms = [convolutions.budgets_for(pair, sample) for sample in selected[:2] if convolutions.applies(job)]
    budgets = _budgets(selected, noise, transforms, tolerance)
    if not sequence and not noise:
        selected = pair.with_allowance(selected)
    input_problem = input_set.problem(selected)
    weak = dependence.weak_outputs(pair, selected, budgets, tolerance) if pair.outputs_must_vary else []
    timed_input, timed_positions, timed_gently = _for_timing(input_set, selected)
    reference = Reference(
        folder,
        descriptions=[sample.description for sample in selected],
        paths=[list(sample.answer) for sample in selected],
        budgets=budgets,
        input_problem=input_problem,
        output_problem=output_problems.find(job, pair, selected, budgets, noise, tolerance, weak),
        weak_outputs=[output.path for output in weak],
        stateful=sequence is not None,
        notes=list(map(Note.of, notes)),
        timed_input=timed_input,
        timed_positions=timed_positions,
        timed_gently=timed_gently,
    )
    reference.save_tensors([sample.inputs for sample in selected], [sample.answer for sample in selected])
    screen.store(reference, [sample.answer for sample in selected if sample is selected[0] or not sample.out_of_range])
    return reference, input_set
