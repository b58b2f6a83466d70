"""Which task a model has: the one that the user named, if its output fits that, or else the one that it shows."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from harness.core import user_code
from harness.core.errors import BadInput, did_you_mean
from harness.core.model_spec import GENERATE, TASKS, ModelSpec
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models import script

OWN_METRIC = "own metric"
# The numbers of axes that the first output may have, and how an error describes it.
_FORMS = {
    "classification": ((2,), "scores of (examples, classes)"),
    "embedding": ((2, 3), "floats of (examples, features) or (examples, tokens, features)"),
    "segmentation": ((3, 4), "scores of (examples, classes, height, width), or of (examples, height, width)"),
    GENERATE: ((3,), "logits of (examples, tokens, vocabulary)"),
    "regression": (range(1, 9), "floats with the examples along their first axis"),
}


def class_scores(output: Any) -> torch.Tensor | None:
    """The output's first tensor, if that holds floats of shape (examples, classes)."""
    first = next(iter(trees.tensors(output)), None)
    return first if first is not None and first.ndim == 2 and first.shape[1] > 1 and first.is_floating_point() else None


def own_metric(spec: ModelSpec, workload: Workload) -> Callable[[Any, Any], Any] | None:
    if spec.task is None:
        return workload.task if callable(workload.task) else None
    if spec.task in TASKS:
        return None
    function: Callable[[Any, Any], Any] = user_code.import_file(Path(spec.task), "metric").metric
    return function


def _require_metric(spec: ModelSpec, workload: Workload, output: Any) -> None:
    try:
        metric = own_metric(spec, workload)
        value = float(metric(output, output)) if metric else math.nan
    except Exception as error:
        raise BadInput(f"its metric, given the model's output twice, raised {script.blamed(error)}") from error
    if not math.isfinite(value):
        raise BadInput(f"its metric is {value} for two equal outputs, and must be a finite number")


def _require_form(task: str, output: Any, batch: int | None) -> None:
    ranks, wanted = _FORMS[task]
    first = next(iter(trees.tensors(output)), torch.empty(()))
    fits = first.ndim in ranks and first.is_floating_point() and batch in (None, len(first))
    if not fits or (task == "classification" and class_scores(output) is None):
        kind = str(first.dtype).removeprefix("torch.")
        raise BadInput(f"for the task {task}, its first output must be {wanted}, and it is {kind}{list(first.shape)}")


def choose(spec: ModelSpec, workload: Workload, output: Any, detector: bool, batch: int | None) -> str | None:
    """Unless one is named, a model with labels, or with a name for each score of its first output, is a classifier."""
    named = spec.task or workload.task
    if callable(named) or (spec.task and spec.task not in TASKS):
        _require_metric(spec, workload, output)
        return OWN_METRIC
    if named is None:
        if detector:
            return "detection"
        scores = class_scores(output)
        is_classifier = scores is not None and (spec.labels or scores.shape[1] == len(workload.names or ()))
        return "classification" if is_classifier else None
    if named not in TASKS:
        hint = did_you_mean(str(named), TASKS) or f"give one of {', '.join(TASKS)}, or a function"
        raise BadInput(f"its Workload has the unknown task {named!r}: {hint}")
    if named != "detection":
        _require_form(named, output, batch)
    elif not detector:
        raise BadInput("for the task detection it must give boxes; return a Workload with a postprocess from a FILE.py")
    return str(named)
