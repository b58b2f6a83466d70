"""The task of a model that generates the transcript of a recording token by token, as Whisper does."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.models.readers.reader import Batch
from harness.programs.generation import decoding, graphs, prompts
from harness.verify.judge import Outputs
from harness.verify.tasks.speech import Speech, WordErrorRate
from harness.verify.tasks.task import RunModel, first_output


def _until_end(workload: Workload, sequences: Iterable[Iterable[int]]) -> list[list[int]]:
    ends = graphs.generator_of(workload).end_tokens()
    return [list(itertools.takewhile(lambda token: token not in ends, tokens)) for tokens in sequences]


def _chosen(workload: Workload, outputs: Outputs) -> list[list[int]]:
    """Return the tokens that these logits choose for each sequence, up to its end."""
    rules = graphs.generator_of(workload).rules
    steps = enumerate(first_output(outputs).swapaxes(0, 1))
    return _until_end(workload, np.transpose([rules.choose(position, logits) for position, logits in steps]).tolist())


def _texts(workload: Workload, sequences: Iterable[list[int]]) -> list[str]:
    tokenizer: Any = workload.tokenizer
    return [tokenizer.decode(tokens, skip_special_tokens=True) for tokens in sequences]


class _WordErrorRate(WordErrorRate):
    """Names the number of tokens in the metric if a transcript needed more, since its last words are then missing."""

    _cut_at: int | None = None

    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        sequences = _chosen(self.workload, outputs)
        if (count := first_output(outputs).shape[1]) in map(len, sequences):
            self._cut_at = count
        return _texts(self.workload, sequences)

    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy | None:
        accuracy = super().score(answers, labels)
        if accuracy and self._cut_at:
            return replace(accuracy, metric=f"{accuracy.metric} within {self._cut_at} tokens")
        return accuracy


class Transcripts(Speech):
    output_form = "logits of (examples, tokens, vocabulary)"
    scorer_class = _WordErrorRate

    @classmethod
    def can_transcribe(cls, workload: Workload) -> bool:
        return workload.tokenizer is not None

    @classmethod
    def transcripts(cls, workload: Workload, outputs: Outputs) -> list[str]:
        return _texts(workload, _chosen(workload, outputs))

    def complete_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return prompts.continued(self.workload, tensors)

    def predict_in_eager(self, eager: Workload, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return _texts(eager, _until_end(eager, prompts.continued(eager, tensors)[-1].tolist()))

    @classmethod
    def own_outputs(cls, workload: Workload, run: RunModel, tensors: list[torch.Tensor], outputs: Outputs) -> Outputs:
        """Run the backend again on its own tokens, unless those are the float model's tokens that it was fed."""
        if _chosen(workload, outputs) == _until_end(workload, tensors[-1].tolist()):
            return outputs
        return run([*tensors[:-1], torch.full_like(tensors[-1], decoding.FREE)])
