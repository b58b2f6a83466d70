"""Find the outputs that depend so little on the input that a fault in computing them would go unnoticed.

An output's *spread* is the largest error that the first input's answer has as the answer to another input. It needs

    spread > max(error budget, min(100 * error budget, 0.1))

A fault that changes the varying part of the output by a share f moves a value by about f * spread / 2. So in fp32 a
fault of 2% is caught. At a reduced precision, an output whose spread is 0.1 or more is judged about as
strictly as any other, so it need only vary by more than its error budget.

An output that fails this test is still accepted if it is constant by design:

- No value of an input reaches it, as with a shape or a grid of anchors.
- It is a mask, an index or a count, and each weight that it is computed from also feeds an output that does vary.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from harness.verify.reference.origins import Origin
from harness.verify.reference.reference_calls import InputSample, ModelPair
from harness.verify.tensors import ReferenceOutput, tensor_diff

# These two numbers are judgements. The spreads of trained models are near 1, and thousands of error budgets in fp32.
_ENOUGH_ERROR_BUDGETS = 100
_ENOUGH_SPREAD = 0.1


class WeakOutput(NamedTuple):
    """An output that depends too little on the input."""

    path: str
    error_budgets: float  # its spread, as a multiple of its error budget
    origin: Origin


def _spread(first: ReferenceOutput, other: ReferenceOutput, budget: float) -> float:
    """Return the error that `first` has as the answer in place of `other`. It is infinite if ties cannot explain it."""
    stale = first.values
    if first.unspecified is not None and stale.shape == other.values.shape:
        stale = np.where(first.unspecified, other.values, stale)
    diff = tensor_diff(other, stale, budget)
    return diff.error if diff.explained else math.inf


def _weak_spread(path: str, samples: Sequence[InputSample], budgets: Sequence[Mapping[str, float]]) -> float | None:
    """Return the output's spread in error budgets if that is too small, and otherwise None.

    Only inputs of the same shapes are compared, since a constant output may have a shape that follows theirs.
    """
    first_by_shapes: dict[object, InputSample] = {}
    multiples = []
    for sample, sample_budgets in zip(samples, budgets, strict=True):
        if path not in sample.answer:
            return None
        first = first_by_shapes.setdefault(tuple(tensor.shape for tensor in sample.inputs), sample)
        if first is not sample:
            budget = sample_budgets[path]
            spread = _spread(first.answer[path], sample.answer[path], budget)
            if spread > max(budget, min(_ENOUGH_ERROR_BUDGETS * budget, _ENOUGH_SPREAD)):
                return None
            multiples.append(spread / budget if budget else 0.0)
    return max(multiples, default=None)


def weak_outputs(
    pair: ModelPair, samples: Sequence[InputSample], budgets: Sequence[Mapping[str, float]], tolerance: float | None
) -> list[WeakOutput]:
    """Return the outputs that depend too little on the input. If no output varies enough, all of them are returned.

    An output whose error budget is too loose for its values to be judged at all is left out.
    """
    paths = list(samples[0].answer)
    ceiling = max(pair.limits.ceiling, tolerance or 0)
    judged = [path for path in paths if all(of_sample.get(path, 0) <= ceiling for of_sample in budgets)]
    spreads = {path: spread for path in judged if (spread := _weak_spread(path, samples, budgets)) is not None}
    if not spreads:
        return []
    # An input that never varied has only one valid value, or else `InputSet.problem` reports it.
    by_input = enumerate(zip(*(sample.inputs for sample in samples), strict=True))
    varied = [position for position, (first, *others) in by_input if not all(map(first.equal, others))]
    origins = pair.origins_on(samples[0], varied)
    checked_weights = frozenset().union(*(origin.weights for path, origin in origins.items() if path not in spreads))

    def is_by_design(origin: Origin) -> bool:
        return not origin.from_inputs or (origin.is_discrete and origin.weights <= checked_weights)

    weak = [WeakOutput(path, spread, origins.get(path, Origin())) for path, spread in spreads.items()]
    unexplained = [output for output in weak if not is_by_design(output.origin)]
    return unexplained or (weak if len(weak) == len(paths) else [])
