"""Choose which of a model's outputs count: those that the user names, or else those that the model's task reads."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from harness.core.errors import BadInput, did_you_mean, first_few
from harness.core.job import Job, OutputInfo
from harness.core.model_spec import ALL_OUTPUTS
from harness.core.notes import Note
from harness.core.workload import Workload
from harness.models import outputs as model_outputs
from harness.verify.tasks.detection import Detection
from harness.verify.tasks.task import Task

_MAX_LISTED_OUTPUTS = 40  # the most names that the error for an unknown name lists


def _names_of(output: OutputInfo) -> set[str]:
    """Return the output's name and its path, and the name of each list, dict or record that holds the output."""
    endings = (output.path[step.start() :] for step in re.finditer(r"[\[.]", output.path))
    suffixes = ("_" + re.sub(r"\W+", "_", ending).strip("_") for ending in endings)
    return {output.name, output.path, *map(output.name.removesuffix, suffixes)}


def _paths_named(name: str, outputs: Sequence[OutputInfo]) -> list[str]:
    """Return the paths of the outputs that this name stands for, or raise `BadInput` if there is none."""
    paths = [output.path for output in outputs if output.name == name]
    paths = paths or [output.path for output in outputs if name == ALL_OUTPUTS or name in _names_of(output)]
    if paths:
        return paths
    names = [output.name for output in outputs]
    listed = ", ".join(names[:_MAX_LISTED_OUTPUTS]) + (" and more" if names[_MAX_LISTED_OUTPUTS:] else "")
    hint = did_you_mean(name, names)
    raise BadInput(f"it has no output called {name!r}: its outputs are {listed}" + (f"; {hint}" if hint else ""))


def _counting(outputs: Sequence[OutputInfo], paths: Collection[str]) -> list[OutputInfo]:
    return [replace(output, counts=output.path in paths) for output in outputs]


def _names_asked_for(job: Job, workload: Workload) -> Sequence[str] | None:
    names = job.spec.outputs or workload.outputs
    if names is not None and not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise BadInput(f"the outputs of its Workload must be a list of names, and are {names!r}")
    return names


def by_name(job: Job, workload: Workload, output: Any) -> list[OutputInfo]:
    """Describe the model's outputs. Those count that `--outputs` or the workload names, or all if neither names any."""
    outputs = model_outputs.describe(workload, output)
    names = _names_asked_for(job, workload) or [ALL_OUTPUTS]
    if list(names) == [ALL_OUTPUTS]:
        return outputs
    return _counting(outputs, {path for name in names for path in _paths_named(name, outputs)})


def by_task(job: Job, workload: Workload, output: Any, task: type[Task], shared_with: Path | None) -> list[OutputInfo]:
    """Return the job's outputs, without those that its task never reads, unless the user has named the outputs.

    A job that shares the build of the job in the folder `shared_with` must give the same outputs as that job does.
    """
    outputs = job.program.outputs
    if shared_with:
        dropped = json.loads(replace(job, folder=shared_with).dropped_outputs_file.read_bytes())
        return _counting(outputs, {output.path for output in outputs} - set(dropped))
    if len(outputs) > 1 and job.program.task and not _names_asked_for(job, workload):
        # A detector's boxes are compared whatever its task is.
        tasks: set[type[Task]] = {task, Detection} if job.program.is_detector else {task}
        outputs = _counting(outputs, {path for reader in tasks for path in reader.outputs_read(job, workload, output)})
    job.dropped_outputs_file.write_text(json.dumps(model_outputs.dropped_paths(outputs)))
    return outputs


def notes(job: Job, dropped: Sequence[str]) -> list[Note]:
    """Return a note that names the dropped outputs, if there are any."""
    if not dropped:
        return []
    subject = f"output {dropped[0]} is" if len(dropped) == 1 else f"outputs {first_few(dropped)} are"
    sentence = f"The model's {subject} not built, compared or timed"
    if job.spec.outputs or not job.program.task:
        return [Note(f"{sentence}, as {'--outputs' if job.spec.outputs else 'its Workload'} asks.")]
    them = "it" if len(dropped) == 1 else "them"
    return [Note(f"{sentence}, since nothing reads {them} for this task; --outputs {ALL_OUTPUTS} keeps {them}.")]
