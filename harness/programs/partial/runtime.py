"""Swap the saved parts into your own model or application. parts.json lists them.

    from this_folder import runtime

    runtime.swap(model)    # the module, function or object that was benchmarked, with the same weights
    with torch.no_grad():
        model(inputs)      # as before

A call that a part was not verified for, such as one of another shape, runs in PyTorch.
"""

import functools
import hashlib
import importlib
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

HERE = Path(__file__).resolve().parent


@functools.cache
def _sibling(name: str) -> Any:
    """Import a file of this folder into a package of its own, so that two saved folders share no module."""
    package = f"saved_{hashlib.sha256(bytes(HERE)).hexdigest()[:12]}"
    sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(HERE)]
    return importlib.import_module(f"{package}.{name}")


def _module_for(part: Any, modules: dict[str, torch.nn.Module]) -> torch.nn.Module:
    """Return the module that the part was built from. Its path may have more or fewer names at the start."""
    wanted = part.module.split(".") if part.module else []
    for path in sorted(modules, key=lambda path: (path != part.module, len(path))):
        names = path.split(".") if path else []
        same_end = all(ours == theirs for ours, theirs in zip(reversed(names), reversed(wanted), strict=False))
        if same_end and _sibling("swapping").fingerprint(modules[path]) == part.fingerprint:
            return modules[path]
    raise ValueError(
        f"no module {part.module or 'of the model'} has the layers, weights and settings that the saved part was "
        "built from; load the same weights, or run torchderby on this model and save it again"
    )


def _run(graph: Callable[..., Any], layout: Any, weights: Sequence[torch.Tensor], call: Any) -> Any:
    return _sibling("swapping").nested(layout, graph([*call.tensors, *weights]))


def swap(target: Any, threads: int | None = None) -> Any:
    """Make the target's modules run their saved builds. `threads` defaults to the number that they were timed with.

    The result has the counters `compiled_calls` and `pytorch_calls`, and the method `undo`. If a module differs from
    the one that its part was built from, this raises `ValueError` and changes nothing.
    """
    swapping = _sibling("swapping")
    outermost = _sibling("reachable").outermost_modules(target)
    modules = {path: layer for outer, module in outermost.items() for path, layer in module.named_modules(prefix=outer)}
    owners = {part: _module_for(part, modules) for part in swapping.read_parts(HERE / "parts.json")}
    load = functools.cache(lambda name: _sibling("graph").load(HERE / name, threads=threads))
    served: dict[torch.nn.Module, list[Any]] = {}
    for part, module in owners.items():
        weights = list(swapping.weights_of(module).values()) if part.takes_weights else []
        run = functools.partial(_run, load(part.build), swapping.read_layout(HERE / part.build), weights)
        served.setdefault(module, []).append((part, run))
    return swapping.Swap(served)
