"""The greedy decoding loop, which drives the graphs of every backend. A saved folder gets a copy of this file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PREFILL, STEP = GRAPHS = ("prefill", "step")

# A graph takes NumPy inputs and the state. It returns the next token's logits, and the state's tensors that changed.
Graph = Callable[[Sequence[NDArray[Any]], Sequence[Any]], tuple[NDArray[Any], Sequence[Any]]]
Forced = Sequence[NDArray[np.int64] | int | None]


def decode(
    prefill: Graph, step: Graph, prompt: Sequence[NDArray[Any]], forced: Forced
) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
    """Yield the logits and the chosen token of every sequence in the batch, once for each entry of `forced`.

    The token is the entry itself, or the likeliest token if the entry is None. The state is passed from graph to graph
    without being read.
    """
    logits, state = prefill(prompt, ())
    for number, forced_token in enumerate(forced, 1):
        tokens = logits.argmax(-1)
        if forced_token is not None:
            tokens[:] = forced_token
        yield logits, tokens
        if number < len(forced):
            logits, grown = step([tokens.reshape(-1, 1)], state)
            state = [*grown, *state[len(grown) :]]


def from_saved(model: Callable[[list[Any]], Sequence[Any]]) -> Graph:
    """Adapt a prefill or a step that a saved folder's `runtime.load` has loaded, so that `decode` can call it."""

    def graph(inputs: Sequence[NDArray[Any]], state: Sequence[Any]) -> tuple[NDArray[Any], Sequence[Any]]:
        logits, *grown = model([*inputs, *state])
        return np.asarray(logits), grown

    return graph
