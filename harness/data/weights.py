"""Put a checkpoint into a network, whole or not at all."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import nn

from harness.core.errors import BadInput
from harness.data.checkpoints import Checkpoint, State

Shapes = Mapping[str, tuple[int, ...]]

COUNTER = "num_batches_tracked"  # of no use in eval mode, and absent from old checkpoints


def shapes_of(state: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, ...]]:
    return {key: tuple(value.shape) for key, value in state.items() if not key.endswith(COUNTER)}


def aligned(checkpoint: Checkpoint, keys: Collection[str]) -> State:
    """Its tensors in float32, without the prefix that a wrapper such as Lightning's gives to all of them."""
    state = {
        key: value.to(torch.float32 if value.is_floating_point() else value.dtype, copy=True).contiguous()
        for key, value in checkpoint.state.items()
        if not key.endswith(COUNTER)
    }
    inner = state
    while inner.keys().isdisjoint(keys) and len({key.partition(".")[:2] for key in inner}) == 1 and all(inner):
        inner = {key.partition(".")[2]: value for key, value in inner.items()}
    return state if inner.keys().isdisjoint(keys) else inner


def require(state: State, shapes: Shapes, file: str) -> None:
    """Refuse a state that has other keys or shapes than `shapes`."""
    found = shapes_of(state)
    problems = {
        "missing": [f"{key} {shape}" for key, shape in shapes.items() if key not in found],
        "unexpected": [f"{key} {shape}" for key, shape in found.items() if key not in shapes],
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


def load(network: nn.Module, checkpoint: Checkpoint) -> None:
    own = network.state_dict(keep_vars=True)
    state = aligned(checkpoint, own)
    given = {id(own[key]): value for key, value in state.items() if key in own}
    state = {key: given[id(value)] for key, value in own.items() if id(value) in given} | state  # tied, and saved once
    require(state, shapes_of(own), checkpoint.file)
    network.load_state_dict(own | state)


def classes_in(checkpoint: Checkpoint, make: Callable[[int], nn.Module], asked: int | None) -> int | None:
    """How many classes it was trained for: the axis that grows with `make`'s argument tells. Else those `asked` for."""
    two, three = (shapes_of(make(classes).state_dict()) for classes in (2, 3))
    found = shapes_of(aligned(checkpoint, two))
    for key, shape in two.items():
        for less, more, actual in zip(shape, three[key], found.get(key, ()), strict=False):
            if less != more and (classes := 2 + (actual - less) // (more - less)) > 0:
                if asked not in (None, classes):
                    raise BadInput(f"{checkpoint.file} has {classes} classes, but --classes says {asked}")
                return classes
    return asked


def names_for(classes: int, *known: Sequence[str] | None) -> list[str]:
    """The first of the `known` lists that has a name for each class, or else their numbers."""
    return next((list(names) for names in known if names and len(names) == classes), list(map(str, range(classes))))
