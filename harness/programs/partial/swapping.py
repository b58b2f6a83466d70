"""Send a module's calls to its compiled builds, and any call that fits no build to PyTorch.

The timed model and a saved folder both use this file, so it imports only files that the folder also has.
"""

import functools
import hashlib
import itertools
import json
import pickle
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch

from harness.core import shape_conditions
from harness.core.tensors import trees

LAYOUT = "layout.pkl"  # the file in a build's folder that holds the nesting of the module's output
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_REMEMBERED_SHAPES = 4096

Shapes = tuple[tuple[int, ...], ...]
Forward = Callable[..., Any]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Call(NamedTuple):
    """The arguments of one call of a module."""

    arguments: Arguments
    tensors: list[torch.Tensor]
    shapes: Shapes
    signature: str  # everything about the arguments except the tensors' lengths and values
    opaque: str | None  # the class of an argument that is neither a tensor, a constant nor a container of those

    @staticmethod
    def of(inputs: tuple[Any, ...], kwargs: Mapping[str, Any]) -> "Call":
        arguments = inputs, dict(sorted(kwargs.items()))
        tensors, described, opaque = [], [], None
        for path, leaf in trees.leaves(arguments).items():
            if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided and not leaf.is_nested:
                tensors.append(leaf)
                described.append(f"{path}: {leaf.dtype} in {leaf.ndim} axes on {leaf.device.type}")
            elif isinstance(leaf, _CONSTANTS):
                described.append(f"{path} = {leaf!r}")
            else:
                opaque = type(leaf).__name__
                described.append(f"{path}: {opaque}")
        signature = hashlib.sha256("\n".join(described).encode(errors="replace")).hexdigest()[:16]
        return Call(arguments, tensors, tuple(tuple(tensor.shape) for tensor in tensors), signature, opaque)


@dataclass(frozen=True, eq=False)
class Part:
    """A module with a build, and the calls that the build was verified for."""

    module: str  # the module's dotted path
    signature: str
    build: str  # the name of the build's folder
    takes_weights: bool  # whether the module's weights follow its inputs, so that the build serves other modules too
    shapes: Sequence[Sequence[Sequence[int]]]  # the inputs' shapes in calls that span the build's range
    conditions: Sequence[str]
    is_plain: bool = False  # whether it has the plain recipe, because it failed or was wrong with the row's recipe
    fingerprint: str = ""

    @functools.cached_property
    def fits(self) -> Callable[[Shapes], bool]:
        """Return a function that says whether the build serves inputs of the given shapes."""
        spans = [(min(lengths), max(lengths)) for lengths in zip(*map(_lengths, self.shapes), strict=True)]

        @functools.lru_cache(_REMEMBERED_SHAPES)
        def fits(shapes: Shapes) -> bool:
            in_range = all(low <= length <= high for length, (low, high) in zip(_lengths(shapes), spans, strict=True))
            return in_range and all(shape_conditions.holds(condition, shapes) for condition in self.conditions)

        return fits


def _lengths(shapes: Sequence[Sequence[int]]) -> list[int]:
    return list(itertools.chain.from_iterable(shapes))


def read_parts(file: Path) -> list[Part]:
    return [Part(**fields) for fields in json.loads(file.read_bytes())]


def read_layout(build: Path) -> Any:
    return pickle.loads((build / LAYOUT).read_bytes())


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    named = itertools.chain(module.named_parameters(), module.named_buffers())
    return {name: weight.detach() for name, weight in named}


def structure_of(module: torch.nn.Module) -> str:
    """Describe the module's layers and the shapes of its weights."""
    shapes = [(name, weight.dtype, tuple(weight.shape)) for name, weight in weights_of(module).items()]
    return re.sub(r"0x[0-9a-f]+", "", f"{module!r} {shapes}")


def fingerprint(module: torch.nn.Module) -> str:
    """Return a hash of what a build has fixed: the module's structure, its weights, and its public numbers."""
    numbers = [
        (path, name, value)
        for path, layer in module.named_modules()
        for name, value in sorted(vars(layer).items())
        if isinstance(value, int | float) and name != "training" and not name.startswith("_")
    ]
    hasher = hashlib.sha256(f"{structure_of(module)} {numbers}".encode())
    for weight in weights_of(module).values():
        hasher.update(weight.to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def nested(layout: Any, results: Sequence[Any]) -> Any:
    """Put copies of a build's flat results into the nesting of the module's output. A runtime may reuse its own."""
    remaining = iter(results)

    def fill(_: str, leaf: Any) -> Any:
        if isinstance(leaf, str | None):
            return leaf
        result = next(remaining)
        tensor = result.detach().clone() if isinstance(result, torch.Tensor) else torch.tensor(result)
        if not isinstance(leaf, torch.Tensor):
            return tensor.item()
        if leaf.is_complex() and not tensor.is_complex():  # An ONNX file gives pairs of floats.
            tensor = torch.view_as_complex(tensor)
        return tensor.to(leaf.device, leaf.dtype)

    return trees.map_leaves(fill, layout)


def intercept(module: torch.nn.Module, handle: Callable[[Forward, Arguments], Any]) -> Callable[[], None]:
    """Have `handle` answer each call of the module's `forward`, and return a function that undoes this.

    The module keeps its class, its attributes and its hooks. `handle` gets the original `forward` and the
    arguments.
    """
    original = module.forward
    had_own = "forward" in vars(module)

    @functools.wraps(original)
    def forward(*inputs: Any, **kwargs: Any) -> Any:
        # While a compiler traces, this module is inside another part.
        if torch.compiler.is_compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            return original(*inputs, **kwargs)
        return handle(original, (inputs, kwargs))

    def undo() -> None:
        del vars(module)["forward"]
        if had_own:
            vars(module)["forward"] = original

    vars(module)["forward"] = forward
    return undo


def in_pytorch(forward: Forward, call: Call) -> Any:
    inputs, kwargs = call.arguments
    return forward(*inputs, **kwargs)


Served = tuple[Part, Callable[[Call], Any]]  # a part, with the function that runs its build on a call


class Swap:
    """Swaps compiled parts into their modules, and counts the modules' calls that ran a build and that did not."""

    def __init__(self, served: Mapping[torch.nn.Module, Sequence[Served]]) -> None:
        self.compiled_calls = 0
        self.pytorch_calls = 0
        self._undoing = [
            intercept(module, functools.partial(self._handle, module, builds)) for module, builds in served.items()
        ]

    def _handle(self, module: torch.nn.Module, builds: Sequence[Served], forward: Forward, arguments: Arguments) -> Any:
        call = Call.of(*arguments)
        if module.training or (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.tensors)):
            warnings.warn("a compiled part runs in PyTorch unless it is under eval() and no_grad()", stacklevel=1)
        else:
            for part, run in builds:
                if part.signature == call.signature and part.fits(call.shapes):
                    self.compiled_calls += 1
                    return run(call)
        self.pytorch_calls += 1
        return in_pytorch(forward, call)

    def undo(self) -> None:
        """Give every module its own `forward` back."""
        while self._undoing:
            self._undoing.pop()()
