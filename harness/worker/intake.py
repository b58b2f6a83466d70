"""Load a model, prove that it runs its example, and take its snapshot."""

import time
from typing import Any

import cloudpickle
import torch

from harness.core import digest, trees
from harness.core.errors import BadInput, one_line
from harness.core.workload import Workload
from harness.sources import fingerprint, loading, snapshot
from harness.worker import arrays
from harness.worker.job import Job


def _require_float32(workload: Workload) -> None:
    kinds = {weight.dtype for weight in workload.module.parameters() if weight.is_floating_point()}
    if kinds and torch.float32 not in kinds:
        raise BadInput(f"its weights are {kinds.pop()}, and races are in fp32; call .float() on it and its inputs")


def take_in(job: Job) -> dict[str, Any]:
    workload = snapshot.on_device(loading.load(job.spec), "cpu")
    job.configure_torch()
    _require_float32(workload)
    notes = []
    if any(module.training for module in workload.module.modules()):
        workload.module.eval()
        notes.append("The model was in training mode, and was switched to eval.")
    snapshot.save(workload, job.snapshot_file)
    values = fingerprint.of_values(workload)
    examples = trees.tensors((workload.inputs, workload.kwargs))
    layers = [type(layer).__name__ for layer in workload.module.modules()]
    identity = {
        "digest": fingerprint.of_values([layers, snapshot.weights(workload.module)]),
        "inputs": [f"{str(one.dtype).removeprefix('torch.')}{list(one.shape)}" for one in examples],
        "inputs_digest": fingerprint.of_values((workload.inputs, dict(workload.kwargs)))[:32],
    }

    workload = job.fresh_workload()
    with torch.no_grad():
        started = time.perf_counter()
        try:
            output = workload.module(*workload.inputs, **workload.kwargs)
        except Exception as error:
            raise BadInput(f"it cannot run its example inputs: {one_line(error)}") from error
        call_s = time.perf_counter() - started
        results = arrays.to_arrays(output)
        if not results:
            raise BadInput("it returns no numbers, so there is nothing to compare")
        if workload.postprocess is not None:
            arrays.to_detections(workload.postprocess(output))
            torch.save(output, job.layout_file, pickle_module=cloudpickle)
    sources = fingerprint.of_imported_sources()
    return {
        # The answer is hashed too, which covers what the model reads from globals, files or the environment.
        "digest": digest.of(values, sources, fingerprint.of_values(results)),
        # What `compare` knows the model by. Unlike the cache's key, it should outlast a change of torch.
        "identity": identity | {"digest": digest.of(identity["digest"], sources)},
        "shapes": [tuple(one.shape) for one in examples],
        "call_s": call_s,
        "notes": notes,
    }
