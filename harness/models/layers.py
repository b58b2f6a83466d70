"""Find a model's layers, and check the module names that the user gave."""

from collections.abc import Sequence
from functools import reduce

import torch

from harness.core.errors import BadInput, did_you_mean
from harness.models.inputs import wrapper_path


def own_weights(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    """Return the float parameters and buffers that belong to the module itself and are named as weights."""
    tensors = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    return {name: tensor for name, tensor in tensors if "weight" in name and tensor.is_floating_point()}


def weighted(network: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """Return the modules inside the network that have weights of their own, by their paths."""
    return {path: module for path, module in network.named_modules() if path and own_weights(module)}


def users_model(network: torch.nn.Module) -> torch.nn.Module:
    """Return the user's model, which may be inside wrapper modules of ours."""
    return reduce(getattr, wrapper_path(network), network)  # TorchScript has no `get_submodule`.


def require_modules(network: torch.nn.Module, paths: Sequence[str]) -> None:
    """Raise `BadInput` unless each of the paths of `--keep-float` names a module of the user's model."""
    known = [path for path, _ in users_model(network).named_modules() if path]
    for path in paths:
        if path not in known:
            hint = did_you_mean(path, known) or "give a dotted path from the model's named_modules()"
            raise BadInput(f"it has no module {path!r} for --keep-float: {hint}")
