"""Convert a model that was saved in fp16 or bf16 to fp32.

The conversion is exact, so a run at the model's original precision gets the original weights when it casts them back.
"""

from dataclasses import replace

import torch

from harness.core.errors import BadInput
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models import snapshot

_HALF = {torch.float16: "fp16", torch.bfloat16: "bf16"}


def widened(workload: Workload) -> tuple[Workload, str | None, list[str]]:
    """Return the workload in fp32, the half precision that it was saved in, and the names of its fp32 buffers.

    A model that has any fp32 parameter, or no floating-point parameter, is returned unchanged, with None and no names.
    """
    dtypes = {weight.dtype for weight in workload.module.parameters() if weight.is_floating_point()}
    if not dtypes or torch.float32 in dtypes:
        return workload, None, []
    if len(dtypes) > 1 or not dtypes <= _HALF.keys():
        names = " and ".join(sorted(map(str, dtypes)))
        raise BadInput(
            f"its weights are {names}, but --precision needs an fp32 model; call .float() on it and its inputs"
        )
    (dtype,) = dtypes
    weights = snapshot.weights(workload.module)
    in_fp32 = [name for name, weight in weights.items() if weight.dtype == torch.float32]
    arguments = workload.inputs, workload.kwargs
    inputs, kwargs = trees.map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, arguments)
    return replace(workload, module=workload.module.float(), inputs=inputs, kwargs=kwargs), _HALF[dtype], in_fp32
