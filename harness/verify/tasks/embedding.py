"""Embedding: the prediction is a vector of unit length for each example."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from harness.core.job import Job
from harness.core.verdict import Accuracy
from harness.core.workload import Workload
from harness.data import texts
from harness.data.labels import Labels
from harness.models.readers.reader import Batch, Reader
from harness.verify import arrays, estimates
from harness.verify.judge import Outputs
from harness.verify.tasks.scorer import Scorer, mean_accuracy
from harness.verify.tasks.task import (
    Disagreement,
    MatchedLabels,
    ModelWithExamples,
    Pairs,
    SavedAnswer,
    Task,
    mask_in,
)
from harness.verify.tensors import Array

_MIN_EMBEDDINGS = 4  # With fewer different embeddings, nearest neighbours prove nothing.
# A neighbour counts as the nearest if its similarity falls short of the best by at most this share of the range between
# the best and the worst similarity.
_NEIGHBOUR_MARGIN = 0.25
_CHUNK = 1024  # the number of embeddings that are compared with all the others at a time


def _embed(workload: Workload, output: Array, tensors: Sequence[torch.Tensor]) -> Array:
    """Pool an output into one unit vector for each example."""
    return texts.embeddings(output.astype(np.float64), mask_in(workload, tensors), workload.pooling, normalize=True)


def _main_path(workload: Workload, paths: Iterable[str]) -> str:
    """Return the path of the output that gives the model's embedding: its pooler's if it says so, or else the first."""
    return min(paths, key=lambda path: not (workload.pooling == texts.POOLER and texts.POOLER_OUTPUT in path))


def _nearest_neighbours(vectors: Array) -> Array:
    """Return, for each of these unit vectors, the index of the most similar other vector."""
    neighbours = []
    for start in range(0, len(vectors), _CHUNK):
        similarities = np.nan_to_num(vectors[start : start + _CHUNK] @ vectors.T)
        np.fill_diagonal(similarities[:, start:], -np.inf)
        neighbours.append(similarities.argmax(1))
    return np.concatenate(neighbours)


def _lost_neighbours(float_vectors: Array, backend_vectors: Array) -> Array:
    """Return, for each example, whether the float model puts the backend's nearest neighbour far from the nearest."""
    chosen = _nearest_neighbours(backend_vectors)
    lost = []
    for start in range(0, len(float_vectors), _CHUNK):
        similarities = np.nan_to_num(float_vectors[start : start + _CHUNK] @ float_vectors.T)
        of_chosen = similarities[np.arange(len(similarities)), chosen[start : start + _CHUNK]]
        np.fill_diagonal(similarities[:, start:], of_chosen)  # An example is not its own neighbour.
        best, worst = similarities.max(1), similarities.min(1)
        lost.append(of_chosen < best - _NEIGHBOUR_MARGIN * (best - worst))
    return np.concatenate(lost)


class _NearestNeighbourAccuracy(Scorer):
    def answers(self, batch: Batch, outputs: Outputs) -> Iterable[Any]:
        return _embed(self.workload, outputs[_main_path(self.workload, outputs)], batch.tensors)

    def score(self, answers: list[Any], labels: list[Any]) -> Accuracy | None:
        """Return the share of the examples whose nearest neighbour has the same label."""
        if len(set(labels)) < 2:
            return None
        neighbours = _nearest_neighbours(np.stack(answers))
        return mean_accuracy("nearest-neighbour accuracy", np.array(labels)[neighbours] == labels)


class Embedding(Task):
    """Compares each embedding with the float model's by their cosine, and checks that it keeps its nearest neighbour.

    The cosine alone would pass a constant answer from a model whose embeddings are all alike. Every output that has the
    form of an embedding is judged by the cosine, and the main one also by its neighbours.
    """

    noun = "embeddings"
    output_ranks = (2, 3)
    output_form = "floats of (examples, features) or (examples, tokens, features)"
    scorer_class = _NearestNeighbourAccuracy
    takes_pairs = False

    @classmethod
    def _embedding_paths(cls, outputs: Outputs) -> list[str]:
        """Return the paths of the outputs that have the form of an embedding."""
        floats = {path: values for path, values in outputs.items() if values.dtype.kind == "f"}
        shaped = {path: values for path, values in floats.items() if values.ndim in cls.output_ranks}
        examples = len(next(iter(shaped.values())))
        return [path for path, values in shaped.items() if len(values) == examples and values.shape[-1] > 1]

    @classmethod
    def outputs_read(cls, job: Job, workload: Workload, output: Any) -> list[str]:
        return [*super().outputs_read(job, workload, output), *cls._embedding_paths(arrays.to_arrays(output))]

    @cached_property
    def _paths(self) -> list[str]:
        paths = self._embedding_paths({path: output.values for path, output in self.reference.answer(0).items()})
        return list(dict.fromkeys([_main_path(self.workload, paths), *paths]))

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        vectors = {path: _embed(self.workload, outputs[path], tensors) for path in self._paths}
        return [dict(zip(vectors, row, strict=True)) for row in zip(*vectors.values(), strict=True)]

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Return the larger of the worst fall in cosine and half the share of nearest neighbours that are lost."""
        all_cosines = []
        vectors = []
        for expected, actual in pairs:
            # For two unit vectors this is their cosine. Unlike the dot product, it is 1 if both are zero.
            all_cosines.append([1 - np.square(expected[path] - actual[path]).sum() / 2 for path in self._paths])
            vectors.append((expected[self._paths[0]], actual[self._paths[0]]))
        cosines = np.nan_to_num(all_cosines, nan=-1)
        float_vectors, backend_vectors = map(np.stack, zip(*vectors, strict=True))
        lost = estimates.share(_lost_neighbours(float_vectors, backend_vectors))
        error = estimates.combined(
            max, [estimates.exact(1 - float(cosines.min())), lost.mapped(lambda share: share / 2)]
        )
        text = (
            f"the cosine is {cosines[:, 0].mean():.4f} on average and {cosines.min():.4f} at worst, "
            f"and {1 - lost.value:.1%} keep their nearest neighbour"
        )
        too_few = len({vector.tobytes() for vector in float_vectors}) < _MIN_EMBEDDINGS
        weakness = f"Nearest neighbours need {_MIN_EMBEDDINGS} different embeddings to judge." if too_few else None
        return Disagreement(error, len(vectors), text, weakness=weakness)

    def allowance_text(self, error_budget: float) -> str:
        return f"a fall to {1 - error_budget:.3g} and {max(1 - 2 * error_budget, 0):.0%}"

    def other_outputs(self) -> list[str]:
        return [path for path in self.reference.paths[0] if path not in self._paths]

    @classmethod
    def match_single_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        truth = {name: label.casefold() for name, label in labels.truth.items()}
        return MatchedLabels(replace(model.dataset, truth=truth))

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        if reader is None:
            return super().saved_answer(workload, reader)
        mask = "texts.mask_of(inputs)" if reader.pads else None
        main = f"outputs.get({texts.POOLER_OUTPUT!a}, results[0])" if workload.pooling == texts.POOLER else "results[0]"
        return SavedAnswer(
            f"vectors = texts.embeddings(np.asarray({main}), {mask}, {workload.pooling!a}, {workload.normalize})\n"
            'return {"embedding": vectors[0].tolist()}',
            modules=["harness.data.texts"],
        )
