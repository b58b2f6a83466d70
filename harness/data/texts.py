"""Turn texts into a model's inputs, and its outputs into embeddings. A saved model gets a copy of this file."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

UNCUT = 2**20  # the `max_length` that stands for no limit, since a tokeniser may require a number
# The ways to make one vector from the vectors of a text's tokens, by the names that sentence-transformers gives them.
POOLINGS: dict[str, Callable[[NDArray[Any]], Any]] = {
    "mean": lambda tokens: tokens.mean(0),
    "cls": lambda tokens: tokens[0],
    "lasttoken": lambda tokens: tokens[-1],
    "max": lambda tokens: tokens.max(0),
    "mean_sqrt_len_tokens": lambda tokens: tokens.sum(0) / len(tokens) ** 0.5,
    "weightedmean": lambda tokens: np.average(tokens, axis=0, weights=np.arange(1, len(tokens) + 1)),
}
POOLER = "pooler"  # the pooling of a model that gives its own embedding, as the output `POOLER_OUTPUT`
POOLER_OUTPUT = "pooler_output"

Text = str | tuple[str, str]  # a single text, or a pair that the model reads together


def parts(text: Text) -> tuple[str, ...]:
    return (text,) if isinstance(text, str) else tuple(text)


def prompted(text: Text, prompt: str) -> Text:
    """Return the text with the prompt before it, or before the first text of a pair."""
    return prompt + text if isinstance(text, str) else (prompt + text[0], text[1])


def tokenised(tokenizer: Callable[..., Any], text: Text, most: int = UNCUT, is_fixed: bool = False) -> dict[str, Any]:
    """Return the text's tokens as a batch of one. They are cut to `most`, and padded to it if the length `is_fixed`."""
    options = {"padding": "max_length", "return_tensors": "np"} if is_fixed else {}
    encoded = dict(tokenizer(*([part] for part in parts(text)), truncation=True, max_length=most, **options))
    encoded.setdefault("token_type_ids", np.zeros_like(encoded["input_ids"]))
    return encoded


def length(tokenizer: Callable[..., Any], text: Text) -> int:
    """Return the number of tokens in the whole text."""
    return len(tokenised(tokenizer, text)["input_ids"][0])


def mask_of(inputs: Mapping[str, Any]) -> NDArray[Any] | None:
    """Return the input that marks the padding, which has "mask" in its name, or None if there is none."""
    return next((np.asarray(value) for name, value in inputs.items() if "mask" in name.lower()), None)


def unpadded(output: Any, mask: NDArray[Any] | None) -> list[NDArray[Any]]:
    """Return each example's part of an output of shape (examples, tokens, ...), without the places of padding."""
    values = np.asarray(output)
    if mask is None or mask.shape != values.shape[:2]:
        return list(values)
    return [tokens[kept != 0] for tokens, kept in zip(values, mask, strict=True)]


def embeddings(output: NDArray[Any], mask: NDArray[Any] | None, pooling: str, normalize: bool) -> NDArray[Any]:
    """Return a vector for each example, scaled to unit length if `normalize` is set.

    An output of shape (examples, tokens, features) is pooled over the tokens that are not padding, by their mean unless
    `pooling` is one of `POOLINGS`. An output of another rank is flattened.
    """
    if output.ndim == 3:
        pool, empty = POOLINGS.get(pooling, POOLINGS["mean"]), np.zeros_like(output[0, 0])
        vectors = np.stack([pool(tokens) if len(tokens) else empty for tokens in unpadded(output, mask)])
    else:
        vectors = output.reshape(len(output), -1)
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12) if normalize else vectors
