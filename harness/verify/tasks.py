"""What each task makes of a model's outputs, and how far those predictions may differ from the float model's.

For a new task, add a `Task` to `_TASKS`, its name to `core.model_spec.TASKS`, and its output's form to `task_choice`.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import bdtrc, log_softmax

from harness.core.job import Job
from harness.core.model_spec import GENERATE
from harness.core.workload import Workload
from harness.models.restoring import dense, fresh_workload, layout_file, read_layout
from harness.verify import accuracy, arrays, boxes, detections, end_to_end, task_choice
from harness.verify.comparators import Outputs
from harness.verify.reference.stored import Reference
from harness.verify.tensors import Array

Predictions = Sequence[Any]


class Disagreement(NamedTuple):
    """`share` is held to the budget, and `text` says what it is. `box_faults` is for a detector."""

    share: float
    compared: int
    text: str
    box_faults: Counter[str] | None = None
    doubt: str | None = None  # why this much agreement may be chance


def _first(outputs: Outputs) -> Array:
    return next(iter(outputs.values()))


class Task(ABC):
    noun: str  # what a row's note calls the predictions
    budget = 0.05
    on_all_data = True  # False if it is judged on the reference's inputs alone

    def __init__(self, job: Job, reference: Reference) -> None:
        self.job, self.reference = job, reference

    @cached_property
    def workload(self) -> Workload:
        return fresh_workload(dense(self.job).in_fp32())

    @abstractmethod
    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """One prediction for each example of a backend's call on these tensors."""

    def predict_dense(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The same from eager's outputs, which never have NMS inside."""
        return self.predict(outputs, tensors)

    @abstractmethod
    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement: ...

    def allowed(self, budget: float) -> str:
        """The budget, in the terms of `Disagreement.text`."""
        return f"{budget:.1%}"

    def weakness(self, wanted: Predictions) -> str | None:
        """Why neither agreeing nor disagreeing with these predictions of the float model would prove anything."""
        return None

    def other_outputs(self) -> list[str]:
        """The paths of those that no prediction depends on."""
        return self.reference.paths[0][1:]


class Classification(Task):
    noun = "top-1 answers"
    _SIGNIFICANCE = 0.05

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [int(label) for label in _first(outputs).argmax(axis=1)]

    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement:
        """Agreement must beat the share of the commonest answer, by a one-sided binomial test."""
        count, same = len(wanted), sum(one == other for one, other in zip(wanted, got, strict=True))
        share, commonest = (count - same) / count, max(Counter(wanted).values())
        doubt = None
        if commonest == count:
            doubt = (
                "The float model names one class for every input, so agreement proves nothing; give --images or --data."
            )
        elif bdtrc(same - 1, count, commonest / count) > self._SIGNIFICANCE:
            doubt = (
                f"It agrees with the float model on {same:,} of {count:,} answers, which may be chance, since one "
                f"constant answer would agree on {commonest:,}; give more examples, of more classes."
            )
        return Disagreement(share, count, f"{share:.1%} differ", doubt=doubt)


class Generation(Classification):
    """A prediction is one step's distribution over the next token, as logarithms."""

    noun, budget, on_all_data = "next tokens", 0.10, False
    _NATS = 0.5  # the divergence that is allowed, for each unit of the budget

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        logits = _first(outputs)
        return list(log_softmax(logits.reshape(-1, logits.shape[-1]), axis=1))

    @np.errstate(invalid="ignore")
    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement:
        tokens = super().disagreement(*([int(step.argmax()) for step in side] for side in (wanted, got)))
        steps = zip(wanted, got, strict=True)
        divergences = [(np.exp(theirs) * (theirs - ours)).sum(where=theirs > -np.inf) for theirs, ours in steps]
        divergence = float(np.nan_to_num(np.mean(divergences), nan=np.inf, posinf=np.inf))
        text = f"{tokens.text}, and the KL divergence is {divergence:z.4f} nats on average"
        return tokens._replace(share=max(tokens.share, divergence / self._NATS), text=text)

    def allowed(self, budget: float) -> str:
        return f"{budget:.1%}, with {self._NATS * budget:.3g} nats,"


class Detection(Task):
    noun, budget = "boxes", 0.10

    @cached_property
    def _detect(self) -> detections.Detector:
        return detections.Detector(self.job)

    @cached_property
    def _detect_dense(self) -> end_to_end.ReferenceDetector:
        return end_to_end.ReferenceDetector(self.job)

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self._detect(outputs)

    def predict_dense(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return self._detect_dense(outputs)

    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement:
        faults = Counter(fault.kind for pair in zip(wanted, got, strict=True) for fault in boxes.drift(*pair).faults)
        compared, found = (sum(len(one["scores"]) for one in side) for side in (wanted, got))
        share = (faults["missing"] + faults["extra"]) / max(compared + found, 1)
        return Disagreement(share, compared, f"{share:.1%} differ", faults)

    def weakness(self, wanted: Predictions) -> str | None:
        if any(len(one["scores"]) for one in wanted):
            return None
        return "The float model detects nothing, and empty lists prove nothing; lower --score, or give --images."

    def _matters(self, values: Outputs, path: str) -> bool:
        detect = self._detect_dense
        try:
            pictures = zip(detect(values), detect(dict(values) | {path: -1 - values[path]}), strict=True)
        except detections.POSTPROCESS_ERRORS:
            return True
        return not all(np.array_equal(before[key], after[key]) for before, after in pictures for key in before)

    def other_outputs(self) -> list[str]:
        """Those that can be changed without changing any box."""
        if self.job.spec.end_to_end:
            return []
        paths = self.reference.paths[0]
        for index in range(len(self.reference.descriptions)):
            values = {path: wanted.values for path, wanted in self.reference.answer(index).items()}
            paths = [path for path in paths if not self._matters(values, path)]
        return paths


class Embedding(Task):
    """Cosines alone would pass a constant answer from a model whose embeddings are all alike, so neighbours count too.

    Every output that has the form of an embedding is held to the cosine, and the first also to its neighbours.
    """

    noun = "embeddings"
    _FEWEST = 4
    _NEAR = 0.25  # a neighbour is as good as the nearest if it is within this much of the range of similarities

    @cached_property
    def _paths(self) -> list[str]:
        answer = self.reference.answer(0)
        count = len(next(iter(answer.values())).values)
        forms = {path: one.values for path, one in answer.items() if not one.exact}
        return [path for path, one in forms.items() if one.ndim in (2, 3) and len(one) == count and one.shape[-1] > 1]

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        vectors = {path: accuracy.embed(self.workload, outputs[path], tensors) for path in self._paths}
        return [dict(zip(vectors, row, strict=True)) for row in zip(*vectors.values(), strict=True)]

    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement:
        sides = [[np.stack([one[path] for one in side]) for side in (wanted, got)] for path in self._paths]
        # For vectors of unit length this is their cosine, and it is 1 if both are zero.
        cosines = np.nan_to_num([1 - np.square(theirs - ours).sum(1) / 2 for theirs, ours in sides], nan=-1)
        theirs, ours = sides[0]
        others = np.ma.masked_array(theirs @ theirs.T, np.eye(len(theirs), dtype=bool))
        chosen = others[np.arange(len(theirs)), accuracy.nearest_neighbours(ours)]
        best, worst = others.max(1), others.min(1)
        missed = float(np.ma.filled(chosen < best - self._NEAR * (best - worst), False).mean())
        text = (
            f"the cosine is {cosines[0].mean():.4f} on average and {cosines.min():.4f} at worst, "
            f"and {1 - missed:.1%} keep their nearest neighbour"
        )
        return Disagreement(max(1 - float(cosines.min()), missed / 2), len(wanted), text)

    def allowed(self, budget: float) -> str:
        return f"a fall to {1 - budget:.3g} and {max(1 - 2 * budget, 0):.0%}"

    def weakness(self, wanted: Predictions) -> str | None:
        if len({one[self._paths[0]].tobytes() for one in wanted}) >= self._FEWEST:
            return None
        return f"Nearest neighbours need {self._FEWEST} different embeddings to judge; give twice as many examples."

    def other_outputs(self) -> list[str]:
        return [path for path in self.reference.paths[0] if path not in self._paths]


class Segmentation(Task):
    noun = "masks"
    _RARE = 0.001  # of all pixels; the IoU of a class with fewer is chance

    @cached_property
    def _threshold(self) -> float:
        """For one channel, which holds either probabilities or logits."""
        values = next(iter(self.reference.answer(0).values())).values
        return 0.5 if values.min() >= 0 and values.max() <= 1 else 0.0

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        scores = _first(outputs)
        masks = scores.argmax(1) if scores.ndim == 4 and scores.shape[1] > 1 else scores > self._threshold
        return list(masks.astype(np.int16))

    def _areas(self, masks: Sequence[Array]) -> Counter[int]:
        areas: Counter[int] = Counter()
        for mask in masks:
            areas.update(dict(enumerate(np.bincount(mask.ravel()).tolist())))
        return areas

    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement:
        theirs, ours = self._areas(wanted), self._areas(got)
        both = self._areas([one[one == other] for one, other in zip(wanted, got, strict=True)])
        unions = {label: area - both[label] for label, area in (theirs + ours).items()}
        overlaps = [both[label] / union for label, union in unions.items() if union >= self._RARE * theirs.total()]
        mean = float(np.mean(overlaps))
        return Disagreement(1 - mean, len(wanted), f"the mean IoU over {len(overlaps)} classes is {mean:.3f}")

    def allowed(self, budget: float) -> str:
        return f"a fall to {1 - budget:.3g}"

    def weakness(self, wanted: Predictions) -> str | None:
        areas = self._areas(wanted)
        if sum(area >= self._RARE * areas.total() for area in areas.values()) > 1:
            return None
        return "The float model's masks hold only one class, so agreement proves nothing; give inputs with objects."


class Regression(Task):
    noun = "answers"

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [np.atleast_1d(row).astype(np.float32) for row in _first(outputs)]

    @np.errstate(all="ignore")
    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement:
        """A short row holds separate quantities, each of which is judged on its own scale."""
        theirs, ours = (np.stack(side).reshape(len(side), -1).astype(np.float64) for side in (wanted, got))
        errors, spreads = np.square(ours - theirs).mean(0), theirs.var(0)
        varying = spreads > 0
        if theirs.shape[1] > 64 or not varying.any():
            ratio = errors.mean() / spreads.mean()
        else:
            ratio = (errors / np.where(varying, spreads, spreads.mean())).max()
        share = float(np.sqrt(np.nan_to_num(ratio, nan=1.0, posinf=1.0)))
        return Disagreement(share, len(wanted), f"the RMS error is {share:.1%} of their standard deviation")

    def weakness(self, wanted: Predictions) -> str | None:
        if len({one.tobytes() for one in wanted}) > 1:
            return None
        return "The float model gives one answer for every input, so agreement proves nothing; give more examples."


class OwnMetric(Task):
    """The user's function may be a distance or a score, so what counts is its change from that of equal outputs."""

    noun = "outputs"

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        return [dict(outputs)]

    def disagreement(self, wanted: Predictions, got: Predictions) -> Disagreement:
        metric, layout = task_choice.own_metric(self.job.spec, self.workload), read_layout(layout_file(self.job))
        assert metric is not None

        def values(others: Predictions) -> Array:
            pairs = zip(wanted, others, strict=True)
            return np.array([float(metric(*(arrays.into_layout(layout, one) for one in pair))) for pair in pairs])

        equal, found = values(wanted), values(got)
        share = float(np.nan_to_num(np.abs(found - equal).mean(), nan=np.inf, posinf=np.inf))
        text = f"your metric is {found.mean():.4g}, and {equal.mean():.4g} for equal outputs"
        return Disagreement(share, len(wanted), text)

    def allowed(self, budget: float) -> str:
        return f"a difference of {budget:.3g}"

    def other_outputs(self) -> list[str]:
        return []


_TASKS: dict[str, type[Task]] = {
    "classification": Classification,
    "detection": Detection,
    "embedding": Embedding,
    "segmentation": Segmentation,
    "regression": Regression,
    GENERATE: Generation,
    task_choice.OWN_METRIC: OwnMetric,
}


def of(job: Job, reference: Reference) -> Task:
    return _TASKS[str(job.program.task)](job, reference)
