"""Turn texts into a model's inputs, and its outputs into embeddings. A saved model gets a copy of this file."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


def tokenised(tokenizer: Callable[..., Any], texts: Sequence[str], least: int, most: int) -> dict[str, NDArray[Any]]:
    """Tokenise the texts, cut them to `most` tokens, and pad them to the longest text or to at least `least` tokens."""
    longest = max(map(len, tokenizer(list(texts), truncation=True, max_length=most)["input_ids"]))
    options = {"padding": "max_length", "truncation": True, "max_length": max(longest, least), "return_tensors": "np"}
    encoded = dict(tokenizer(list(texts), **options))
    encoded.setdefault("token_type_ids", np.zeros_like(encoded["input_ids"]))
    return encoded


def embeddings(output: NDArray[Any], mask: NDArray[Any] | None, pooling: str, normalize: bool) -> NDArray[Any]:
    """Return a vector for each example, scaled to unit length if `normalize` is set.

    An output of shape (examples, tokens, features) is pooled: "cls" takes the first token, and any other `pooling`
    takes the mean of the tokens that are not padding. An output of another rank is flattened.
    """
    if output.ndim != 3:
        vectors = output.reshape(len(output), -1)
    elif pooling == "cls":
        vectors = output[:, 0]
    else:
        kept = mask != 0 if mask is not None and mask.shape == output.shape[:2] else np.ones(output.shape[:2], bool)
        vectors = np.where(kept[..., None], output, 0).sum(1) / np.maximum(kept.sum(1, keepdims=True), 1)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12) if normalize else vectors
