"""Turn texts into a model's inputs, and its outputs into embeddings. A saved model gets a copy of this file."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNCUT = 2**20  # the `max_length` that stands for no limit, since a tokeniser may require a number


def tokenised(tokenizer: Callable[..., Any], text: str, most: int = UNCUT, is_fixed: bool = False) -> dict[str, Any]:
    """Return the text's tokens as a batch of one. They are cut to `most`, and padded to it if the length `is_fixed`."""
    options = {"padding": "max_length", "return_tensors": "np"} if is_fixed else {}
    encoded = dict(tokenizer([text], truncation=True, max_length=most, **options))
    encoded.setdefault("token_type_ids", np.zeros_like(encoded["input_ids"]))
    return encoded


def length(tokenizer: Callable[..., Any], text: str) -> int:
    """Return the number of tokens in the whole text."""
    return len(tokenised(tokenizer, text)["input_ids"][0])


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
