"""Greedy decoding: the one loop around every backend's steps. A saved model gets a copy of this file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

PREFILL, STEP = GRAPHS = ("prefill", "step")

# Takes NumPy inputs and the state. Gives the next token's logits, and the part of the state that is new.
Graph = Callable[[Sequence[NDArray[Any]], Sequence[Any]], tuple[NDArray[Any], Sequence[Any]]]
Forced = Sequence[NDArray[np.int64] | int | None]


def decode(
    prefill: Graph, step: Graph, prompt: Sequence[NDArray[Any]], forced: Forced
) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
    """The logits and the token of each sequence, once for each entry of `forced`.

    The token is the likeliest, unless that entry gives another. The state is passed on without being read.
    """
    logits, state = prefill(prompt, ())
    for number, given in enumerate(forced, 1):
        tokens = logits.argmax(-1)
        if given is not None:
            tokens[:] = given
        yield logits, tokens
        if number < len(forced):
            logits, grown = step([tokens.reshape(-1, 1)], state)
            state = [*grown, *state[len(grown) :]]


def from_saved(model: Callable[[list[Any]], Sequence[Any]]) -> Graph:
    """Adapt a prefill or a step that a saved folder's `runtime.load` has loaded, so that `decode` can call it."""

    def graph(inputs: Sequence[NDArray[Any]], state: Sequence[Any]) -> tuple[NDArray[Any], Sequence[Any]]:
        logits, *grown = model([*inputs, *state])
        return logits, grown

    return graph
