"""The list of the kinds of workload. The parent process uses it too, so it imports no torch."""

import pkgutil
from dataclasses import replace
from typing import TYPE_CHECKING

from harness.core.job import FORWARD, Job
from harness.core.model_spec import ModelSpec
from harness.programs import end_to_end, generation, onnx_file, partial, training
from harness.programs.kind import Kind
from harness.verify import tasks

if TYPE_CHECKING:
    from harness.programs.program import Program

# A model's kind is the first in this list that applies to the model.
KINDS = (
    onnx_file.KIND,
    training.KIND,
    end_to_end.KIND,
    generation.KIND,
    partial.KIND,
    Kind(name=FORWARD, program="harness.programs.program:Program", applies=lambda spec: True),
)
# The class of every task that the user can name, as "module:name".
TASKS = tasks.TASKS | {name: task for kind in KINDS for name, task in kind.tasks.items()} | tasks.TASKS


def named(name: str) -> Kind:
    return next(kind for kind in KINDS if kind.name == name)


def for_model(spec: ModelSpec, own_task: object = None) -> Kind:
    """Return a model's kind. `own_task` is the task of its `Workload`, which is known once the model is read.

    The user's task decides, unless the kind of the model's own task has a class for it.
    """
    if isinstance(own_task, str):
        own_kind = for_model(replace(spec, task=own_task))
        if spec.task is None or spec.task in own_kind.tasks:
            return own_kind
    return next(kind for kind in KINDS if kind.applies(spec))


def complete_spec(spec: ModelSpec) -> ModelSpec:
    """Let every kind fill in its defaults, and refuse the options that conflict with it."""
    for kind in KINDS:
        spec = kind.complete_spec(spec)
    return spec


def program_class(kind: Kind) -> type["Program"]:
    """Import and return a kind's subclass of `Program`. Only a worker may call this."""
    program: type[Program] = pkgutil.resolve_name(kind.program)
    return program


def program_of(job: Job) -> "Program":
    """Return the program of a job whose model is loaded. Only a worker may call this."""
    return program_class(named(job.program.kind))(job)
