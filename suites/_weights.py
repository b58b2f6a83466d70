"""Saved state dicts, read without running code and loaded whole or not at all."""

import os
import pickle
from collections.abc import Callable, Mapping
from typing import TypeVar

import torch
from torch import nn

from harness.core.errors import BadInput, one_line
from suites import _synthetic
from suites._synthetic import Recipe, Shapes

State = dict[str, torch.Tensor]
File = str | os.PathLike[str]
Net = TypeVar("Net", bound=nn.Module)

_COUNTER = "num_batches_tracked"  # of no use in eval mode, and absent from old checkpoints


def read(file: File) -> State:
    try:
        state = torch.load(file, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        raise BadInput(
            f"{file} is not a plain state dict, and other pickles are not loaded because they can run code; "
            "save one with torch.save(model.state_dict(), FILE)"
        ) from error
    except Exception as error:
        raise BadInput(f"cannot read weights from {file}: {one_line(error)}") from error
    if not isinstance(state, Mapping) or not all(isinstance(value, torch.Tensor) for value in state.values()):
        raise BadInput(f"{file} is not a state dict: it must map key names to tensors")
    return {key: value.float() for key, value in state.items() if not str(key).endswith(_COUNTER)}


def shapes_of(state: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(value.shape) for key, value in state.items() if not key.endswith(_COUNTER)}


def require(state: State, shapes: Shapes, file: File) -> None:
    """Refuse a state that has other keys or shapes than `shapes`."""
    found = shapes_of(state)
    problems = {
        "missing": [key for key in shapes if key not in found],
        "unexpected": [key for key in found if key not in shapes],
        "of the wrong shape": [
            f"{key} is {found[key]}, not {shape}" for key, shape in shapes.items() if found.get(key, shape) != shape
        ],
    }
    told = [
        f"{len(keys)} {what} ({', '.join(keys[:3])}{', ...' if len(keys) > 3 else ''})"
        for what, keys in problems.items()
        if keys
    ]
    if told:
        raise BadInput(f"the tensors in {file} do not fit this model: {'; '.join(told)}")


def blank(make: Callable[[], Net]) -> Net:
    """A network without values, which spares initialising weights that are about to be replaced."""
    with torch.device("meta"):
        return make().eval()


def assign(network: Net, state: State) -> Net:
    counters = {key: torch.tensor(0) for key in network.state_dict() if key.endswith(_COUNTER)}
    network.load_state_dict(state | counters, assign=True)
    return network


def filled(make: Callable[[], Net], file: File | None, recipe: Recipe) -> Net:
    """The network with the weights in `file`, or with synthetic ones."""
    network = blank(make)
    shapes = shapes_of(network.state_dict())
    if file is None:
        return assign(network, _synthetic.weights(recipe, shapes))
    state = read(file)
    require(state, shapes, file)
    return assign(network, state)
