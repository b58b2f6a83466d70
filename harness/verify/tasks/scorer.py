"""Score a model's outputs against the user's labels, one batch at a time."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from harness.core.job import Job
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.models.readers.reader import Batch
from harness.verify.judge import Outputs
from harness.verify.tensors import Array


class Scorer(ABC):
    """Keeps a small answer for each labelled example, so that the caller need not keep any outputs.

    The caller runs the batches in any order, gives each batch's outputs to `add`, and then calls `result`.
    `truth` has the label of each example that is to be scored, by the example's name.
    """

    def __init__(self, job: Job, workload: Workload, truth: Mapping[str, Any]) -> None:
        self.job = job
        self.workload = workload
        self._truth = truth
        self._answers: dict[str, Any] = {}

    def add(self, names: Sequence[str], batch: Batch, outputs: Outputs) -> None:
        """Record the answers for the examples with these names. Examples without a label are ignored."""
        if any(name in self._truth for name in names):
            answers = list(self.answers(batch, outputs))[: len(names)]  # The rest only fill the batch.
            self._answers |= {name: answer for name, answer in zip(names, answers, strict=True) if name in self._truth}

    def result(self) -> Accuracy | None:
        """Return the accuracy on the examples that were added, or None if they give no figure."""
        names = [name for name in self._truth if name in self._answers]
        if not names:
            return None
        return self.score([self._answers[name] for name in names], [self._truth[name] for name in names])

    @abstractmethod
    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        """Return what `score` needs of each example in the batch. It must share no memory with the outputs."""

    @abstractmethod
    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy | None:
        """Return the accuracy of these answers, or None if they give no figure."""


def mean_accuracy(metric: str, scores: Array) -> Accuracy | None:
    """Return the mean of each example's score as an accuracy, or None if a score is not finite."""
    if not np.isfinite(scores).all():
        return None
    parts = scores.astype(float).tolist()
    return Accuracy(metric=metric, value=float(scores.mean()), examples=len(scores), parts=parts)
