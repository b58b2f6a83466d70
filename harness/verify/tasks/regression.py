"""Regression: the prediction is the first output's values for each example."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.core.errors import BadInput
from harness.core.tensors import trees
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data import scores
from harness.data.labels import Labels
from harness.models.readers.reader import Batch, Reader
from harness.verify import estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.scorer import Scorer, mean_accuracy
from harness.verify.tasks.task import (
    Disagreement,
    MatchedLabels,
    ModelWithExamples,
    Pairs,
    SavedAnswer,
    Task,
    first_output,
    numbers_in,
)
from harness.verify.tensors import Array

_ONE_ANSWER = "The float model gives one answer for every input, so agreement proves nothing."
_MAX_QUANTITIES = 64  # An example with at most this many values is taken to hold separate quantities.


class _Spread:
    """The variance of each value of equally shaped answers, which are added one at a time by Welford's method."""

    def __init__(self) -> None:
        self.count = 0
        self._mean: Any = 0.0
        self.squares: Any = 0.0  # the sum of the squared deviations from the mean

    def add(self, values: Array) -> None:
        self.count += 1
        deviation = values - self._mean
        self._mean = self._mean + deviation / self.count
        self.squares = self.squares + deviation * (values - self._mean)


class _RSquared(Scorer):
    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        return map(float, first_output(outputs).ravel())

    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy | None:
        if len(set(labels)) < 2:
            return None
        return mean_accuracy("R²", 1 - np.square(np.subtract(answers, labels)) / np.var(labels))


class Regression(Task):
    noun = "answers"
    output_ranks = range(1, 9)
    output_form = "floats with the examples along their first axis"
    scorer_class = _RSquared
    label_roles = ("label", "relevance")

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [np.atleast_1d(row).astype(np.float32) for row in first_output(outputs)]

    @np.errstate(all="ignore")
    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return the RMS error as a share of the standard deviation of the float model's predictions.

        Separate quantities may have different scales, so each has its own ratio, and the worst ratio counts. If the
        predictions differ in length, their values cannot be matched up, and are all taken as one quantity.
        """
        spread = _Spread()
        shapes = set()
        errors = []
        moments = []
        for expected, actual in pairs:
            shapes.add(expected.shape)
            values = expected.ravel().astype(np.float64)
            is_same = np.isclose(actual.ravel(), values, rtol=0, atol=0, equal_nan=True)
            squared_errors = np.where(is_same, 0, np.square(actual.ravel() - values))
            values = np.where(np.isfinite(values), values, 0)
            errors.append(squared_errors if len(values) <= _MAX_QUANTITIES else squared_errors.mean(keepdims=True))
            moments.append((values.mean(), values.var()))
            if len(shapes) == 1:
                spread.add(values)
        if len(shapes) > 1:
            means, within = np.transpose(moments)
            variances = np.array([means.var() + within.mean()])
            errors = [squared_errors.mean(keepdims=True) for squared_errors in errors]
        else:
            variances = spread.squares / spread.count
            variances = variances.mean(keepdims=True) if len(variances) > _MAX_QUANTITIES else variances
        if not variances.any():
            return Disagreement(estimates.share([], []), len(errors), "they do not vary", weakness=_ONE_ANSWER)
        ratios = np.stack(errors) / np.where(variances > 0, variances, variances.mean())
        worst = estimates.combined(max, [estimates.mean_error(column, error_budget**2) for column in ratios.T])
        error = estimates.over_variance(worst, len(errors)).mapped(math.sqrt)
        size = f"{error.value:.1%} of their standard deviation" if math.isfinite(error.value) else "not finite"
        return Disagreement(error, len(errors), f"the RMS error is {size}")

    @classmethod
    def match_single_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        first = trees.tensors(model.output)[0]
        if math.prod(first.shape[1:]) != 1:
            raise BadInput(f"labels give one value for each example, and its first output is {list(first.shape)}")
        return MatchedLabels(replace(model.dataset, truth=numbers_in(labels)))

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        values = "results[0][0]" if reader else "results[0]"
        if not workload.activation:
            return SavedAnswer(f'return {{"values": {values}.tolist()}}')
        activated = f"scores.activated({values}, {workload.activation!a})"
        code = f'return {{"values": {values}.tolist(), "scores": {activated}.tolist()}}'
        return SavedAnswer(code, modules=[scores.__name__])
