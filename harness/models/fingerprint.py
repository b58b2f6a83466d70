"""Hash a model's values, source files and operators, so that any change to the model changes its cache key.

The key has all three hashes, and each covers what the others miss. A constant inside a function, for example, is not
among the values, but it is in the source.
"""

import hashlib
import logging
import os
import re
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from harness.core import digest, private_api, user_code
from harness.core.tensors import reachable, trees
from harness.core.tensors.dispatch import Arguments, Mode
from harness.models.snapshot import weights

# Values of these types are hashed by their repr.
_PLAIN = (str, bytes, int, float, complex, np.generic, Path, NoneType, range, slice, re.Pattern, Enum)
_TORCH_PLAIN = (torch.dtype, torch.device, torch.memory_format, torch.layout)


@cache
def _is_user_source(file: str | None) -> bool:
    """Return whether code from this file is the user's. Code without a file, as from a notebook, counts too."""
    return file is None or file.startswith("<") or user_code.is_user_code(file)


def _globals_of(function: FunctionType) -> list[Any]:
    """Return the name and current value of each global that a user's function may read.

    This includes the globals of the user's other modules that the function refers to, as in `settings.LIMIT`.
    """
    names = sorted(set(reachable.names_in(function.__code__)))
    namespaces = [function.__globals__]
    for namespace in namespaces:  # The list grows as the loop reaches further modules.
        modules = (value for name in names if isinstance(value := namespace.get(name), ModuleType))
        reached = (
            vars(module) for module in modules if hasattr(module, "__file__") and _is_user_source(module.__file__)
        )
        namespaces += [candidate for candidate in reached if not any(candidate is listed for listed in namespaces)]
    return [
        (name, namespace[name])
        for namespace in namespaces
        for name in names
        if name in namespace and not name.startswith("__")
    ]


def _class_attributes(cls: type) -> list[Any]:
    """Return the methods and class attributes of `cls` and its bases, for the classes that the user wrote."""
    modules = ((base, sys.modules.get(base.__module__)) for base in cls.__mro__)
    user_classes = (
        base for base, module in modules if module is None or _is_user_source(getattr(module, "__file__", ""))
    )
    # An abstract base class keeps a cache of its subclasses in `_abc_impl`, which says nothing about the model.
    return [item for base in user_classes for item in vars(base).items() if not item[0].startswith("_abc")]


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[bytes | memoryview]:
    """Yield the bytes to hash for a value. `seen` holds the objects that have been visited, by id.

    This recurses into containers, attributes, closures and the globals that the user's code reads.
    """
    if isinstance(value, (*_PLAIN, *_TORCH_PLAIN)):
        yield repr(value).encode()
        return
    yield type(value).__qualname__.encode()
    if id(value) in seen:
        return
    seen[id(value)] = value  # Keeping a reference stops Python from reusing the id.
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        yield dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, ModuleType):
        yield value.__name__.encode()
    elif isinstance(value, logging.Logger):  # A logger's attributes lead to every other logger in the process.
        yield value.name.encode()
    elif isinstance(value, type):
        yield from _parts([value.__name__, _class_attributes(value)], seen)
    elif isinstance(value, property):
        yield from _parts(value.fget, seen)
    elif isinstance(value, FunctionType):
        yield value.__qualname__.encode() + value.__code__.co_code
        # A cell is empty if its variable has not been assigned yet, and reading it would then raise.
        cells = [cell.cell_contents for cell in value.__closure__ or () if not repr(cell).endswith(": empty>")]
        used_globals = _globals_of(value) if _is_user_source(value.__code__.co_filename) else None
        yield from _parts([value.__defaults__, value.__kwdefaults__, cells, used_globals], seen)
    elif isinstance(value, partial):
        yield from _parts([value.func, value.args, value.keywords], seen)
    elif isinstance(value, MethodType):
        yield from _parts([value.__func__, value.__self__], seen)
    elif isinstance(value, torch.fx.GraphModule):  # Its nodes form a linked list that is too long to recurse into.
        yield from _parts([value.code, weights(value), dict(value.named_children())], seen)
    elif isinstance(value, torch.export.ExportedProgram):
        yield from _parts([value.graph_module, value.state_dict, value.constants], seen)
    elif isinstance(value, Mapping):
        yield from _parts(list(value.items()), seen)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        for item in value:
            yield from _parts(item, seen)
    else:
        state = weights(value) if isinstance(value, torch.jit.ScriptModule) else getattr(value, "__dict__", None)
        slots = [getattr(value, name, None) for name in getattr(type(value), "__slots__", ())]
        yield from _parts([type(value), state, slots], seen)


