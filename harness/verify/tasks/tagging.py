"""Tagging: the prediction is the tag of each token, such as the kind of entity that the token belongs to."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from harness.core.workload import Workload
from harness.data import texts
from harness.models.readers.reader import Reader
from harness.models.readers.texts import Texts
from harness.verify import estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.task import (
    Disagreement,
    Pairs,
    SavedAnswer,
    Task,
    first_output,
    mask_in,
)

_NO_ENTITY = "O"  # the name of the tag of a token outside every entity
_NO_TAGS = "The float model finds no entity, or gives one tag throughout, so agreement proves nothing; give --data."
_SAVED_ANSWER = """\
logits = texts.unpadded(results[0], texts.mask_of(inputs))[0]
return {"entities": entities.find(preprocess, names, argument, logits)}"""


class Tagging(Task):
    noun = "tags"
    class_noun = "tokens"
    output_ranks = (3,)
    output_form = "scores of (examples, tokens, tags)"
    takes_pairs = False

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return texts.unpadded(first_output(outputs).argmax(-1), mask_in(self.workload, tensors))

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return the share of tags that differ.

        Most tokens are outside every entity, so a token that both models put there is not counted.
        """
        names = list(self.workload.names or ())
        no_entity = names.index(_NO_ENTITY) if _NO_ENTITY in names else -1
        counts = []
        by_class = defaultdict(list)
        float_tags = set()
        for expected, actual in pairs:
            differs = expected != actual
            counts.append((differs.sum(), (differs | (expected != no_entity)).sum()))
            float_tags.update(expected.tolist())
            for tag in set(expected.tolist()) - {no_entity}:
                by_class[tag].append((differs[expected == tag].sum(), (expected == tag).sum()))
        differing, counted = np.transpose(counts)
        error = estimates.share(differing, counted)
        weakness = _NO_TAGS if len(float_tags) < 2 else None
        return Disagreement(error, int(counted.sum()), f"{error.value:.1%} differ", by_class, weakness=weakness)

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        if reader is not Texts:
            return super().saved_answer(workload, reader)
        return SavedAnswer(_SAVED_ANSWER, modules=["harness.data.entities"])
