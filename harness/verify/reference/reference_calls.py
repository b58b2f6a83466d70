"""Compute the right answer for one input, and the error budget of each output.

`ModelPair` holds two copies of a model. The *reference* computes in float64, and *eager* computes at the precision that
is being judged. `ModelPair.evaluate` runs both on an input:

    answer       = the reference's outputs
    eager error  = the largest error against the answer, over eager's runs on the input and on each nudged input
    error budget = max(10 * eager error, 32 roundings)        in fp32; `tensors.py` has the error and these numbers

The steps are:

1. Run the reference. If float64 fails on the first input, a float32 copy is the reference for every input.
2. Run eager. Where eager's output is float32, a value beyond that type's range has infinity as its answer.
3. Measure each value's sensitivity, which goes into its scale (`rounding.py`).
4. Mark the values that PyTorch leaves unspecified (`unspecified.py`).
5. Mark the values that depend on a tie or a threshold (`ties.py`).
6. Run eager on *nudged* inputs, whose floats, or whose tokens' embeddings, have moved by one rounding. Eager's error on
   one input can be small by luck, so there are 3 nudges if a float output has under 64 values, or if the inputs have at
   most 20,000. Otherwise there are none, except for 1 when the reference is not float64.

A model that keeps state must not be called more often than a backend is. It gets steps 1 and 2, and a sensitivity that
needs no further call. `build_reference.py` then applies `against_eager` to the example and `with_allowance` to every
input, and gives each output the largest error budget of any input within the example's range.

For example, float32 has steps of 6.1e-5 near 1000, so adding and subtracting 1000 changes 0.7:

    >>> sample = evaluate(lambda x: (x + 1000) - 1000, torch.tensor([0.7]))  # the test wraps this in a `ModelPair`
    >>> answer = sample.answer["output"]
    >>> print(f"{answer.values[0]:.7f} {sample.eager['output'][0]:.7f} {answer.scale[0]:.1f}")
    0.7000000 0.7000122 1.4
    >>> print(len(sample.nudged), f"{sample.budgets['output']:.1e}")
    3 8.7e-05

All 3 nudged inputs give 0.7000122 too. So the eager error is 1.22e-5 / 1.4, and the error budget is ten times that.

Each step has a test in tests/verify/test_reference_calls.py that fails without it:

    1. float64                         test_the_answer_is_computed_in_float64
         narrowing casts left out      test_the_reference_leaves_out_a_cast_to_a_narrower_float
         constants widened             test_a_float32_constant_does_not_stop_float64
         new tensors in float64        test_a_tensor_that_the_model_creates_is_float64
         overflowing casts recorded    test_a_cast_that_overflows_an_integer_has_no_defined_answer
         one image at a time           test_only_a_built_in_model_is_run_one_image_at_a_time
         float32 if float64 fails      test_a_model_that_fails_in_float64_gets_a_float32_reference
         on the first input only       test_a_failure_on_a_later_input_does_not_change_the_reference
    2. infinity beyond float32         test_a_value_beyond_float32_has_infinity_as_its_answer
    3. sensitivity                     test_terms_that_cancel_raise_the_sensitivity
         a perturbed run may fail      test_a_model_may_reject_a_perturbed_input
         a subclass's own runs         test_a_subclass_chooses_what_is_perturbed_and_nudged
    4. unspecified values              test_memory_that_is_never_written_is_unspecified
         without the fast paths        test_only_the_padded_tokens_of_an_encoder_are_unspecified
         beyond rounding only          test_only_the_padded_tokens_of_an_encoder_are_unspecified
         the second run may fail       test_a_model_may_rely_on_the_result_that_eager_gives
    5. ties                            test_a_value_that_follows_from_a_tie_is_marked
         indices judged by value       test_an_index_may_pick_an_equal_value
         a further run may fail        test_a_model_may_rely_on_the_way_that_eager_breaks_a_tie
    6. nudges in the eager error       test_a_nudge_shows_an_error_that_eager_lacks_by_luck
         3, 1 or none                  test_the_number_of_nudges_depends_on_the_sizes_and_on_float64
         tokens by their embeddings    test_a_model_of_tokens_is_nudged_in_its_embeddings
         small whole numbers stay      test_a_nudge_moves_every_float_but_the_small_whole_numbers
    one call of a model with state     test_each_copy_of_a_model_with_state_is_called_once
    against_eager                      test_eager_is_the_answer_where_float64_takes_another_branch
      from an error budget of 0.1      test_a_large_rounding_error_is_not_taken_for_another_branch
      only if eager is stable          test_eager_is_not_the_answer_if_a_nudge_changes_its_branch
    with_own_ceiling                   test_the_ceiling_rises_only_for_a_model_that_amplifies_every_rounding
    with_allowance                     test_a_sigmoid_gets_an_allowance_in_fp32_only
      the turned Fourier transform     test_the_phase_of_a_fourier_transform_gets_an_allowance
      distances, before the budget     test_a_distance_of_zero_does_not_raise_the_error_budget
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch

from harness.core.errors import one_line
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.tensors import trees
from harness.core.tensors.dispatch import EMBEDDINGS, Arguments, Mode, name_of
from harness.core.workload import Workload
from harness.models.restoring import configure_torch, fresh_workload
from harness.verify import arrays, judge
from harness.verify.large_arrays import blockwise, kept
from harness.verify.reference import origins, rounding, ties, unspecified, widening
from harness.verify.reference.float64 import Float64, float64_by_default
from harness.verify.tensors import (
    CEILING,
    FP32,
    Array,
    BudgetLimits,
    ReferenceOutput,
    as_reference,
    limits_for,
    tensor_diff,
)

# Eager's error is the largest over an output's values, so in a small output it can be low by luck. Nudges give more
# values to take the largest of. With 3 nudges, the chance that all four runs fall below a tenth of the usual error is
# about 0.1 ** 4, even for a single value.
_NUDGES = 3
# A further input is judged only if it is among the worst of perhaps thousands, so eager gets more nudges on it.
_NUDGES_OF_FURTHER_INPUT = 16
# A float output with fewer values than this gets the nudges. The number is a judgement.
_FEW_OUTPUT_VALUES = 64
# Inputs with at most this many values in all get the nudges too, since further runs on them are usually cheap. The
# number is a judgement. It lies between a batch of table rows or tokens and one 224 x 224 image, which has 150,528.
_MAX_SMALL_INPUT_VALUES = 20_000
# A nudge keeps whole numbers below this magnitude. From here on at least one float32 in eight is whole, and from
# 2 ** 23 on all are, so being whole is no sign that the value is an index.
_MAX_KEPT_WHOLE_NUMBER = 2**20
# A value is unspecified if another valid result of an operator moves it by more than this share of its scale. The
# float64 limit is 45,000 roundings in that type, which leaves room for another order of summation. It is also so small
# that a value which really changed is unlikely to stay within it, even among millions.
_FLOAT64_NOISE = 1e-11
# The same limit for a reference that is not float64. It is about 800 roundings in float32, and is a judgement.
_FLOAT32_NOISE = CEILING / 10
# An error budget from this size on is put down to float64 taking another branch than eager. In fp32 it means that eager
# is off by 1%, or 80,000 roundings. The number is a judgement.
_MIN_BRANCH_ERROR_BUDGET = 0.1
# A model's own ceiling is at most this, at which eager is off by 0.2%, and float16 must exceed it by this factor. Both
# numbers are judgements. On speech, wav2vec 2.0 is off by up to 0.08% in eager, and by over 30% with float16's noise.
_MAX_OWN_CEILING = 0.02
_MIN_FLOAT16_EXCESS = 10

Tensors = Sequence[torch.Tensor]
Outputs = Mapping[str, Array]
Answer = dict[str, ReferenceOutput]


@dataclass(frozen=True)
class InputSample:
    """One test input, with its right answer and eager's outputs."""

    description: Note  # how a row's reason names the input, as in "On the example"
    inputs: list[torch.Tensor]
    out_of_range: bool  # whether the input lies outside the example's range of values
    answer: Mapping[str, ReferenceOutput]
    eager: Outputs
    nudged: list[Outputs]  # eager's outputs on each nudged input
    defined: bool  # False if the model cast a float to an integer type that cannot hold it
    limits: BudgetLimits

    @cached_property
    def budgets(self) -> dict[str, float]:
        """Return each output's error budget on this input."""
        return judge.budgets_for([(self.answer, outputs) for outputs in (self.eager, *self.nudged)], self.limits)

    @property
    def eager_agrees(self) -> bool:
        """Return whether eager is so close to the answer that every error budget is tight enough to catch a fault."""
        return not judge.too_loose(self.budgets, self.limits)


