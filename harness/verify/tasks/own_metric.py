"""The task of a model that is judged by the user's own function of the float model's output and a backend's."""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from harness.core import user_code
from harness.core.errors import BadInput
from harness.core.job import Job
from harness.core.model_spec import ModelSpec
from harness.core.workload import Workload
from harness.models import script
from harness.models.restoring import read_layout
from harness.verify import arrays, estimates
from harness.verify.judge import Outputs
from harness.verify.tasks import unread_outputs
from harness.verify.tasks.task import (
    Disagreement,
    Pairs,
    Task,
)


def _metric_of(spec: ModelSpec, workload: Workload) -> Callable[[Any, Any], Any]:
    """Return the function `metric` from the file of `--task`, or else the function in `Workload.task`."""
    metric = user_code.import_file(Path(spec.metric_file), "metric").metric if spec.metric_file else workload.task
    assert callable(metric)
    return metric


class OwnMetric(Task):
    """Judges a backend by how far the user's metric is from the value that it has for two equal outputs.

    The metric can therefore be either a distance or a score.
    """

    noun = "outputs"

    @classmethod
    def check_output(cls, job: Job, workload: Workload, output: Any, batch: int | None) -> None:
        try:
            value = float(_metric_of(job.spec, workload)(output, output))
        except Exception as error:
            raise BadInput(
                f"its metric, given the model's output twice, raised {script.describe_error(error)}"
            ) from error
        if not math.isfinite(value):
            raise BadInput(f"its metric is {value} for two equal outputs, and must be a finite number")

    @classmethod
    def outputs_read(cls, job: Job, workload: Workload, output: Any) -> list[str]:
        return unread_outputs.read_by_metric(_metric_of(job.spec, workload), output)

    def predict(self, outputs: Outputs, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """Return the whole call's outputs as one prediction, since the user's function takes a batch."""
        return [dict(outputs)]

    def disagreement(self, pairs: Pairs, error_budget: float) -> Disagreement:
        metric = _metric_of(self.job.spec, self.workload)
        layout = read_layout(self.job.layout_file)

        def metric_value(*sides: Outputs) -> float:
            return float(metric(*(arrays.into_layout(layout, side) for side in sides)))

        values = [(metric_value(expected, expected), metric_value(expected, actual)) for expected, actual in pairs]
        for_equal, for_backend = np.transpose(values)
        error = estimates.mean_error(np.abs(for_backend - for_equal), error_budget)
        text = f"your metric is {for_backend.mean():.4g}, and {for_equal.mean():.4g} for equal outputs"
        return Disagreement(error, len(values), text)

    def allowance_text(self, error_budget: float) -> str:
        return f"a difference of {error_budget:.3g}"

    def other_outputs(self) -> list[str]:
        values = {path: expected.values for path, expected in self.reference.answer(0).items()}
        read = self.outputs_read(self.job, self.workload, arrays.into_layout(read_layout(self.job.layout_file), values))
        return [path for path in values if path not in read]
