"""The model that a worker is working on, and the files that are stored for it."""

import json
import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from harness.core.errors import BadInput, one_line
from harness.core.model_spec import GENERATE
from harness.core.protocol import JobSpec
from harness.core.tensors import fixed_size_nms, tf32, trees
from harness.core.workload import Workload
from harness.models import mixed_precision, snapshot
from suites import catalog


class Job(JobSpec):
    """A `JobSpec` inside a worker, which can restore its workload and knows the files in its folder."""

    @staticmethod
    def of(spec: JobSpec) -> "Job":
        return Job(**vars(spec))

    def dense(self) -> "Job":
        """The same job with thresholds and NMS outside the model."""
        return replace(self, spec=replace(self.spec, end_to_end=False))

    def plain(self) -> "Job":
        """The same job with the model as the user gave it: in fp32, and not end to end."""
        return replace(self.dense(), settings=replace(self.settings, precision="fp32"))

    @property
    def layout_file(self) -> Path:
        """The example's output, whose nesting a runtime's flat list is put back into."""
        return self.folder / ("fixed-layout.pt" if self.spec.end_to_end else "layout.pt")

    @property
    def end_to_end_paths(self) -> list[str] | None:
        """The paths of an end-to-end model's count, boxes, scores and classes. None for any other model."""
        return [f"output[{place}]" for place in range(4)] if self.spec.end_to_end else None

    @property
    def fp32_layers_file(self) -> Path:
        """Lists the last layers, which stay in fp32 at a reduced precision."""
        return self.folder / "tail.json"

    @property
    def dataset_file(self) -> Path:
        """Holds the `Dataset` of the user's examples and labels. It exists only if examples were given."""
        return self.folder / "dataset.json"

    @property
    def task_file(self) -> Path:
        return self.folder / "task.json"

    @property
    def task(self) -> str | None:
        """One of `model_spec.TASKS`, or `task_choice.OWN_METRIC`."""
        found: str | None = json.loads(self.task_file.read_bytes())
        return found

    @property
    def generates(self) -> bool:
        return self.task == GENERATE

    def save_layout(self, output: Any) -> None:
        """Store the nesting, types and devices of this output, without its values."""
        hollow = trees.map_tensors(lambda tensor: tensor.new_empty([min(side, 2) for side in tensor.shape]), output)
        try:
            torch.save(hollow, self.layout_file, pickle_module=cloudpickle)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise BadInput(f"its output cannot be pickled ({one_line(error)}); return plain containers") from error

    def layout(self) -> Any:
        return torch.load(self.layout_file, weights_only=False)

    @property
    def detector_file(self) -> Path:
        """It exists if the model has post-processing."""
        return self.folder / "detector"

    def configure_torch(self) -> None:
        """Set the number of threads, and allow TF32 only if it was asked for, whatever a model's file has set."""
        torch.set_num_threads(self.settings.threads)
        tf32.allow(self.settings.precision == "tf32")
        torch.backends.cudnn.benchmark = True  # the other runtimes search for their kernels too

    def fresh_workload(self) -> Workload:
        """A new copy of the workload as backends get it: at the job's precision, and with NMS inside if asked for."""
        spec, device, precision = self.spec, self.settings.device, self.settings.precision
        workload = snapshot.restore(spec, self.snapshot_file, device)
        self.configure_torch()
        if precision in mixed_precision.PRECISIONS and spec.kind != "onnx":
            workload = mixed_precision.at_precision(
                workload, precision, device, json.loads(self.fp32_layers_file.read_bytes())
            )
        if spec.end_to_end:
            batched = catalog.batched_selection(spec.target) if spec.kind == "builtin" else None
            workload = fixed_size_nms.end_to_end(workload, fixed_size_nms.limit_of(workload, spec.max_boxes), batched)
        return workload
