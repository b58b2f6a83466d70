"""The greedy decoding loop, which drives the graphs of every backend. A saved folder gets a copy of this file."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

PREFILL, STEP = GRAPHS = ("prefill", "step")

# A graph takes NumPy inputs and the state. It returns the next token's logits, and the state's tensors that changed.
Graph = Callable[[Sequence[NDArray[Any]], Sequence[Any]], tuple[NDArray[Any], Sequence[Any]]]
FREE = -1  # In place of a token that a step is to be fed, this lets the model choose the token.


class Rules(NamedTuple):
    """What a model's generation config says about the choice of each token."""

    start: Sequence[Sequence[int]] = ()  # for each of the first positions, the only tokens that may stand there
    suppressed: Sequence[int] = ()  # the tokens that are never chosen after those positions
    suppressed_first: Sequence[int] = ()  # further tokens that may not follow those positions directly

    def choose(self, position: int, logits: NDArray[Any]) -> NDArray[np.int64]:
        """Return the likeliest token that may stand at this position, for each sequence in the batch."""
        if position < len(self.start):
            allowed = np.asarray(self.start[position], np.int64)
            return np.asarray(allowed[logits[:, allowed].argmax(-1)])
        if suppressed := [*self.suppressed, *(self.suppressed_first if position == len(self.start) else ())]:
            logits = logits.copy()
            logits[:, suppressed] = -np.inf
        return np.asarray(logits.argmax(-1))


def decode(
    prefill: Graph, step: Graph, prompt: Sequence[NDArray[Any]], fed: Sequence[NDArray[np.int64] | int], rules: Rules
) -> Iterator[tuple[NDArray[Any], NDArray[np.int64]]]:
    """Yield the logits and the token of every sequence in the batch, once for each entry of `fed`.

    The token is the entry itself, or the model's choice if the entry is `FREE`. The state is passed from graph to graph
    without being read.
    """
    logits, state = prefill(prompt, ())
    for number, given in enumerate(fed, 1):
        tokens = np.where(given == FREE, rules.choose(number - 1, logits), given)
        yield logits, tokens
        if number < len(fed):
            logits, grown = step([tokens.reshape(-1, 1)], state)
            state = [*grown, *state[len(grown) :]]


def from_saved(model: Callable[[list[Any]], Sequence[Any]]) -> Graph:
    """Adapt a prefill or a step that a saved folder's `runtime.load` has loaded, so that `decode` can call it."""

    def graph(inputs: Sequence[NDArray[Any]], state: Sequence[Any]) -> tuple[NDArray[Any], Sequence[Any]]:
        logits, *grown = model([*inputs, *state])
        return np.asarray(logits), grown

    return graph
