"""Run one input through the float64 reference and through eager."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.core import private_api
from harness.core.errors import one_line
from harness.core.job import Job
from harness.core.notes import Note
from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode
from harness.core.workload import Workload
from harness.models.restoring import configure_torch, fresh_workload
from harness.verify import arrays, judge
from harness.verify.large_arrays import blockwise, kept
from harness.verify.reference import rounding, ties, unspecified, widening
from harness.verify.tensors import CEILING, FP32, Array, BudgetLimits, ReferenceOutput, as_reference, limits_for

_NARROW_FLOATS = (torch.float32, torch.float16, torch.bfloat16)


class Float64(Mode):
    """Leaves out casts to narrower floats, and widens constants that `module.double()` does not reach.

    `narrow_types` holds the types that were cast to. `overflowed` says that a float did not fit the integer type that
    it was cast to, which no two runtimes answer alike.
    """

    def __init__(self) -> None:
        super().__init__()
        self.narrow_types: set[torch.dtype] = set()
        self.overflowed = False
        self._cast = private_api.cast_operator()

    def _watch_cast(self, values: Tensor, dtype: torch.dtype | None) -> None:
        if dtype in _NARROW_FLOATS and values.dtype == torch.float64:
            self.narrow_types.add(dtype)
        elif values.is_floating_point() and dtype in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64):
            limits = torch.iinfo(dtype)
            self.overflowed |= not ((values > limits.min - 1.0) & (values < limits.max + 1.0)).all()

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        if func is self._cast:
            self._watch_cast(args[0], kwargs.get("dtype"))
        if kwargs.get("dtype") in _NARROW_FLOATS:
            kwargs = kwargs | {"dtype": torch.float64}
        given = {tensor.dtype for tensor in trees.tensors(args)}
        if torch.float64 in given and given.intersection(_NARROW_FLOATS) and not private_api.schema_of(func).is_mutable:
            args = trees.map_tensors(lambda leaf: leaf.double() if leaf.dtype in _NARROW_FLOATS else leaf, args)
        return func(*args, **kwargs)


@contextmanager
def float64_by_default() -> Iterator[None]:
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


# Eager's worst error may rest on one value, and be small by luck. More tries are worth it on a small output or input.
_FEW_VALUES = 64
_SMALL_INPUT = 20_000
_NUDGES = 3
_FLOAT64_NOISE = 1e-11  # far above its rounding, and so small that no changed value among millions stays within it
_BRANCH = 0.1  # a budget this large is not due to rounding: float64 has taken another branch

Tensors = Sequence[torch.Tensor]
Outputs = Mapping[str, Array]


@dataclass(frozen=True)
class InputSample:
    """One test input, with the reference's `answer` and eager's outputs.

    `out_of_range` inputs lie outside the example's range of values. `nudged` has eager's outputs on inputs that are one
    rounding away.
    """

    description: Note
    inputs: list[torch.Tensor]
    out_of_range: bool
    answer: Mapping[str, ReferenceOutput]
    eager: Outputs
    nudged: list[Outputs]
    defined: bool  # False if a cast to an integer overflowed
    limits: BudgetLimits

    @cached_property
    def budgets(self) -> dict[str, float]:
        return judge.budgets_for([(self.answer, outputs) for outputs in (self.eager, *self.nudged)], self.limits)

    @property
    def eager_agrees(self) -> bool:
        """Whether eager is close enough to the reference for the budgets to mean something."""
        return not judge.too_loose(self.budgets, self.limits)


def _floats(change: Callable[[torch.Tensor], torch.Tensor], tensors: Tensors) -> list[torch.Tensor]:
    return [change(tensor) if tensor.is_floating_point() else tensor for tensor in tensors]


def _nudge(tensors: Tensors, seed: int) -> list[torch.Tensor]:
    """Move each float by one rounding.

    Whole numbers stay, since they may be indices or lie on a threshold on purpose.
    """
    generator = torch.Generator().manual_seed(seed)

    def nudge(tensor: torch.Tensor) -> torch.Tensor:
        towards = torch.where(torch.rand(tensor.shape, generator=generator) < 0.5, 0, 2 * tensor)
        return torch.where((tensor == tensor.round()) & (tensor.abs() < 2**20), tensor, tensor.nextafter(towards))

    return _floats(nudge, tensors)


@np.errstate(over="ignore")
def _within_float32(values: Array, eager: Array | None) -> Array:
    """Replace the values that overflow a float32 output by infinity, which is the right answer there."""
    if values.dtype.kind != "f" or eager is None or eager.dtype != np.float32:
        return values
    return blockwise(
        lambda part: np.where(np.isinf(narrow := part.astype(np.float32)), narrow, part), values, out=values
    )


def run_model(job: Job, workload: Workload, tensors: Tensors, *contexts: Any) -> Outputs:
    """Call the workload's module on copies of `tensors`, within these context managers."""
    copies = [tensor.to(job.settings.device, copy=True) for tensor in tensors]
    inputs, kwargs = trees.with_tensors((workload.inputs, workload.kwargs), copies)
    with torch.no_grad(), ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        output = workload.module(*inputs, **kwargs)
    return arrays.to_arrays(output)


