"""Classification: the prediction is the class with the highest score."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from harness.core.errors import BadInput
from harness.core.model_spec import ORIGINS_WITH_EXAMPLE, ModelSpec
from harness.core.tensors import trees
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data import scores
from harness.data.labels import Labels, are_only_numbers, classes_of_folders
from harness.models.readers.reader import Batch, Reader
from harness.verify import estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.scorer import Scorer, mean_accuracy
from harness.verify.tasks.task import (
    Disagreement,
    MatchedLabels,
    ModelWithExamples,
    Pairs,
    SavedAnswer,
    Task,
    first_output,
)


def class_scores(output: Any) -> torch.Tensor | None:
    """Return the output's first tensor if that holds floats of shape (examples, classes), and otherwise None."""
    first = next(iter(trees.tensors(output)), None)
    return first if first is not None and Classification.accepts(first) else None


def class_names(spec: ModelSpec, workload: Workload) -> Sequence[str] | None:
    """Return the names of the model's classes, or None if a library's loader has only numbered them.

    If the user's own code gave numbers as the names, those numbers are returned.
    """
    are_placeholders = spec.origin not in ORIGINS_WITH_EXAMPLE and are_only_numbers(workload.names or ())
    return None if are_placeholders else workload.names


class _Top1(Scorer):
    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        return map(int, first_output(outputs).argmax(1))

    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy | None:
        return mean_accuracy("top-1", np.equal(answers, labels))


class Classification(Task):
    noun = "top-1 answers"
    class_noun = "answers"
    output_ranks = (2,)
    output_form = "scores of (examples, classes)"
    scorer_class = _Top1
    labels_decide_int8 = True

    @classmethod
    def accepts(cls, tensor: torch.Tensor) -> bool:
        return super().accepts(tensor) and tensor.shape[1] > 1

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [int(label) for label in first_output(outputs).argmax(axis=1)]

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        expected, actual = np.array(list(pairs)).T
        differs = expected != actual
        by_class = defaultdict(list)
        for label, is_changed in zip(expected.tolist(), differs.tolist(), strict=True):
            by_class[label].append((is_changed, 1))
        error = estimates.share(differs)
        doubt = chance_agreement(expected.tolist(), int(np.sum(~differs)))
        return Disagreement(error, len(expected), f"{error.value:.1%} differ", by_class, doubt=doubt)

    @classmethod
    def match_single_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        workload = model.workload
        count = trees.tensors(model.output)[0].shape[1]
        if workload.names and len(workload.names) != count:
            raise BadInput(f"it has {len(workload.names)} names for {count} scores; give one for each score, in order")
        classes, rule = classes_of_folders(labels, class_names(model.job.spec, workload), count)
        truth = {name: classes[label] for name, label in labels.truth.items()}
        return MatchedLabels(replace(model.dataset, truth=truth), rule)

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        if reader is None:
            return super().saved_answer(workload, reader)
        lines = ["best = sorted(enumerate(results[0][0].tolist()), key=lambda pair: -pair[1])[:5]"]
        fields = '**labelled(label), "output": value'
        if workload.activation:
            lines.append(f"probabilities = scores.activated(results[0][0], {workload.activation!a})")
            fields += ', "score": probabilities[label]'
        lines.append(f'return {{"classes": [{{{fields}}} for label, value in best]}}')
        return SavedAnswer("\n".join(lines), modules=[scores.__name__] if workload.activation else [])


def chance_agreement(expected: Sequence[int], agreeing: int) -> str | None:
    """Return why agreeing with this many of the `expected` labels may be chance, or None.

    A backend that always gave the commonest label would agree on that label's share of the examples. Agreement is in
    doubt unless it is significantly higher than that, by a one-sided binomial test.
    """
    from scipy.special import bdtrc  # SciPy is slow to import, and only a reduced precision needs it here.

    count = len(expected)
    commonest = max(Counter(expected).values())
    if commonest == count:
        return "The float model names one class for every input, so agreement proves nothing; give --images or --data."
    if bdtrc(agreeing - 1, count, commonest / count) > estimates.ALPHA:
        return (
            f"It agrees with the float model on {agreeing:,} of {count:,} answers, which may be chance, since one "
            f"constant answer would agree on {commonest:,}; give more examples, of more classes."
        )
    return None
