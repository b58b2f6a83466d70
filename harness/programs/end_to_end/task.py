"""The task of detection, for a backend whose outputs are the final boxes."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from harness.core.job import Job
from harness.core.tensors.detections import from_fixed
from harness.core.workload import Workload
from harness.models.restoring import read_layout
from harness.programs.end_to_end import module
from harness.verify.tasks.detection import Detection


class EndToEndDetection(Detection):
    has_fixed_thresholds = True

    @classmethod
    def postprocessing(cls, job: Job, workload: Workload) -> tuple[Workload, Any]:
        return replace(workload, postprocess=from_fixed), read_layout(module.layout_file(job))

    @cached_property
    def box_limit(self) -> int:
        return module.limit_of(self.workload, self.job.spec.max_boxes)

    def other_outputs(self) -> list[str]:
        return []
