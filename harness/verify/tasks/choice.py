"""Choose a model's task. The user may name the task, and otherwise it is inferred from the model's output."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from harness.core.errors import BadInput, did_you_mean
from harness.core.job import Job
from harness.core.model_spec import SPEECH
from harness.core.workload import Workload
from harness.models.dataset import Dataset
from harness.models.readers.images import Images
from harness.models.readers.pairs import Pairs
from harness.models.readers.reader import Reader
from harness.models.readers.texts import Texts
from harness.verify.tasks import OWN_METRIC
from harness.verify.tasks.classification import Classification, class_scores
from harness.verify.tasks.detection import Detection
from harness.verify.tasks.own_metric import OwnMetric
from harness.verify.tasks.task import Task


def class_of(name: str | None, tasks: Mapping[str, str]) -> type[Task]:
    """Return the class of the task with this name among `tasks`. A model without a task gets the base class."""
    if name is None:
        return Task
    task: type[Task] = OwnMetric if name == OWN_METRIC else pkgutil.resolve_name(tasks[name])
    return task


def choose(job: Job, workload: Workload, output: Any, batch: int | None, tasks: Mapping[str, str]) -> str | None:
    """Return the name of the model's task, and raise `BadInput` if its `output` does not suit a task that was named.

    If no task was named, a detector has the task detection. A model whose first output holds class scores is a
    classifier if the user gave labels, or if the model has a name for each score. Any other model has no task.
    """
    spec = job.spec
    task_name = spec.task or workload.task or (SPEECH if workload.transcribe else None)
    if task_name is None:
        if job.program.is_detector:
            return "detection"
        scores = class_scores(output)
        is_classifier = scores is not None and (spec.labels or scores.shape[1] == len(workload.names or ()))
        return "classification" if is_classifier else None
    if callable(task_name) or spec.metric_file:
        task_name = OWN_METRIC
    elif task_name not in list(tasks):
        hint = did_you_mean(str(task_name), tasks) or f"give one of {', '.join(tasks)}, or a function"
        raise BadInput(f"its Workload has the unknown task {task_name!r}: {hint}")
    job, task = job.with_facts(task=task_name), class_of(task_name, tasks)
    task.check_examples(job)
    task.check_output(job, workload, output, batch)
    return task_name


def saved_reader(job: Job, task: type[Task], reader: type[Reader] | None) -> type[Reader] | None:
    """Return the reader of a saved folder's arguments. Texts come in pairs if the task or the user's examples do."""
    has_pairs = job.program.has_dataset and Dataset.read(job).source.modality == "pairs"
    return Pairs if reader is Texts and (task.takes_pairs or has_pairs) else reader


def for_saved_script(job: Job, task: type[Task], layout: Any, reader: type[Reader] | None) -> type[Task]:
    """Return the task whose answer a saved folder prints.

    A detector prints its boxes whatever it was judged by, and a model without a task prints its best classes if its
    first output looks like class scores.
    """
    if job.program.is_detector and reader is Images:
        return Detection
    return Classification if job.program.task is None and class_scores(layout) is not None else task
