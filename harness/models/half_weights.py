"""Convert a model that was saved in fp16 or bf16 to fp32.

The conversion is exact, so a run at the model's original precision gets the original weights when it casts them back.
"""

import itertools
from dataclasses import replace
from typing import NamedTuple

import torch

from harness.core.errors import BadInput
from harness.core.tensors import trees
from harness.core.workload import Workload

_HALF = {torch.float16: "fp16", torch.bfloat16: "bf16"}


class SavedAs(NamedTuple):
    """The half precision in which a model was saved, if any, and the names of the tensors that it kept in fp32."""

    precision: str | None = None
    fp32_weights: tuple[str, ...] = ()


def saved_as(module: torch.nn.Module, dtype: torch.dtype) -> SavedAs:
    """Describe a module whose usual type is `dtype`."""
    if dtype not in _HALF:
        return SavedAs()
    weights = itertools.chain(module.named_parameters(), module.named_buffers())
    return SavedAs(_HALF[dtype], tuple(name for name, weight in weights if weight.dtype == torch.float32))


def widened(workload: Workload) -> tuple[Workload, SavedAs]:
    """Return the workload in fp32, and how it was saved.

    A model that has any fp32 parameter, or no floating-point parameter, is returned unchanged.
    """
    dtypes = {weight.dtype for weight in workload.module.parameters() if weight.is_floating_point()}
    if not dtypes or torch.float32 in dtypes:
        return workload, SavedAs()
    if len(dtypes) > 1 or not dtypes <= _HALF.keys():
        names = " and ".join(sorted(map(str, dtypes)))
        raise BadInput(
            f"its weights are {names}, but --precision needs an fp32 model; call .float() on it and its inputs"
        )
    (dtype,) = dtypes
    saved = saved_as(workload.module, dtype)
    arguments = workload.inputs, workload.kwargs
    inputs, kwargs = trees.map_tensors(lambda tensor: tensor.float() if tensor.dtype == dtype else tensor, arguments)
    return replace(workload, module=workload.module.float(), inputs=inputs, kwargs=kwargs), saved
