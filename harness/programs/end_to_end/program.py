"""The `Program` for a detector whose thresholds and NMS are compiled with the model."""

from typing import Any

from harness.core.errors import BadInput
from harness.core.job import OutputInfo
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.deploy.packer import Packer
from harness.models import script
from harness.models.load_context import LoadContext
from harness.models.restoring import read_layout, save_layout
from harness.programs.end_to_end import module
from harness.programs.end_to_end.comparator import EndToEndComparator, EndToEndTaskComparator
from harness.programs.end_to_end.task import EndToEndDetection
from harness.programs.program import Program
from harness.verify.comparators import BY_TASK
from harness.verify.reference.stored import Reference
from harness.verify.tasks.detection import Detection
from harness.verify.tasks.task import Task

_BY_BOXES = "boxes"


class EndToEndDetector(Program):
    comparators = {_BY_BOXES: EndToEndComparator, BY_TASK: EndToEndTaskComparator}  # noqa: RUF012

    @property
    def task(self) -> type[Task]:
        return EndToEndDetection if super().task is Detection else super().task

    def finish_loading(self, workload: Workload, context: LoadContext) -> dict[str, Any]:
        context.take("max_boxes")
        if not self.job.program.is_detector:
            raise BadInput(
                "it is not a detector, so --end-to-end has nothing to add; a detector's Workload has a postprocess"
            )
        workload = self.workload()
        try:
            save_layout(workload.module(*workload.inputs, **workload.kwargs), module.layout_file(self.job))
        except Exception as error:
            raise BadInput(
                f"its postprocess cannot run as part of the model: {script.describe_error(error)}"
            ) from error
        return {"max_boxes": self.job.spec.max_boxes}

    def workload(self) -> Workload:
        return module.workload_of(self.job)

    def layout(self) -> Any:
        return read_layout(module.layout_file(self.job))

    def outputs(self) -> list[OutputInfo]:
        named = zip(module.OUTPUT_NAMES, trees.results(self.layout()), strict=True)
        return [OutputInfo(name=name, path=path, shape=None) for name, path in named]

    def choose_comparator(self, reference: Reference, tolerance: float | None) -> str:
        return _BY_BOXES if self.job.judged_precision == "fp32" else BY_TASK

    def pack_module(self, packer: Packer, workload: Workload) -> str | None:
        return "its NMS needs torchderby"
