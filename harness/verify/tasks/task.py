"""The base class of the tasks, and the records that its methods exchange."""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.data import texts
from harness.data.labels import Labels
from harness.models import inputs
from harness.models.dataset import Dataset, Loader
from harness.models.readers.reader import Reader
from harness.models.restoring import configure_torch, fresh_workload
from harness.verify import arrays
from harness.verify.estimates import Estimate
from harness.verify.judge import Outputs
from harness.verify.reference.reference_calls import run_model
from harness.verify.reference.stored import Reference
from harness.verify.tasks.scorer import Scorer
from harness.verify.tensors import Array

Pairs = Iterable[tuple[Any, Any]]  # the float model's and a backend's prediction for each example
ByClass = Mapping[
    int, Sequence[tuple[float, float]]
]  # each class's faulty and total units, in each example that has it
RunModel = Callable[[list[torch.Tensor]], Outputs]


class Disagreement(NamedTuple):
    """How far a backend's predictions are from the float model's."""

    error: Estimate  # the figure that is compared with the error budget
    compared: int  # the number of predictions
    text: str  # `error` in words, for the row's note
    by_class: ByClass | None = None
    box_faults: Counter[str] | None = None  # for a detector, the number of boxes with each fault
    doubt: str | None = None  # why this much agreement may be chance
    weakness: str | None = None  # why neither agreeing nor disagreeing with the float model would prove anything


@dataclass(frozen=True, kw_only=True)
class ModelWithExamples:
    """A model that is being loaded, with its `output` on the first batch of the user's examples."""

    job: Job
    workload: Workload
    output: Any
    dataset: Dataset
    loader: Loader


class MatchedLabels(NamedTuple):
    """The user's labels, in the model's own terms."""

    dataset: Dataset  # with the labels filled in
    rule: str | None = None  # how the labels were matched to the model's classes
    remark: str | None = None  # a sentence for the run's page on how accuracy is scored


@dataclass(frozen=True)
class SavedAnswer:
    """The end of `predict` in a saved folder's run.py, which turns `results` into what the script prints.

    The `code` may use `inputs`, `results`, `labelled(label)`, the reader's variables, each of the `steps` by its name,
    and copies of our `modules`. With `needs_output` it may also use `output`, the results in the model's own nesting.
    With `runs_model` it is the whole of `predict`. `summary` is code that replaces `lines`, the answers to be printed.
    """

    code: str
    steps: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    modules: Sequence[str] = ()
    needs_output: bool = False
    runs_model: bool = False
    summary: str = ""


def first_output(outputs: Outputs) -> Array:
    return next(iter(outputs.values()))


def mask_in(workload: Workload, tensors: Sequence[torch.Tensor]) -> Array | None:
    """Return the one of these input tensors that marks the padding, or None if there is none."""
    return texts.mask_of(dict(zip(inputs.input_names(workload), map(arrays.to_array, tensors), strict=True)))


def as_number(label: str) -> float | None:
    """Return the label as a finite number, or None if the label is any other text."""
    with suppress(ValueError):
        return number if math.isfinite(number := float(label)) else None
    return None


def numbers_in(labels: Labels) -> dict[str, float]:
    """Return each example's label as a number, or raise `BadInput` if one is any other text."""
    if text := next((label for label in labels.truth.values() if as_number(label) is None), None):
        raise BadInput(f"the label {text!r} in {labels.file} is not a number; write it with a point, as in 1.5")
    return {name: float(label) for name, label in labels.truth.items()}


def _plain_label(label: str) -> str:
    """Return the label without a decimal point if it is a whole number, since a spreadsheet may save class 1 as 1.0."""
    number = as_number(label)
    return str(int(number)) if number is not None and number.is_integer() else label


