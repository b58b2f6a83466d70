"""List a workload's input tensors, and work out the names of the model's inputs and outputs.

A wrapper module in this project can declare three attributes. `torchderby_wraps` is the name of the attribute that
holds the user's module. `torchderby_input_names` and `torchderby_output_names` replace the names that are derived here.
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
from harness.models.archive import Exported


def example_of(workload: Workload) -> list[torch.Tensor]:
    """Return the workload's input tensors as a flat list, on the CPU."""
    return [tensor.cpu() for tensor in trees.tensors((workload.inputs, workload.kwargs))]


def takes_image_list(workload: Workload) -> bool:
    """Return whether the model's first argument is a list of images, rather than a batched tensor."""
    first = next(iter([*workload.inputs, *workload.kwargs.values()]), None)
    return isinstance(first, list | tuple) and bool(first) and getattr(first[0], "ndim", 0) == 3


def preprocess_of(workload: Workload) -> Callable[..., Any] | None:
    """Return the workload's preprocess function.

    If the workload has none but its first input looks like RGB images, return a function that stretches an image to
    that input's size. Otherwise return None.
    """
    if workload.preprocess or not (example := example_of(workload)):
        return workload.preprocess
    first = example[0]
    rank = 3 if takes_image_list(workload) else 4
    if first.ndim != rank or first.shape[-3] != 3 or not first.is_floating_point():
        return None
    return partial(imaging.stretched, size=(first.shape[-2], first.shape[-1]))


def _identifier(path: str) -> str:
    """Turn a path such as `x['a'][0]` into a name such as `x_a_0`."""
    return re.sub(r"[\W]+", "_", path).strip("_")


def _distinct(names: Iterable[str], taken: Iterable[str] = ()) -> Iterator[str]:
    """Yield each name, with "_out" appended until it differs from the earlier names and from those in `taken`."""
    seen = set(taken)
    for name in names:
        while name in seen:
            name += "_out"
        seen.add(name)
        yield name


def wrapper_path(module: torch.nn.Module) -> list[str]:
    """Return the attribute names that lead from `module`, through our wrapper modules, to the user's module."""
    name = "network" if isinstance(module, Exported) else getattr(module, "torchderby_wraps", None)
    return [name, *wrapper_path(getattr(module, name))] if name else []


def parameters_of(module: torch.nn.Module) -> list[str]:
    """Return the names of the positional parameters of the user's `forward`, looking inside this project's wrappers."""
    while attribute := getattr(module, "torchderby_wraps", None):
        module = getattr(module, attribute)
    if isinstance(module, torch.jit.ScriptModule):
        return [argument.name for argument in module.forward.schema.arguments[1:]]  # type: ignore[attr-defined]
    with suppress(TypeError, ValueError):  # Not every `forward` has a signature.
        parameters = inspect.signature(getattr(module, "torchderby_function", module.forward)).parameters.values()
        return [
            parameter.name
            for parameter in parameters
            if parameter.kind in (parameter.POSITIONAL_ONLY, parameter.POSITIONAL_OR_KEYWORD)
        ]
    return []


def arguments_of(workload: Workload) -> list[tuple[str, str, Any]]:
    """Return the argument's name, the path and the value of each leaf of the inputs, such as ("x", "x[0]", tensor)."""
    module = workload.module
    names = list(getattr(module, "torchderby_input_names", None) or parameters_of(module))
    names += map(input_name, range(len(names), len(workload.inputs)))
    arguments = [*zip(names, workload.inputs, strict=False), *workload.kwargs.items()]
    return [(name, path, leaf) for name, value in arguments for path, leaf in trees.leaves(value, name).items()]


def input_names(workload: Workload) -> list[str]:
    """Return a distinct name for each tensor of the example."""
    if declared := getattr(workload.module, "torchderby_input_names", None):
        return list(declared)
    return list(
        _distinct(_identifier(path) for _, path, leaf in arguments_of(workload) if isinstance(leaf, torch.Tensor))
    )


def output_names(workload: Workload, layout: Any, taken: Sequence[str] = ()) -> list[str]:
    """Return a name for each result in `layout`, an output of the model. Derived names avoid the names in `taken`."""
    if declared := getattr(workload.module, "torchderby_output_names", None):
        return list(declared)
    paths = trees.results(layout._asdict() if hasattr(layout, "_asdict") else layout)
    names = (_identifier(path if re.match(r"output(\[\d|$)", path) else path.removeprefix("output")) for path in paths)
    return list(_distinct((name or "output" for name in names), taken))
