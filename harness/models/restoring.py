"""Give a worker its own copy of a job's workload, and the layout of the model's output."""

import pickle
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from harness.core.backend import Settings
from harness.core.errors import BadInput, one_line
from harness.core.job import Job
from harness.core.tensors import tf32, trees
from harness.core.workload import Workload
from harness.models import mixed_precision, outputs, snapshot


def configure_torch(settings: Settings) -> None:
    """Set the number of threads, and allow TF32 only at that precision, overriding what a model's file has set."""
    torch.set_num_threads(settings.threads)
    tf32.allow(settings.precision == "tf32")
    torch.backends.cudnn.benchmark = True  # The other runtimes search for their fastest kernels too.


def fresh_workload(job: Job) -> Workload:
    """Return a new copy of the job's workload, on its device, at its precision, and with the outputs that count."""
    settings = job.settings
    workload = snapshot.restore(job.spec, job.snapshot_file, settings.device)
    workload = outputs.with_counted(workload, job.program.outputs)
    configure_torch(settings)
    if settings.precision in mixed_precision.PRECISIONS and job.program.fp32_tail:
        workload = mixed_precision.at_precision(workload, settings, job.program.fp32_tail)
    return workload


def save_layout(output: Any, file: Path) -> None:
    """Store the layout of an output: its nesting, types and devices, without its values.

    A runtime returns a flat list of tensors, which is put back into this layout for post-processing.
    """
    layout = trees.map_tensors(lambda tensor: tensor.new_empty([min(side, 2) for side in tensor.shape]), output)
    try:
        torch.save(layout, file, pickle_module=cloudpickle)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise BadInput(f"its output cannot be pickled ({one_line(error)}); return plain containers") from error


def read_layout(file: Path) -> Any:
    """Read what `save_layout` stored. This run wrote the file, in its private folder, so it may be unpickled."""
    return torch.load(file, weights_only=False)
