"""A model that was saved in half precision. It is widened, which is exact, and cast back for a run at its own."""

from dataclasses import replace

import torch

from harness.core.errors import BadInput
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models import snapshot

_HALF = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def widened(workload: Workload) -> tuple[Workload, str | None, list[str]]:
    """The workload in fp32; the precision that it was saved in, if half; and the tensors that were fp32 even so."""
    kinds = {weight.dtype for weight in workload.module.parameters() if weight.is_floating_point()}
    if not kinds or torch.float32 in kinds:
        return workload, None, []
    if len(kinds) > 1 or not kinds <= _HALF.keys():
        names = " and ".join(sorted(map(str, kinds)))
        raise BadInput(f"its weights are {names}, and --precision starts from fp32; call .float() on it and its inputs")
    (kind,), weights = kinds, snapshot.weights(workload.module)
    in_fp32 = [name for name, weight in weights.items() if weight.dtype == torch.float32]
    arguments = workload.inputs, workload.kwargs
    inputs, kwargs = trees.map_tensors(lambda one: one.float() if one.dtype == kind else one, arguments)
    return replace(workload, module=workload.module.float(), inputs=inputs, kwargs=kwargs), _HALF[kind], in_fp32
