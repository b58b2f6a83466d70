"""The `Program` for a training step."""

from dataclasses import replace
from typing import Any

import torch

from harness.core.backend import Backend
from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.model_spec import TRAIN
from harness.core.notes import Note
from harness.core.protocol import BuildReference, LocatedFault, LocateFault
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.deploy.bundle import Bundle
from harness.deploy.packer import Packer
from harness.models import inputs, script
from harness.models.load_context import LoadContext
from harness.programs.program import PrecisionTrial, Program
from harness.programs.training import KIND, losses
from harness.programs.training import reference as steps
from harness.programs.training.comparator import StepComparator
from harness.programs.training.measures import GRADIENT
from harness.programs.training.step import Step, Stepping
from harness.verify.comparators import BY_VALUES, Comparator
from harness.verify.reference.reference_calls import ModelPair
from harness.verify.reference.stored import Reference
from harness.verify.tasks.task import Task

_PRECISIONS = ("fp32", "tf32", "amp")


class Train(Task):
    """A training step is always judged by its values, so this task only says what the output must be."""

    @classmethod
    def check_output(cls, job: Job, workload: Workload, output: Any, batch: int | None) -> None:
        if not trees.is_float_scalar(output):
            shown = (
                f"has the shape {list(output.shape)}"
                if isinstance(output, torch.Tensor)
                else f"is a {type(output).__name__}"
            )
            raise BadInput(f"its loss must be a single float in a tensor without axes, and it {shown}")


class _LossPair(ModelPair):
    splits_batches = False  # A batch norm in training mode mixes the examples.
    outputs_must_vary = False  # The gradients show a fault that a loss hides.


class Training(Program):
    model_pair = _LossPair

    @classmethod
    def adapt(cls, workload: Workload, context: LoadContext) -> Workload:
        if (spec := context.spec).task != TRAIN:  # The Workload named the task, so the options are not checked yet.
            KIND.complete_spec(replace(spec, task=TRAIN))
        context.saved_as = None  # A model that was published in a half precision trains in fp32.
        return losses.with_loss(super().adapt(workload, context), context)

    def finish_loading(self, workload: Workload, context: LoadContext) -> dict[str, Any]:
        """Take one step, and return whether it draws random numbers."""
        try:
            trainer = steps.Trainer(self.job, workload)
            has_gradients = trainer.run(trainer.step.start, inputs.example_of(workload))[GRADIENT]
        except Exception as error:
            raise BadInput(f"it cannot take a training step: {script.describe_error(error)}") from error
        if not has_gradients or not trainer.step.outputs().requires_grad:
            raise BadInput(
                "its loss has no gradient; return the loss without detaching it, and leave the backward pass and the "
                "optimiser to torchderby, which takes an optimiser from a Workload"
            )
        if trainer.step.has_drawn:
            context.remarks.append(
                "It draws random numbers, as dropout does. Every step draws the same, and Inductor is made to draw "
                "them as eager does (fallback_random), which may cost it some speed."
            )
        return {steps.IS_RANDOM: trainer.step.has_drawn}

    def try_precision(self, own_precision: str, fp32_weights: list[str]) -> PrecisionTrial:
        if (precision := self.job.settings.precision) in _PRECISIONS:
            return super().try_precision(own_precision, fp32_weights)
        return PrecisionTrial(
            refusal=Note(f"A training step keeps its weights in fp32; use amp in place of {precision}.")
        )

    @classmethod
    def wrap(cls, backend: Backend, job: Job | None = None) -> Backend:
        return Stepping(backend)

    def choose_comparator(self, reference: Reference, tolerance: float | None) -> str:
        return BY_VALUES

    def _step(self) -> Step:
        assert isinstance(self.runnable, Step)
        return self.runnable

    def comparator(self, reference: Reference) -> Comparator:
        return StepComparator(self.job, reference, self.task, self._step)

    def build_reference(self, request: BuildReference) -> None:
        super().build_reference(request)
        steps.store(self.job, Reference.read(request.folder), request.tolerance)

    def phases_ns(self, calls: int) -> list[list[int]]:
        return self._step().phases_ns[-calls:]

    def locate_fault(self, request: LocateFault) -> LocatedFault:
        from harness.programs.training import search  # Only `explain` needs this.

        return search.locate(self.job, request)

    def pack(self, packer: Packer) -> Bundle:
        return Bundle(refusal=KIND.refusals["save"])