class _ObservedCall(NamedTuple):
    """The outputs of one call of the reference, with the dispatch modes that watched the call."""

    outputs: Outputs
    selections: ties.TieRecorder
    alternatives: unspecified.Alternatives
    casts: Float64


def run_model(job: Job, workload: Workload, tensors: Tensors, *contexts: Any) -> Outputs:
    """Call the workload's module on copies of `tensors`, within these context managers."""
    copies = [tensor.to(job.settings.device, copy=True) for tensor in tensors]
    inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), copies)
    with torch.no_grad(), ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        output = workload.module(*inputs, **kwargs)
    return arrays.to_arrays(output)


class ModelPair:
    """Two fresh copies of a model: eager at the job's precision, and the reference in float64.

    With `once`, each copy is called once per input, so that a model that keeps state stays in step with a backend.
    """

    eager_name = "eager"  # what messages call the copy that stands for a correct backend
    is_random = False  # whether the model is known to draw random numbers, without running it
    splits_batches = True  # whether a built-in model may be run on one image at a time
    outputs_must_vary = True  # whether an output that hardly depends on the input makes a row unverified

    def __init__(self, job: Job, once: bool = False) -> None:
        self._job = job
        self._once = once
        self.limits = limits_for(job.judged_precision, job.settings.device)
        self.eager = self.fresh(job)
        self.in_float64 = True
        self.notes: dict[str, Note] = {}  # what the user is told about the reference, by topic
        self._reference_has_answered = False
        self._eager_has_run = False

    def fresh(self, job: Job) -> Workload:
        """Return a new copy of the workload that is judged."""
        return fresh_workload(job)

    def evaluate(self, description: Note, tensors: list[torch.Tensor], out_of_range: bool) -> InputSample:
        """Return the sample for this input, by the steps in this module's docstring."""
        observed = self._observe_reference(tensors)
        eager = self.run_eager(tensors)
        answer = _answer_from(observed, eager)
        answer = self._with_sensitivity(answer, tensors, eager)
        nudged: list[Outputs] = []
        if not self._once:
            if observed.alternatives.has_alternative:
                answer = self._with_unspecified(answer, tensors)
            if observed.selections.ties:
                answer = self._with_ties(answer, tensors)
            nudged = self._run_nudged(tensors, self._nudge_count(answer, tensors))
        sample = InputSample(
            description=description,
            inputs=tensors,
            out_of_range=out_of_range,
            answer=kept(answer),
            eager=kept(eager),
            nudged=nudged,
            defined=not observed.casts.overflowed,
            limits=self.limits,
        )
        if self._once or sample.eager_agrees:
            return sample
        # Eager's own error in a distance of nearly zero would raise the error budget of every value of the output.
        return self.with_allowance([sample], only=rounding.DISTANCES)[0]

    def with_own_ceiling(self, sample: InputSample) -> InputSample:
        """Raise the float32 ceiling for this sample and later ones, if the model amplifies every rounding.

        The ceiling is there so that agreement shows that a backend computes in float32. A looser error budget still
        shows that, if noise of less than one float16 rounding moves the output far beyond the error budget.
        """
        loose = {path: budget for path, budget in sample.budgets.items() if budget > self.limits.ceiling}
        if not loose or self.limits.rounding != FP32.rounding or self._once:
            return sample
        mode = rounding.Perturbed(self.limits.step, seed=0)
        with suppress(Exception):  # The model may reject the perturbed values.
            moved = run_model(self._job, self.perturbed_workloads[0], list(map(mode.moved, sample.inputs)), mode)
            effect = min(tensor_diff(sample.answer[path], moved[path]).error for path in loose)
            if max(loose.values()) <= (ceiling := min(effect / _MIN_FLOAT16_EXCESS, _MAX_OWN_CEILING)):
                self.limits = self.limits._replace(ceiling=ceiling)
                self.notes["ceiling"] = Note(
                    "The model amplifies rounding, even in eager, so the allowed error is unusually large."
                )
        return replace(sample, limits=self.limits)

    def against_eager(self, sample: InputSample) -> InputSample:
        """Return the sample with eager's outputs as its answer, if float64 took another branch of the model.

        The sample is returned unchanged if eager itself gives a very different answer on a nudged input.
        """
        if max(sample.budgets.values()) < _MIN_BRANCH_ERROR_BUDGET:
            return sample
        answer = self._with_sensitivity(as_reference(sample.eager, sample.answer), sample.inputs, sample.eager)
        nudged = [kept(self.run_eager(_nudge(sample.inputs, seed))) for seed in range(_NUDGES)]
        judged_by_eager = replace(sample, answer=kept(answer), nudged=nudged)
        return judged_by_eager if judged_by_eager.eager_agrees else sample

    def with_more_nudges(self, sample: InputSample) -> InputSample:
        """Return the sample with more nudged runs, unless its outputs are so large that it needed few or none."""
        if len(sample.nudged) < _NUDGES:
            return sample
        return replace(sample, nudged=self._run_nudged(sample.inputs, _NUDGES_OF_FURTHER_INPUT))

    def with_allowance(self, samples: Sequence[InputSample], only: Collection[str] | None = None) -> list[InputSample]:
        """Return the samples with the allowance that sigmoids, long sums, Fourier transforms and distances need.

        With `only`, just those operators count. The search ends at the first sample on which the model runs none.
        """
        if self.limits.rounding != FP32.rounding:  # The allowance is far below one rounding of a narrower type.
            return list(samples)
        finished = []
        for sample in samples:
            mode = rounding.Shifted(only=only)
            shifted = [self.run_eager(sample.inputs, mode)]
            if not mode.used:
                break
            if mode.needs_turning:
                shifted.append(self.run_eager(sample.inputs, rounding.Shifted(turned=True, only=only)))
            answer = {
                path: rounding.with_allowance(expected, sample.eager.get(path), [run.get(path) for run in shifted])
                for path, expected in sample.answer.items()
            }
            finished.append(replace(sample, answer=kept(answer)))
            del answer, shifted  # This frees large outputs before the next sample's are computed.
        return [*finished, *samples[len(finished) :]]

    def run_eager(self, tensors: Tensors, *contexts: Any) -> Outputs:
        self._eager_has_run = True
        return run_model(self._job, self.eager, tensors, *contexts)

    # A subclass overrides the next four if the operators of its model cannot be intercepted.

    def origins_on(self, sample: InputSample, varied: Collection[int]) -> Mapping[str, origins.Origin]:
        """Return what each output is computed from. The tensors at the `varied` positions count as inputs."""
        device = self._job.settings.device
        return origins.of_module(self.eager, [tensor.to(device, copy=True) for tensor in sample.inputs], varied)

    @cached_property
    def nudged_workload(self) -> Workload:
        """Return the workload that is run on nudged inputs."""
        return self.eager

    @cached_property
    def perturbed_workloads(self) -> list[Workload]:
        """Return the workload that is run for each random draw of the sensitivity."""
        return [self.eager] * rounding.SENSITIVITY_DRAWS

    def adjust_sensitivity(self, values: Array, sensitivity: Array) -> Array:
        """Return an output's sensitivity, with any error added that the random draws cannot show."""
        return sensitivity

    # Step 1: the reference

    @cached_property
    def _reference(self) -> Workload:
        """Return the float64 copy. It is built late, so that a call of eager can show which weights are read-only."""
        workload = self._float32_workload()
        if self._eager_has_run:
            widening.to_float64(workload.module, self.eager.module)
        else:
            workload.module.double()
        return workload

    def _float32_workload(self) -> Workload:
        workload = self.fresh(self._job.in_fp32())
        configure_torch(self._job.settings)  # Loading the fp32 copy turned TF32 off, and eager may need it.
        return workload

    def _run_reference(self, tensors: Tensors, *modes: Any, casts: Float64 | None = None) -> Outputs:
        if not self.in_float64:
            return run_model(self._job, self._reference, tensors, *modes)
        # A large batch takes gigabytes in float64. Only a built-in model is known to treat each image on its own.
        if self.splits_batches and self._job.spec.origin == "builtin" and len(tensors[0]) > 1:
            return _concatenated([self._run_reference([image], *modes, casts=casts) for image in tensors[0].split(1)])
        widened = _map_floats(torch.Tensor.double, tensors)
        # `Float64` is entered last, so it sees each operator first. It then does not see the casts to float32 with
        # which the other modes look for ties, and which it would leave out.
        return run_model(self._job, self._reference, widened, float64_by_default(), *modes, casts or Float64())

    def _observe_reference(self, tensors: Tensors) -> _ObservedCall:
        """Run the reference, and watch for ties, unspecified results and casts."""
        selections = ties.TieRecorder()
        alternatives = unspecified.Alternatives()
        casts = Float64()
        try:
            outputs = self._run_reference(tensors, selections, alternatives, casts=casts)
        except Exception as error:
            if self._reference_has_answered or not self.in_float64:
                raise
            self._fall_back_to_float32(error)
            return self._observe_reference(tensors)
        self._reference_has_answered = True
        if casts.narrow_types:
            names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in casts.narrow_types))
            self.notes["casts"] = Note(f"The model casts to {names} inside, which the float64 reference leaves out.")
        return _ObservedCall(outputs, selections, alternatives, casts)

    def _fall_back_to_float32(self, error: Exception) -> None:
        self._reference = self._float32_workload()
        self.in_float64 = False
        fallback = "The reference is eager in float32, since float64 fails"
        self.notes["reference"] = Note(f"{fallback} ({one_line(error)}).", redacted=f"{fallback}.")

    # Steps 3 to 5: the ways in which a correct backend may differ

    def _with_sensitivity(self, answer: Answer, tensors: Tensors, eager: Outputs) -> Answer:
        draws: list[Outputs] = []
        for seed, workload in enumerate([] if self._once else self.perturbed_workloads):
            mode = rounding.Perturbed(self.limits.step, seed)
            with suppress(Exception):  # If the model rejects the perturbed values, the estimate is only coarser.
                draws.append(run_model(self._job, workload, list(map(mode.moved, tensors)), mode))
        estimated = {}
        for path, expected in answer.items():
            perturbed = [draw.get(path) for draw in draws]
            sensitivity = rounding.estimate_sensitivity(expected.values, eager.get(path), perturbed, self.limits)
            if sensitivity is not None:
                sensitivity = self.adjust_sensitivity(expected.values, sensitivity)
            estimated[path] = replace(expected, sensitivity=sensitivity)
        return estimated

    def _with_unspecified(self, answer: Answer, tensors: Tensors) -> Answer:
        try:
            with unspecified.without_fast_paths():
                alternative = self._run_reference(tensors, unspecified.Alternatives(taken=True))
        except Exception:  # The model relies on the result that eager gives, so a backend must give that result too.
            return answer
        noise = _FLOAT64_NOISE if self.in_float64 else _FLOAT32_NOISE
        return {
            path: unspecified.with_unspecified(expected, alternative.get(path), noise)
            for path, expected in answer.items()
        }

    def _with_ties(self, answer: Answer, tensors: Tensors) -> Answer:
        try:
            return ties.with_ties(answer, lambda mode: self._run_reference(tensors, mode))
        except Exception:  # The model relies on the way that eager breaks a tie, so no other way is excused.
            return answer

    # Step 6: nudged inputs

    def _nudge_count(self, answer: Answer, tensors: Tensors) -> int:
        has_small_output = any(
            not expected.exact and 0 < expected.values.size < _FEW_OUTPUT_VALUES for expected in answer.values()
        )
        has_small_input = sum(tensor.numel() for tensor in tensors) <= _MAX_SMALL_INPUT_VALUES
        if has_small_output or has_small_input:
            return _NUDGES
        # Against a float32 reference eager shows no error of its own, so the effect of one nudge stands in for that.
        return 0 if self.in_float64 else 1

    def _run_nudged(self, tensors: Tensors, count: int) -> list[Outputs]:
        has_indices = not all(tensor.is_floating_point() for tensor in tensors)
        modes = [[_NudgedEmbeddings(seed)] if has_indices else [] for seed in range(count)]
        return [
            kept(run_model(self._job, self.nudged_workload, _nudge(tensors, seed), *modes[seed]))
            for seed in range(count)
        ]