@cache
def watch_sources() -> set[str]:
    """Return a set that collects every source file that is executed after this call.

    `sys.modules` is not enough, because a file can be executed without becoming a module.
    """
    files: set[str] = set()

    def record_exec(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "exec":
            files.add(getattr(arguments[0], "co_filename", ""))

    sys.addaudithook(record_exec)
    return files


@cache
def watch_reading() -> set[str]:
    """Return a set that collects every file that Python or safetensors opens for reading after this call."""
    files: set[str] = set()
    private_api.watch_safetensors(lambda name: files.add(os.path.abspath(name)))  # noqa: PTH100

    def record_open(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(arguments[0], str | Path) and not arguments[2] & (os.O_WRONLY | os.O_RDWR):
            files.add(os.path.abspath(arguments[0]))  # noqa: PTH100

    sys.addaudithook(record_open)
    return files


def of_values(value: Any) -> str:
    """Return a hash of the value and of everything that it refers to."""
    hasher = hashlib.sha256()
    for part in _parts(value, {}):
        hasher.update(len(part).to_bytes(8))
        hasher.update(part)
    return hasher.hexdigest()


def of_attributes(model: torch.nn.Module) -> dict[str, str]:
    """Return a hash of each buffer and plain attribute of the model's modules, by its dotted path."""
    built_in = vars(torch.nn.Module())
    return {
        f"{path}.{name}".removeprefix("."): of_values(value)
        for path, module in model.named_modules()
        for name, value in (*vars(module).items(), *module.named_buffers(recurse=False))
        if name not in built_in and not callable(value)
    }


def of_sources(watched: Iterable[str]) -> str:
    """Return a hash of the user's modules, the user's files among `watched`, and the built-in models' modules."""
    modules = user_code.user_modules() | {
        name: module for name, module in sys.modules.items() if name.startswith("suites.")
    }
    files = {vars(module).get("__file__") or "" for module in modules.values()}
    files |= set(filter(user_code.is_user_code, list(watched)))
    # Unlike `Path.is_file`, `os.path.isfile` never raises.
    return digest.of_sources(Path(file) for file in files if os.path.isfile(file))  # noqa: PTH113


class OpTrace(Mode):
    """Hashes every operator that runs while this mode is active, together with the operator's arguments.

    The hash reveals a change in what a model computes, whether the cause is a global, a file or the environment.
    """

    def __init__(self) -> None:
        super().__init__()
        self._hasher = hashlib.sha256()
        self._count = 0  # the number of tensors that operators have returned so far
        self._names = WeakIdKeyDictionary()

    def _name(self, tensor: Tensor) -> str:
        """Return a name for the tensor: a serial number for an operator's result, or else the hash of its values."""
        if tensor not in self._names:
            self._names[tensor] = of_values(tensor)
        return str(self._names[tensor])

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        named_arguments = trees.map_tensors(self._name, (args, kwargs))
        self._hasher.update(of_values([str(func), named_arguments]).encode())
        result = func(*args, **kwargs)
        for tensor in trees.tensors(result):
            self._count += 1
            self._names[tensor] = f"%{self._count}"
        return result

    call_nested = call  # Operators that hold other graphs, such as `torch.cond`, are hashed in the same way.

    def digest(self) -> str:
        return self._hasher.hexdigest()
