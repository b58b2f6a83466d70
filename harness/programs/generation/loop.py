"""The runnable whose call is a whole generation, made of a backend's prefill and its step."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from harness.core.backend import Chained, Runnable
from harness.core.clock import Clock
from harness.core.notes import Note
from harness.core.tensors import trees
from harness.programs.generation import decoding


def _copying(runnable: Runnable, device: str, inputs: Sequence[Any], state: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Run a graph whose runnable is not `Chained`. Copy the state, since the runnable may reuse its output buffers."""
    runnable.bind((*(torch.tensor(array, device=device) for array in inputs), *state), {})
    runnable()
    logits, *new_state = (torch.as_tensor(output) for output in runnable.outputs())
    return logits.numpy(force=True), [output.to(device, copy=True) for output in new_state]


class GenerationLoop(Runnable):
    """Runs a whole generation in each call, and appends the time to the first token to `first_token_ns`.

    Each step chooses its token, as real decoding does, but the next step is fed the token from the bound inputs.
    Every backend therefore computes the same sequence, unless it is fed `decoding.FREE`.
    """

    def __init__(self, prefill: Runnable, step: Runnable, device: str, rules: decoding.Rules) -> None:
        self._rules = rules
        self._runnables = prefill, step
        self._step = step
        self.graphs: list[decoding.Graph] = [
            runnable.advance if isinstance(runnable, Chained) else partial(_copying, runnable, device)
            for runnable in self._runnables
        ]
        self._logits = np.empty((0, 0, 0), np.float32)
        self.first_token_ns: list[int] = []

    def bind(self, inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        self._inputs = trees.tensors((inputs, kwargs))

    def __call__(self) -> None:
        started = Clock.ns()
        *prompt, tokens = (tensor.numpy(force=True) for tensor in self._inputs)
        prefill, step = self.graphs
        for number, (logits, _) in enumerate(decoding.decode(prefill, step, prompt, list(tokens.T), self._rules)):
            if not number:
                self.first_token_ns.append(Clock.ns() - started)
                if self._logits.shape != (shape := (*tokens.shape, logits.shape[-1])):
                    self._logits = np.empty(shape, np.float32)
            self._logits[:, number] = logits

    def outputs(self) -> Any:
        return {"logits": self._logits}

    def effective(self) -> Mapping[str, Any]:
        prefill, step = (runnable.effective() for runnable in self._runnables)
        if prefill != step:
            raise RuntimeError(f"the runtime reads back {prefill} for the prefill, and {step} for a step")
        return step

    def note(self) -> str | Note | None:
        """Return the note that both graphs have, or else each graph's own note with the graph's name."""
        prefill_note, step_note = (Note.join([runnable.note()]) for runnable in self._runnables)
        if not isinstance(self._step, Chained):
            step_note = Note.join(["Its cache is copied each time.", step_note])
        if prefill_note == step_note:
            return step_note
        named = zip(decoding.GRAPHS, (prefill_note, step_note), strict=True)
        return Note.join(Note.join([f"For the {name}:", note]) for name, note in named if note)

    # The next three counts cover the whole process, so the step's counts include the prefill's.
    def compilations(self) -> int:
        return self._step.compilations()

    def recompilations(self) -> int | None:
        return self._step.recompilations()

    def graph_breaks(self) -> int | None:
        return self._step.graph_breaks()
