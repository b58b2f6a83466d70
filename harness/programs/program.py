"""`Program`, which has a method for each step that differs between kinds of workload, and implements a forward pass."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch

from harness.backends.export import files
from harness.core.backend import Backend, Runnable, Settings
from harness.core.errors import BadInput, first_few
from harness.core.job import Fp32Tail, Job, OutputInfo
from harness.core.notes import Note
from harness.core.protocol import Build, BuildReference, Export, LocatedFault, LocateFault
from harness.core.recipes import ExportReport
from harness.core.workload import Workload
from harness.deploy import packing
from harness.deploy.bundle import Bundle
from harness.deploy.packer import Packer
from harness.models import loading, mixed_precision, script
from harness.models.load_context import LoadContext
from harness.models.restoring import configure_torch, fresh_workload, read_layout
from harness.programs import exporting, registry
from harness.verify import comparators, task_metrics
from harness.verify.comparators import Comparator
from harness.verify.further import choosing
from harness.verify.reference import build_reference
from harness.verify.reference.input_set import InputSet
from harness.verify.reference.reference_calls import ModelPair
from harness.verify.reference.stored import Reference
from harness.verify.task_metrics import TaskComparator
from harness.verify.tasks import choice
from harness.verify.tasks.task import Task

SavedModel = Callable[[Mapping[str, torch.Tensor]], Mapping[str, Any]]


class PrecisionTrial(NamedTuple):
    """The result of trying a model at the precision that was asked for."""

    fp32_tail: Fp32Tail | None = None  # set if the module is to be cast to a half precision
    refusal: Note | None = None  # why the model cannot run at that precision


class Program:
    """A job's model as one kind of workload. A subclass overrides only the steps in which its kind differs.

    The methods follow the stages of a run. Each stage has its own worker, so a program keeps no state between them.
    """

    model_pair: type[ModelPair] = ModelPair  # computes the right answer for an input
    input_set: type[InputSet] = InputSet  # chooses the inputs to verify on
    comparators: Mapping[str, type[Comparator]] = {
        comparators.BY_VALUES: Comparator,
        comparators.BY_TASK: TaskComparator,
    }

    def __init__(self, job: Job) -> None:
        self.job = job
        self.runnable: Runnable | None = None  # set in a worker that has loaded a backend

    @property
    def tasks(self) -> Mapping[str, str]:
        """Return the class of each task by its name. This kind's own class for a task replaces the usual one."""
        return {**registry.TASKS, **registry.named(self.job.program.kind).tasks}

    @property
    def task(self) -> type[Task]:
        return choice.class_of(self.job.program.task, self.tasks)

    # Load

    @classmethod
    def read(cls, context: LoadContext) -> Workload:
        """Return the model and its example as the user's file or library gives them."""
        return loading.read(context)

    @classmethod
    def adapt(cls, workload: Workload, context: LoadContext) -> Workload:
        """Return the workload that is to be verified, with its example at the sizes that were asked for."""
        model_kind = registry.for_model(context.spec, workload.task)
        for kind in registry.KINDS:
            for axis, error in kind.own_axes.items():
                if kind is not model_kind and axis in context.spec.dims:
                    raise BadInput(error)
        return loading.with_sizes(workload, context)

    def complete_example(self, workload: Workload) -> Workload:
        """Fill in any inputs that the model itself must compute. This is the last change before the snapshot."""
        return workload

    def example_failure(self, workload: Workload, error: Exception) -> str:
        """Return the message for a model that raised this error on its example."""
        return f"it cannot run its example inputs: {script.describe_error(error)}"

    def choose_task(self, workload: Workload, output: Any, batch: int | None) -> str | None:
        """Return the name of the model's task, given its `output` on the example."""
        return choice.choose(self.job, workload, output, batch, self.tasks)

    def finish_loading(self, workload: Workload, context: LoadContext) -> dict[str, Any]:
        """Check the model after it has run its example, and return any further values that its builds depend on."""
        return {}

    def own_precision(self, workload: Workload) -> str:
        """Return the precision in which the model computes as it was given."""
        return "fp32"

    def try_precision(self, own_precision: str, fp32_weights: list[str]) -> PrecisionTrial:
        """Run the example at the job's precision. The weights that `fp32_weights` names are not cast."""
        precision = self.job.settings.precision
        if precision not in mixed_precision.PRECISIONS:
            return PrecisionTrial()
        try:
            tail = mixed_precision.tail_of(fresh_workload(self.job.in_fp32()))
            tail = replace(tail, weights=tail.weights + fp32_weights)
            if self.job.settings.mix.keep_float or self.job.tuning:
                tail = replace(tail, products=mixed_precision.products_of(fresh_workload(self.job.in_fp32())))
            workload = fresh_workload(self.job.with_facts(fp32_tail=tail))
            workload.module(*workload.inputs, **workload.kwargs)
        except Exception as error:
            refusal = f"The model itself cannot run in {precision}"
            return PrecisionTrial(refusal=Note(f"{refusal}: {script.describe_error(error)}", redacted=f"{refusal}."))
        return PrecisionTrial(fp32_tail=tail)

    # Export and build

    def workload(self) -> Workload:
        """Return a new copy of the workload as backends get it. The reference is computed from the stored workload."""
        return fresh_workload(self.job)

    def float_workload(self) -> Workload:
        """Return what `workload` returns, but in fp32."""
        workload = type(self)(self.job.in_fp32()).workload()
        configure_torch(self.job.settings)  # Loading the fp32 copy turned TF32 off, and the job may need it.
        return workload

    def layout(self) -> Any:
        """Return the nesting of the output of the module that `workload` returns."""
        return read_layout(self.job.layout_file)

    def outputs(self) -> list[OutputInfo]:
        """Describe the outputs of the module that `workload` returns, with any that were dropped from it."""
        return self.job.program.outputs

    def wrappers_in_export(self, wrappers: list[str]) -> list[str]:
        """Return the attribute names that precede the user's module paths in the export, given those in `workload`."""
        return [files.INNER, *wrappers]

    def calibration_calls(self, workload: Workload) -> Iterator[Sequence[torch.Tensor]]:
        """Yield the input tensors of each call that calibrates int8."""
        return task_metrics.calibration(self.job, workload)

    def export(self, workload: Workload, request: Export) -> ExportReport | None:
        """Write the export into the request's folder, and return which of the exporter's recipes made it."""
        return exporting.write(workload, self.job.settings, request, lambda: self.calibration_calls(workload))

    @classmethod
    def wrap(cls, backend: Backend, job: Job | None = None) -> Backend:
        """Return a backend that builds and loads this kind of workload by calling `backend`. `save` has no job."""
        return backend

    def build(
        self, backend: Backend, source: Any, settings: Settings, request: Build, heartbeat: Callable[[], None]
    ) -> None:
        """Build into the request's folder. A build of many steps calls `heartbeat` to restart the time-out."""
        self.wrap(backend).build(source, settings, request.folder)

    # Verify and time

    def choose_comparator(self, reference: Reference, tolerance: float | None) -> str:
        """Return the key in `comparators` of the rule by which a backend's outputs are judged."""
        return comparators.choose(self.job, reference, tolerance)

    def comparator(self, reference: Reference) -> Comparator:
        return self.comparators[reference.comparator](self.job, reference, self.task)

    def build_reference(self, request: BuildReference) -> None:
        """Store the test inputs, their right answers, and whatever the comparator computes in advance."""
        reference, input_set = build_reference.compute(
            self.job, request.folder, request.inputs, request.tolerance, self.model_pair, self.input_set
        )
        reference = replace(reference, comparator=self.choose_comparator(reference, request.tolerance))
        if rejected := choosing.store(self.job, reference, input_set, self.float_workload(), request.tolerance):
            text = f"The model itself raises an error on {len(rejected):,} of your examples, which are left out"
            reference.notes.append(Note(f"{text}: {first_few(rejected)}.", redacted=f"{text}."))
        del input_set  # This frees the float64 copy of the model.
        self.comparator(reference).prepare(request.tolerance, request.int8_budget)
        reference.write()

    def phases_ns(self, calls: int) -> list[list[int]]:
        """If a call has several phases, return the durations of all but the last, for each of the latest `calls`."""
        return []

    def locate_fault(self, request: LocateFault) -> LocatedFault:
        """Search for the module behind a wrong row, if this kind `locates_faults`."""
        raise NotImplementedError

    # Save

    def pack(self, packer: Packer) -> Bundle:
        """Write the files of a saved folder that do not depend on the backend, and return their index."""
        workload = self.workload()
        bundle = packing.write_bundle(self.job, packer, workload, self.layout(), self.task)
        return replace(bundle, module_refusal=self.pack_module(packer, workload))

    def pack_module(self, packer: Packer, workload: Workload) -> str | None:
        """Pickle the module for the backends that load it. Return why that is impossible, or None."""
        return packer.write_module(workload)

    @classmethod
    def load_saved(cls, runtime: ModuleType, folder: Path, bundle: Path) -> SavedModel:
        """Load a saved folder with its own `runtime` module, as a function whose outputs the reference can judge."""
        model: SavedModel = runtime.load(folder)
        return model
