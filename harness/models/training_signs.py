"""Recognise a model that is meant to train, which would otherwise be checked in eval mode and without gradients."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from harness.core.errors import BadInput
from harness.core.model_spec import TRAIN
from harness.core.tensors import trees
from harness.core.workload import Workload

_STEP = f"give --task {TRAIN}, with a module that returns its loss and leaves the backward pass to torchderby"


@contextmanager
def refusing_updates(workload: Workload) -> Iterator[None]:
    """Raise `BadInput` if the workload's call in the block lets an optimiser update its parameters."""
    own = set(workload.module.parameters())

    def refuse(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if any(weight in own for group in optimiser.param_groups for weight in group["params"]):
            raise BadInput(f"it updates its own weights, so it is a training step; {_STEP}")

    with register_optimizer_step_pre_hook(refuse):
        yield


def refuse_if_gradients_help(workload: Workload) -> None:
    """Raise `BadInput` if a model that has failed without gradients runs with them."""
    try:
        with torch.enable_grad():
            workload.module(*workload.inputs, **workload.kwargs)
    except BadInput:
        raise
    except Exception:
        return
    raise BadInput(
        f"it runs only with gradients; to time a training step, {_STEP}, or else use torch.enable_grad in it"
    )


def refuse_loss(workload: Workload, output: Any) -> None:
    """Raise `BadInput` if this output, of a model that came in training mode, is a loss.

    A bare scalar may be a prediction, so it counts only if the model has a layer that points to training.
    """
    names = [type(layer).__name__ for layer in workload.module.modules()]
    has_training_layer = any(word in name for name in names for word in ("Dropout", "BatchNorm", "Loss"))
    loss = output.get("loss") if isinstance(output, Mapping) else output if has_training_layer else None
    if trees.is_float_scalar(loss) and any(weight.requires_grad for weight in workload.module.parameters()):
        raise BadInput(
            f"it is in training mode and returns a loss; give --task {TRAIN} to time its training step, "
            "or call .eval() on it to time its inference"
        )