def _concatenated(parts: Sequence[Outputs]) -> Outputs:
    """Join the outputs of single pictures into those of their batch. What has no batch axis is the same for each."""
    batched = {path for path, values in parts[0].items() if values.shape[:1] == (1,)}
    return {
        path: np.concatenate([one[path] for one in parts]) if path in batched else parts[0][path] for path in parts[0]
    }


class ModelPair:
    """Two fresh copies of a model: eager at the job's precision, and the reference in float64.

    With `once`, each copy is called once per input, so that a model that keeps state stays in step with a backend.
    """

    def __init__(self, job: Job, once: bool = False) -> None:
        self._job, self._once = job, once
        self.limits = limits_for(job.judged_precision, job.settings.device)
        self.eager = fresh_workload(job)
        self.in_float64, self._started, self._eager_has_run = True, False, False
        self.notes: dict[str, Note] = {}

    @cached_property
    def _reference(self) -> Workload:
        """It is made at its first use, so that a call of eager can show which weights stay as they are."""
        workload = fresh_workload(self._job.in_fp32())
        configure_torch(self._job.settings)
        if self._eager_has_run:
            widening.to_float64(workload.module, self.eager.module)
        else:
            workload.module.double()
        return workload

    def run_eager(self, tensors: Tensors, *contexts: Any) -> Outputs:
        self._eager_has_run = True
        return run_model(self._job, self.eager, tensors, *contexts)

    @cached_property
    def nudged_workload(self) -> Workload:
        """Return the workload that is run on inputs which are one rounding away."""
        return self.eager

    @cached_property
    def perturbed_workloads(self) -> list[Workload]:
        """Return the workload that is run for each random draw of the sensitivity."""
        return [self.eager] * rounding.SENSITIVITY_DRAWS

    def adjust_sensitivity(self, values: Array, sensitivity: Array) -> Array:
        """Return an output's sensitivity, with any error added that the random draws cannot show."""
        return sensitivity

    def _with_sensitivity(
        self, answer: dict[str, ReferenceOutput], tensors: Tensors, eager: Outputs
    ) -> dict[str, ReferenceOutput]:
        draws: list[Outputs] = []
        for seed, workload in enumerate([] if self._once else self.perturbed_workloads):
            mode = rounding.Perturbed(self.limits.step, seed)
            with suppress(Exception):  # the model rejects it, so the estimate is coarser
                draws.append(run_model(self._job, workload, list(map(mode.moved, tensors)), mode))
        estimated = {}
        for path, wanted in answer.items():
            found = rounding.estimate_sensitivity(
                wanted.values, eager.get(path), [one.get(path) for one in draws], self.limits
            )
            if found is not None:
                found = self.adjust_sensitivity(wanted.values, found)
            estimated[path] = replace(wanted, sensitivity=found)
        return estimated

    def _with_unspecified(self, answer: dict[str, ReferenceOutput], tensors: Tensors) -> dict[str, ReferenceOutput]:
        try:
            with unspecified.without_fast_paths():
                other = self._run_reference(tensors, unspecified.Alternatives(taken=True))
        except Exception:  # the model relies on the way that eager goes
            return answer
        noise = _FLOAT64_NOISE if self.in_float64 else CEILING / 10
        return {path: unspecified.with_unspecified(wanted, other.get(path), noise) for path, wanted in answer.items()}

    def _run_reference(self, tensors: Tensors, *modes: Any, casts: Float64 | None = None) -> Outputs:
        if not self.in_float64:
            return run_model(self._job, self._reference, tensors, *modes)
        # Float64 takes gigabytes for a large batch, and only of our own models is it known that pictures do not mix.
        if self._job.spec.origin == "builtin" and len(tensors[0]) > 1:
            return _concatenated([self._run_reference([one], *modes, casts=casts) for one in tensors[0].split(1)])
        wide = _floats(torch.Tensor.double, tensors)
        # The mode that is entered first is the inner one, and what it does to find ties must not be widened.
        return run_model(self._job, self._reference, wide, float64_by_default(), *modes, casts or Float64())

    def evaluate(self, description: Note, tensors: list[torch.Tensor], out_of_range: bool) -> InputSample:
        """Run both copies on this input. If float64 fails on the first input, the reference becomes float32."""
        choices, alternatives, casts = ties.TieRecorder(), unspecified.Alternatives(), Float64()
        try:
            outputs = self._run_reference(tensors, choices, alternatives, casts=casts)
        except Exception as error:
            if self._started or not self.in_float64:
                raise
            self.in_float64, self._reference = False, fresh_workload(self._job.in_fp32())
            configure_torch(self._job.settings)
            fallback = "The reference is eager in float32, since float64 fails"
            self.notes["reference"] = Note(f"{fallback} ({one_line(error)}).", redacted=f"{fallback}.")
            return self.evaluate(description, tensors, out_of_range)
        self._started = True
        if casts.narrow_types:
            names = " and ".join(sorted(str(dtype).removeprefix("torch.") for dtype in casts.narrow_types))
            self.notes["casts"] = Note(f"The model casts to {names} inside, which the float64 reference leaves out.")
        eager = self.run_eager(tensors)
        answer = {path: choices.expected(_within_float32(values, eager.get(path))) for path, values in outputs.items()}
        answer = self._with_sensitivity(answer, tensors, eager)
        sample = partial(
            InputSample, description, tensors, out_of_range, defined=not casts.overflowed, limits=self.limits
        )
        if self._once:
            return sample(kept(answer), kept(eager), [])
        if alternatives.found:
            answer = self._with_unspecified(answer, tensors)
        if choices.ties:
            with suppress(Exception):  # the model rejects another choice, so none is excused
                answer = ties.with_ties(answer, lambda mode: self._run_reference(tensors, mode))
        few = any(not wanted.exact and 0 < wanted.values.size < _FEW_VALUES for wanted in answer.values())
        few = few or sum(tensor.numel() for tensor in tensors) <= _SMALL_INPUT
        # Without float64, eager's error cannot be measured. What one rounding of the inputs does stands in.
        nudges = _NUDGES if few else int(not self.in_float64)
        nudged = [kept(run_model(self._job, self.nudged_workload, _nudge(tensors, seed))) for seed in range(nudges)]
        return sample(kept(answer), kept(eager), nudged)

    def against_eager(self, sample: InputSample) -> InputSample:
        """The sample with eager's outputs as its answer, if float64 took another branch and eager is stable."""
        if max(sample.budgets.values()) < _BRANCH:
            return sample
        answer = self._with_sensitivity(as_reference(sample.eager, sample.answer), sample.inputs, sample.eager)
        nudged = [kept(self.run_eager(_nudge(sample.inputs, seed))) for seed in range(_NUDGES)]
        steady = replace(sample, answer=kept(answer), nudged=nudged)
        return steady if steady.eager_agrees else sample

    def with_allowance(self, samples: Sequence[InputSample]) -> list[InputSample]:
        """The samples, with the allowance on each value that sigmoids, long sums and Fourier transforms need."""
        if self.limits != FP32:  # such an allowance is far below one rounding
            return list(samples)
        allowed = []
        for sample in samples:
            mode = rounding.Shifted()
            shifted = [self.run_eager(sample.inputs, mode)]
            if not mode.used:
                break
            if mode.transformed:
                shifted.append(self.run_eager(sample.inputs, rounding.Shifted(turned=True)))
            answer = {
                path: rounding.with_allowance(wanted, sample.eager.get(path), [one.get(path) for one in shifted])
                for path, wanted in sample.answer.items()
            }
            allowed.append(replace(sample, answer=kept(answer)))
            del answer, shifted
        return [*allowed, *samples[len(allowed) :]]
