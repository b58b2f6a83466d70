"""A workload's input tensors, and the names that the model has for its inputs and outputs.

A module of ours can declare three attributes. `torchderby_wraps` names its attribute that holds the user's module.
`torchderby_input_names` and `torchderby_output_names` give names that are used in place of those that we would find.
"""

import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from harness.backends.export.graph import input_name
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.data import imaging


def example_of(workload: Workload) -> list[torch.Tensor]:
    """The workload's input tensors, on the CPU."""
    return [tensor.cpu() for tensor in trees.tensors((workload.inputs, workload.kwargs))]


def is_listed(workload: Workload) -> bool:
    """Whether its first argument is a list of pictures."""
    first = next(iter([*workload.inputs, *workload.kwargs.values()]), None)
    return isinstance(first, list | tuple) and bool(first) and getattr(first[0], "ndim", 0) == 3


def preprocess_of(workload: Workload) -> Callable[..., Any] | None:
    """The workload's own preprocess, or a guess if its first input looks like pictures."""
    if workload.preprocess or not (example := example_of(workload)):
        return workload.preprocess
    first, rank = example[0], 3 if is_listed(workload) else 4
    if first.ndim != rank or first.shape[-3] != 3 or not first.is_floating_point():
        return None
    return partial(imaging.stretched, size=(first.shape[-2], first.shape[-1]))


def _plain(path: str) -> str:
    """`x['a'][0]` becomes `x_a_0`."""
    return re.sub(r"[\W]+", "_", path).strip("_")


def _distinct(names: Iterable[str], taken: Iterable[str] = ()) -> Iterator[str]:
    seen = set(taken)
    for name in names:
        while name in seen:
            name += "_out"
        seen.add(name)
        yield name


def parameters_of(module: torch.nn.Module) -> list[str]:
    """Those of the user's `forward` that have a place, in order. Our wrappers are looked through."""
    while attribute := getattr(module, "torchderby_wraps", None):
        module = getattr(module, attribute)
    if isinstance(module, torch.jit.ScriptModule):
        return [argument.name for argument in module.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    with suppress(TypeError, ValueError):  # not every forward has a signature
        parameters = inspect.signature(module.forward).parameters.values()
        return [one.name for one in parameters if one.kind in (one.POSITIONAL_ONLY, one.POSITIONAL_OR_KEYWORD)]
    return []


def arguments_of(workload: Workload) -> list[tuple[str, str, Any]]:
    """Each leaf of the inputs, in order: its argument's name, its path from there, and its value."""
    module = workload.module
    names = list(getattr(module, "torchderby_input_names", None) or parameters_of(module))
    names += map(input_name, range(len(names), len(workload.inputs)))
    given = [*zip(names, workload.inputs, strict=False), *workload.kwargs.items()]
    return [(name, path, leaf) for name, value in given for path, leaf in trees.leaves(value, name).items()]


def input_names(workload: Workload) -> list[str]:
    """One for each tensor of the example."""
    if declared := getattr(workload.module, "torchderby_input_names", None):
        return list(declared)
    return list(_distinct(_plain(path) for _, path, leaf in arguments_of(workload) if isinstance(leaf, torch.Tensor)))


def output_names(workload: Workload, layout: Any, taken: Sequence[str] = ()) -> list[str]:
    """One for each result in `layout`, which is an output of the model. None is among those that are `taken`."""
    if declared := getattr(workload.module, "torchderby_output_names", None):
        return list(declared)
    paths = trees.results(layout._asdict() if hasattr(layout, "_asdict") else layout)
    names = (_plain(path if re.match(r"output(\[\d|$)", path) else path.removeprefix("output")) for path in paths)
    return list(_distinct((name or "output" for name in names), taken))