def _answer_from(observed: _ObservedCall, eager: Outputs) -> Answer:
    """Return the reference's outputs as an answer. An output of indices carries the values that were ranked."""
    return {
        path: observed.selections.expected(_with_float32_overflow(values, eager.get(path)))
        for path, values in observed.outputs.items()
    }


@np.errstate(over="ignore")
def _with_float32_overflow(values: Array, eager: Array | None) -> Array:
    """Replace the values that are beyond the range of float32 by infinity, in place, if eager's output is float32."""
    if values.dtype.kind != "f" or eager is None or eager.dtype != np.float32:
        return values
    return blockwise(
        lambda block: np.where(np.isinf(narrow := block.astype(np.float32)), narrow, block), values, out=values
    )


def _concatenated(per_image: Sequence[Outputs]) -> Outputs:
    """Join the outputs for single images into the outputs for their batch.

    An output without a batch axis is the same for every image, and is taken from the first.
    """
    return {
        path: np.concatenate([outputs[path] for outputs in per_image]) if values.shape[:1] == (1,) else values
        for path, values in per_image[0].items()
    }


def _map_floats(change: Callable[[torch.Tensor], torch.Tensor], tensors: Tensors) -> list[torch.Tensor]:
    return [change(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]


def _nudge(tensors: Tensors, seed: int) -> list[torch.Tensor]:
    """Return the tensors with each float moved to the next larger or smaller float, at random.

    Small whole numbers are kept, since they may be indices or may lie on a threshold on purpose.
    """
    generator = torch.Generator().manual_seed(seed)

    def nudge(tensor: torch.Tensor) -> torch.Tensor:
        towards = torch.where(torch.rand(tensor.shape, generator=generator) < 0.5, 0, 2 * tensor)
        is_kept = (tensor == tensor.round()) & (tensor.abs() < _MAX_KEPT_WHOLE_NUMBER)
        return torch.where(is_kept, tensor, tensor.nextafter(towards))

    return _map_floats(nudge, tensors)


class _NudgedEmbeddings(Mode):
    """Nudges the float32 vectors that a model looks up, since the token ids themselves cannot be nudged."""

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._seed = seed

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        result = func(*args, **kwargs)
        if name_of(func) in EMBEDDINGS and (vectors := trees.tensors(result)[0]).dtype == torch.float32:
            vectors.copy_(_nudge([vectors.cpu()], self._seed)[0])
        return result