class Task(ABC):
    """Defines which predictions a model's outputs stand for, and how those predictions are compared and scored.

    The class methods need no reference: they check the model's output, match and score labels, and write the end of the
    saved script. An instance compares a backend's predictions with the float model's.
    """

    noun: str  # what a row's note calls the predictions
    output_ranks: Sequence[int]  # the numbers of axes that the first output may have
    output_form: str  # how an error message describes that output
    error_budget = 0.05  # the largest `Disagreement.error` that passes
    class_noun = ""  # what a row's reason calls the units of `Disagreement.by_class`
    # If a class of at least this many units is wholly lost, the row is not ok, however few examples have the class.
    min_class_units = math.inf
    scorer_class: type[Scorer] | None = None  # for a task that can score labels
    labels_decide_int8 = False  # If this is True and there are labels, int8 is judged by its fall in accuracy.
    label_roles: Sequence[str] = ("label",)  # the keys of `tables.COLUMNS` that may hold the labels, from the best on
    takes_pairs: bool | None = None  # whether texts must come in pairs or must not, or None if either will do

    def __init__(self, job: Job, reference: Reference) -> None:
        self.job = job
        self.reference = reference

    @cached_property
    def workload(self) -> Workload:
        """Return the float model's workload."""
        workload = fresh_workload(self.job.in_fp32())
        configure_torch(self.job.settings)  # Loading the fp32 copy turned TF32 off, and the job may need it.
        return workload

    # The model's output

    @classmethod
    def accepts(cls, tensor: torch.Tensor) -> bool:
        """Return whether this tensor can be the first output of a model with this task."""
        return tensor.ndim in cls.output_ranks and tensor.is_floating_point()

    @classmethod
    def check_output(cls, job: Job, workload: Workload, output: Any, batch: int | None) -> None:
        """Raise `BadInput` unless the model's output on its example suits this task."""
        first = next(iter(trees.tensors(output)), torch.empty(()))
        if not cls.accepts(first) or batch not in (None, len(first)):
            described = f"{str(first.dtype).removeprefix('torch.')}{list(first.shape)}"
            raise BadInput(
                f"for the task {job.program.task}, its first output must be {cls.output_form}, and it is {described}"
            )

    @classmethod
    def check_examples(cls, job: Job) -> None:
        """Raise `BadInput` if the user gave single texts for a task that takes pairs, or the reverse."""
        modality = Dataset.read(job).source.modality if job.program.has_dataset else None
        if (modality, cls.takes_pairs) == ("texts", True):
            raise BadInput(
                f"the task {job.program.task} takes pairs of texts, and {job.spec.data_path} holds single texts; "
                "give a table with the columns 'query' and 'passage', or 'question' and 'context'"
            )
        if (modality, cls.takes_pairs) == ("pairs", False):
            raise BadInput(
                f"the task {job.program.task} takes one text at a time, and {job.spec.data_path} holds pairs; "
                "give a file with a single column of texts"
            )

    @classmethod
    def outputs_read(cls, job: Job, workload: Workload, output: Any) -> list[str]:
        """Return the paths of the outputs that this task reads. The others are dropped, unless the user names them."""
        return [path for path, value in trees.results(output).items() if isinstance(value, torch.Tensor)][:1]

    # Agreement with the float model

    @abstractmethod
    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Return one prediction for each example, from a backend's outputs on these input tensors."""

    def predict_for_reference(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Return the predictions from the outputs of the user's module, whose form may differ from a backend's."""
        return self.predict(outputs, tensors)

    def predict_in_eager(self, eager: Workload, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Return the predictions of the user's module at the job's precision."""
        return self.predict_for_reference(run_model(self.job, eager, tensors), tensors)

    @classmethod
    def own_outputs(cls, workload: Workload, run: RunModel, tensors: list[torch.Tensor], outputs: Outputs) -> Outputs:
        """Return the outputs that a backend gives in real use, if its `outputs` rest on `complete_inputs`."""
        return outputs

    def complete_inputs(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        """Return a batch of the user's examples, with any inputs that the float model itself must compute."""
        return tensors

    def stored_form(self, prediction: Any, name: str | None) -> Any:
        """Return what `disagreement` needs of the float model's prediction. A generated example has no `name`."""
        return prediction

    @abstractmethod
    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        """Measure how far a backend's predictions are from the float model's.

        The pairs are computed as they are read, and can be read once. Keep only a few numbers for each.
        """

    def allowance_text(self, error_budget: float) -> str:
        """Describe the error budget in the terms of `Disagreement.text`."""
        return f"{error_budget:.1%}"

    def other_outputs(self) -> list[str]:
        """Return the paths of the outputs that no prediction depends on. Such outputs are compared by value."""
        return self.reference.paths[0][1:]

    # Labels

    @classmethod
    def match_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        """Translate the user's labels into the model's terms, or raise `BadInput` if they do not suit this task."""
        if labels.boxes:
            raise BadInput(
                f"{labels.file} holds boxes, but this model is not a detector; a classifier takes a folder per class"
            )
        if labels.noun == "label":
            labels = replace(labels, truth={name: _plain_label(label) for name, label in labels.truth.items()})
        return cls.match_single_labels(labels, model)

    @classmethod
    def match_single_labels(cls, labels: Labels, model: ModelWithExamples) -> MatchedLabels:
        """Translate labels that give one text for each example. A task that can score such labels overrides this."""
        content = "a folder per class" if labels.noun == "folder" else "a label for each example"
        raise BadInput(
            f"{labels.file} has {content}, but this model is not a classifier; a detector takes COCO's JSON, "
            "and other models need a --task that takes labels: embedding, regression, ranking or speech"
        )

    @classmethod
    def scorer_of(cls, job: Job, workload: Workload, truth: Mapping[str, Any]) -> Scorer | None:
        """Return a scorer for the labels in `truth`, or None if this task scores no labels."""
        return cls.scorer_class(job, workload, truth) if cls.scorer_class else None

    @classmethod
    def scorer(cls, job: Job, workload: Workload) -> Scorer | None:
        """Return a new scorer for the examples that the job evaluates, or None if none of them has a label."""
        if not job.spec.labels:
            return None
        data = Dataset.read(job)
        labelled = data.truth or {}
        truth = {name: labelled[name] for name in data.judged_by(job) if name in labelled}
        return cls.scorer_of(job, workload, truth) if truth else None

    # The saved folder

    @classmethod
    def saved_answer(cls, workload: Workload, reader: type[Reader] | None) -> SavedAnswer:
        """Return the code that builds what run.py prints. `reader` is None if the script takes files of tensors."""
        return SavedAnswer('return {"shapes": [list(result.shape) for result in results]}')
