"""Answering: the model reads a question and a context, and the prediction is the span of tokens that answers it."""

from collections.abc import Sequence
from typing import Any

import torch

from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.data import spans, texts
from harness.models.readers.reader import Reader
from harness.models.readers.texts import Texts
from harness.verify import estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.task import (
    Disagreement,
    Pairs,
    SavedAnswer,
    Task,
    mask_in,
)

_ONE_SPAN = "The float model gives the same span for every input, so agreement proves nothing; give --data."
_SAVED_ANSWER = """\
def logits_of(window):
    inputs = as_inputs(window)
    return [texts.unpadded(logits, texts.mask_of(inputs))[0] for logits in list(model(inputs).values())[:2]]

return spans.answer(preprocess, *argument, logits_of)"""


class Answering(Task):
    noun = "answers"
    output_ranks = (2,)
    output_form = "the logits of each token being the answer's start, of (examples, tokens)"
    takes_pairs = True

    @classmethod
    def check_output(cls, job: Job, workload: Workload, output: Any, batch: int | None) -> None:
        super().check_output(job, workload, output, batch)
        starts, *others = trees.tensors(output)
        if not others or others[0].shape != starts.shape:
            raise BadInput(f"for the task {job.program.task}, its second output must be the logits of the answer's end")

    @classmethod
    def outputs_read(cls, job: Job, workload: Workload, output: Any) -> list[str]:
        return [path for path, value in trees.results(output).items() if isinstance(value, torch.Tensor)][:2]

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        mask = mask_in(self.workload, tensors)
        starts, ends = (texts.unpadded(logits, mask) for logits in list(outputs.values())[:2])
        return [spans.likeliest(*logits, count=1) for logits in zip(starts, ends, strict=True)]

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        both = [(tuple(map(tuple, expected)), tuple(actual)) for expected, actual in pairs]
        error = estimates.share([expected != actual for expected, actual in both])
        weakness = _ONE_SPAN if len({expected for expected, _ in both}) < 2 else None
        return Disagreement(error, len(both), f"{error.value:.1%} differ", weakness=weakness)

    def other_outputs(self) -> list[str]:
        return self.reference.paths[0][2:]

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        if reader is None or not issubclass(reader, Texts):
            return super().saved_answer(workload, reader)
        return SavedAnswer(_SAVED_ANSWER, modules=[spans.__name__], runs_model=True)
