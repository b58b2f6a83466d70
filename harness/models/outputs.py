"""Describe a model's outputs, and drop the outputs that do not count.

A dropped output is replaced by None, so the other outputs keep their paths and their names. A forward hook does that,
which leaves the user's module with its own class, attributes and module paths. A module that can stop computing an
output, as an ONNX graph can, declares the method `torchderby_without_outputs(positions)` instead.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from harness.core.job import OutputInfo
from harness.core.tensors import trees
from harness.core.workload import Workload
from harness.models import inputs

Value = TypeVar("Value")


def describe(workload: Workload, output: Any) -> list[OutputInfo]:
    """Describe each result in `output`, which the workload's module returned on its example."""
    named = zip(inputs.output_names(workload, output), trees.results(output).items(), strict=True)
    return [OutputInfo(name=name, path=path, shape=list(np.shape(value))) for name, (path, value) in named]


def dropped_paths(outputs: Sequence[OutputInfo]) -> list[str]:
    return [output.path for output in outputs if not output.counts]


def without(output: Any, paths: Collection[str]) -> Any:
    """Return a copy of a model's output with None at each of these paths."""
    return trees.map_leaves(lambda path, leaf: None if path in paths else leaf, output, "output")


def _drop(paths: frozenset[str], _: torch.nn.Module, __: Any, output: Any) -> Any:
    """Drop the outputs at these paths. This is used as a forward hook."""
    return without(output, paths)


class _Hookable(torch.nn.Module):
    """Calls a TorchScript module, which does not accept hooks itself."""

    torchderby_wraps = "network"

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *arguments: Any, **keywords: Any) -> Any:
        return self.network(*arguments, **keywords)


def with_counted(workload: Workload, outputs: Sequence[OutputInfo]) -> Workload:
    """Return the workload with a module that gives only the outputs that count. The module may be changed in place."""
    if not (paths := dropped_paths(outputs)):
        return workload
    module = workload.module
    if prune := getattr(module, "torchderby_without_outputs", None):
        positions = [position for position, output in enumerate(outputs) if not output.counts]
        return replace(workload, module=prune(positions))
    if isinstance(module, torch.jit.ScriptModule):
        module = _Hookable(module).eval()
    module.register_forward_hook(partial(_drop, frozenset(paths)))
    vars(module)["torchderby_drops_outputs"] = True  # A compiler must then include the hook in its graph.
    return replace(workload, module=module)


def only_counted(results: Mapping[str, Value], outputs: Sequence[OutputInfo]) -> dict[str, Value]:
    """Return a backend's results, by path, without any dropped outputs that it still gives.

    A backend that calls `forward` itself, or that runs an engine of its own, returns every output of the model. It may
    return them as a flat list.
    """
    dropped = dropped_paths(outputs)
    if dropped and list(results) == [f"output[{position}]" for position in range(len(outputs))]:
        return {output.path: value for output, value in zip(outputs, results.values(), strict=True) if output.counts}
    is_nested_as_the_model = {output.path for output in outputs if output.counts} <= results.keys()
    return {path: value for path, value in results.items() if not (is_nested_as_the_model and path in dropped)}
