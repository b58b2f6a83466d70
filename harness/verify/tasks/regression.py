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
from harness.data.labels import Labels
from harness.models.readers.reader import Batch, Reader
from harness.verify.judge import Outputs
from harness.verify.tasks.scorer import Scorer, mean_accuracy
from harness.verify.tasks.task import (
    Disagreement,
    MatchedLabels,
    ModelWithExamples,
    Predictions,
    SavedAnswer,
    Task,
    as_number,
    first_output,
)

_MAX_QUANTITIES = 64  # An example with at most this many values is taken to hold separate quantities.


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

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [np.atleast_1d(row).astype(np.float32) for row in first_output(outputs)]

    @np.errstate(all="ignore")
    def disagreement(self, expected: Predictions, actual: Predictions) -> Disagreement:
        """Return the RMS error as a share of the standard deviation of the float model's predictions.

        Separate quantities may have different scales, so each has its own ratio, and the worst ratio counts.
        """
        float_values, backend_values = (
            np.stack(predictions).reshape(len(predictions), -1).astype(np.float64) for predictions in (expected, actual)
        )
        squared_errors = np.square(backend_values - float_values).mean(0)
        variances = float_values.var(0)
        varying = variances > 0
        if float_values.shape[1] > _MAX_QUANTITIES or not varying.any():
            ratio = squared_errors.mean() / variances.mean()
        else:
            ratio = (squared_errors / np.where(varying, variances, variances.mean())).max()
        share = float(np.sqrt(np.nan_to_num(ratio, nan=1.0, posinf=1.0)))
        return Disagreement(share, len(expected), f"the RMS error is {share:.1%} of their standard deviation")

    def weakness(self, expected: Predictions) -> str | None:
        if len({prediction.tobytes() for prediction in expected}) > 1:
            return None
        return "The float model gives one answer for every input, so agreement proves nothing; give more examples."

    @classmethod
    def match_single_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        first = trees.tensors(model.output)[0]
        if math.prod(first.shape[1:]) != 1:
            raise BadInput(f"labels give one value for each example, and its first output is {list(first.shape)}")
        if text := next((label for label in labels.truth.values() if as_number(label) is None), None):
            raise BadInput(f"the label {text!r} in {labels.file} is not a number; write it with a point, as in 1.5")
        truth = {name: as_number(label) for name, label in labels.truth.items()}
        return MatchedLabels(replace(model.dataset, truth=truth))

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        return SavedAnswer(f'return {{"values": results[0]{"[0]" if reader else ""}.tolist()}}')
