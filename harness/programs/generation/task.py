"""The task of a model that generates text: the prediction is each step's distribution over the next token."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.verify.judge import Outputs
from harness.verify.tasks.classification import label_disagreement
from harness.verify.tasks.task import (
    Disagreement,
    Predictions,
    Task,
    first_output,
)

_NATS_PER_SHARE = 0.5  # An error budget of 10% of the tokens also allows a mean KL divergence of 0.05 nats.


class NextTokens(Task):
    noun = "next tokens"
    output_ranks = (3,)
    output_form = "logits of (examples, tokens, vocabulary)"
    error_budget = 0.10
    uses_all_examples = False

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Return the log-probabilities of the next token, for each step of each sequence."""
        from scipy.special import log_softmax  # SciPy is slow to import, and only a reduced precision needs it here.

        logits = first_output(outputs)
        return list(log_softmax(logits.reshape(-1, logits.shape[-1]), axis=1))

    @np.errstate(invalid="ignore")
    def disagreement(self, expected: Predictions, actual: Predictions) -> Disagreement:
        """Return the share of likeliest tokens that differ, or the scaled mean KL divergence if that is larger."""
        tokens = label_disagreement(*([int(step.argmax()) for step in steps] for steps in (expected, actual)))
        divergences = [
            (np.exp(log_p) * (log_p - log_q)).sum(where=log_p > -np.inf)
            for log_p, log_q in zip(expected, actual, strict=True)
        ]
        divergence = float(np.nan_to_num(np.mean(divergences), nan=np.inf, posinf=np.inf))
        text = f"{tokens.text}, and the KL divergence is {divergence:z.4f} nats on average"
        return tokens._replace(share=max(tokens.share, divergence / _NATS_PER_SHARE), text=text)

    def allowance_text(self, error_budget: float) -> str:
        return f"{error_budget:.1%}, with {_NATS_PER_SHARE * error_budget:.3g} nats,"
