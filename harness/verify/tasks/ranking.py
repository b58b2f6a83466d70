"""Ranking: the model scores a query with a passage, and the prediction is the order of each query's passages."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.core.errors import BadInput
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data import scores
from harness.data.labels import Labels
from harness.models.dataset import Dataset
from harness.models.readers.reader import Batch, Reader
from harness.models.readers.texts import Texts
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
    numbers_in,
)
from harness.verify.tensors import Array

_RANKS = 10  # nDCG counts this many of the best passages.
# Two passages are tied if the float model's scores differ by at most this share of a typical query's range of scores.
# A reranker gives most passages nearly its lowest score, and their order among themselves means nothing.
_TIE_MARGIN = 0.1
_NO_ORDER = (
    "No query has two passages that the float model tells apart, so there is no order to compare; give --data with "
    "several passages for each query, or judge the scores themselves with --task regression."
)
_SAVED_SUMMARY = """\
ranking = [{"index": index, "passage": line["texts"][1], "score": line["score"]} for index, line in enumerate(lines)]
lines = [{"query": first, "ranking": sorted(ranking, key=lambda entry: -entry["score"])}]"""


def _by_query(rows: Iterable[tuple[str | None, float, float]]) -> list[Array]:
    """Group rows of a query and two numbers, and return an array of shape (2, passages) for each query."""
    grouped = defaultdict(list)
    for query, *numbers in rows:
        grouped[query].append(numbers)
    return [np.transpose(numbers) for numbers in grouped.values()]


def ndcg(relevances: Array, model_scores: Array) -> float:
    """Return nDCG at `_RANKS`, with the relevance as the gain. Of passages with equal scores, the worst ranks first."""
    discounts = 1 / np.log2(np.arange(min(len(relevances), _RANKS)) + 2)
    ranked = relevances[np.lexsort((relevances, -model_scores))]
    return float(ranked[:_RANKS] @ discounts / (np.sort(relevances)[::-1][:_RANKS] @ discounts))


def _swaps(expected: Array, actual: Array, margin: float) -> tuple[int, int]:
    """Return how many pairs of one query's passages have lost their order, and how many had one."""
    swapped = ordered = 0
    for float_score, score in zip(expected, actual, strict=True):
        lower = actual[expected < float_score - margin]
        swapped, ordered = swapped + int(np.sum(~(lower < score))), ordered + len(lower)
    return swapped, ordered


class _Ndcg(Scorer):
    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        return map(float, first_output(outputs).ravel())

    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy | None:
        """Return the mean over the queries, without those whose passages are all equally relevant."""
        queries = _by_query(
            (query, relevance, answer) for (query, relevance), answer in zip(labels, answers, strict=True)
        )
        values = [ndcg(relevances, model_scores) for relevances, model_scores in queries if np.ptp(relevances)]
        return mean_accuracy(f"nDCG@{_RANKS}", np.array(values)) if values else None


class Ranking(Task):
    noun = "rankings"
    output_ranks = (1, 2)
    output_form = "a single score for each example"
    scorer_class = _Ndcg
    labels_decide_int8 = True
    label_roles = ("label", "relevance")
    takes_pairs = True

    @classmethod
    def accepts(cls, tensor: torch.Tensor) -> bool:
        return super().accepts(tensor) and tensor.numel() == len(tensor)

    @cached_property
    def _queries(self) -> dict[str, str]:
        return Dataset.read(self.job).queries if self.job.program.has_dataset else {}

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return list(map(float, first_output(outputs).ravel()))

    def stored_form(self, prediction: Any, name: str | None) -> Any:
        return self._queries.get(name or ""), prediction

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return the share of queries that lose their best passage, or of swapped passages if that is larger."""
        rows = [(query, expected, actual) for (query, expected), actual in pairs if query is not None]
        queries = [both for both in _by_query(rows) if np.ptp(both[0]) > 0]
        if not queries:
            return Disagreement(estimates.share([], []), 0, "they have no order", weakness=_NO_ORDER)
        margin = _TIE_MARGIN * float(np.median([np.ptp(expected) for expected, _ in queries]))
        queries = [both for both in queries if np.ptp(both[0]) > margin]
        swapped = estimates.share(*np.transpose([_swaps(expected, actual, margin) for expected, actual in queries]))
        lost = estimates.share(
            [expected[~(actual < actual.max())].min() < expected.max() - margin for expected, actual in queries]
        )
        text = f"{lost.value:.1%} have another best passage, and {swapped.value:.1%} of the passages' pairs are swapped"
        return Disagreement(estimates.combined(max, [lost, swapped]), len(queries), text)

    @classmethod
    def match_single_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        queries = model.dataset.queries
        if not queries:
            raise BadInput("labels of relevance need pairs of texts, in the columns 'query' and 'passage'")
        relevances = numbers_in(labels)
        if min(relevances.values()) < 0:
            raise BadInput(f"{labels.file} has a negative relevance; give 0 to a passage that is not relevant")
        by_query = _by_query((queries[name], relevance, 0) for name, relevance in relevances.items())
        if not (scored := sum(bool(np.ptp(values)) for values, _ in by_query)):
            raise BadInput(
                f"no query in {labels.file} has passages of different relevance, so any order is right; "
                "add passages that are not relevant, or score each pair by itself with --task regression"
            )
        truth = {name: (queries[name], relevance) for name, relevance in relevances.items()}
        remark = (
            f"An example of nDCG is a query, and {scored:,} of {len(by_query):,} have passages of different relevance."
        )
        return MatchedLabels(replace(model.dataset, truth=truth), remark=remark)

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        if reader is None or not issubclass(reader, Texts):
            return super().saved_answer(workload, reader)
        code = f'return {{"score": scores.activated(results[0][0], {workload.activation!a}).item()}}'
        return SavedAnswer(code, modules=[scores.__name__], summary=_SAVED_SUMMARY)
