"""The task of a model that generates text: the prediction is each step's distribution over the next token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.programs.generation import prompts
from harness.verify import estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.classification import chance_agreement
from harness.verify.tasks.task import (
    Disagreement,
    Pairs,
    Task,
    first_output,
)
from harness.verify.tensors import Array

_NATS_PER_SHARE = 0.5  # An error budget of 10% of the tokens also allows a mean KL divergence of 0.05 nats.
# The float model's likeliest tokens are stored for each step. In the divergence, all the others count as one token.
_STORED_TOKENS = 1024
_MIN_REST = 1e-6  # A smaller probability of those others is lost in float32's rounding.


def _divergence(log_p: Array, log_q: Array) -> float:
    """Return the mean KL divergence over the steps, given the log-probabilities of some of the tokens at each step."""
    p, q = np.exp(log_p, dtype=np.float64), np.exp(log_q, dtype=np.float64)
    rest_p, rest_q = (np.maximum(1 - listed.sum(-1), _MIN_REST) for listed in (p, q))
    return float(np.mean((p * (log_p - log_q)).sum(-1, where=p > 0) + rest_p * np.log(rest_p / rest_q)))


class NextTokens(Task):
    noun = "next tokens"
    output_ranks = (3,)
    output_form = "logits of (examples, tokens, vocabulary)"
    error_budget = 0.10
    takes_pairs = False

    def complete_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        return prompts.continued(self.workload, tensors)

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Return, for each sequence, the log-probabilities of the next token at each step."""
        from scipy.special import log_softmax  # SciPy is slow to import, and only a reduced precision needs it here.

        return list(log_softmax(first_output(outputs), axis=-1))

    def stored_form(self, prediction: Any, name: str | None) -> Any:
        """Return each step's likeliest token, and its likely tokens with their log-probabilities."""
        count = min(_STORED_TOKENS, prediction.shape[-1])
        tokens = np.argpartition(prediction, -count)[:, -count:].astype(np.int32)
        return prediction.argmax(-1), tokens, np.take_along_axis(prediction, tokens, -1)

    @np.errstate(invalid="ignore")
    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return the share of likeliest tokens that differ, or the scaled mean KL divergence if that is larger."""
        expected_tokens = []
        by_sequence = []
        for (likeliest, tokens, log_p), actual in pairs:
            expected_tokens += likeliest.tolist()
            nats = _divergence(log_p, np.take_along_axis(actual, tokens, -1))
            by_sequence.append((np.sum(likeliest != actual.argmax(-1)), len(likeliest), nats))
        differing, steps, divergences = np.transpose(by_sequence)
        changed = estimates.share(differing, steps)
        scaled = estimates.mean_error(divergences / _NATS_PER_SHARE, error_budget)
        text = f"{changed.value:.1%} differ, and the KL divergence is {divergences.mean():z.4f} nats on average"
        doubt = chance_agreement(expected_tokens, int(steps.sum() - differing.sum()))
        return Disagreement(estimates.combined(max, [changed, scaled]), len(expected_tokens), text, doubt=doubt)

    def allowance_text(self, error_budget: float) -> str:
        return f"{error_budget:.1%}, with {_NATS_PER_SHARE * error_budget:.3g} nats,"
