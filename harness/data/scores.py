"""Turn logits into the scores that a model's own library reports. A saved model gets a copy of this file."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def activated(logits: Any, activation: str | None) -> NDArray[np.float64]:
    """Return the "softmax" of the logits over their last axis, their "sigmoid", or the logits themselves for None."""
    values = np.asarray(logits, np.float64)
    if activation is None:
        return values
    others = np.logaddexp.reduce(values, -1, keepdims=True) if activation == "softmax" else np.logaddexp(0, values)
    return np.asarray(np.exp(values - others))
