"""Hash a model's values, source files and operators, so that any change to it gives another cache key."""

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
from types import CodeType, FunctionType, MethodType, ModuleType, NoneType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from harness.core import digest, private_api, user_code
from harness.core.tensors import trees
from harness.core.tensors.dispatch import Arguments, Mode
from harness.models.snapshot import weights

_PLAIN = (str, bytes, int, float, complex, np.generic, Path, NoneType, range, slice, re.Pattern, Enum)
_TORCH_PLAIN = (torch.dtype, torch.device, torch.memory_format, torch.layout)


@cache
def _is_own(file: str | None) -> bool:
    """Whether the code is the user's. A module that was sent by value may have no file."""
    return file is None or file.startswith("<") or user_code.is_user_code(file)


def _names_in(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant))
    return [*code.co_names, *inner]


def _globals_of(function: FunctionType) -> list[Any]:
    """The current values of the globals that a user's function reads, also through the user's other modules."""
    names, spaces = sorted(set(_names_in(function.__code__))), [function.__globals__]
    for space in spaces:
        modules = (value for name in names if isinstance(value := space.get(name), ModuleType))
        own = (vars(one) for one in modules if hasattr(one, "__file__") and _is_own(one.__file__))
        spaces += [one for one in own if not any(one is known for known in spaces)]
    return [(name, space[name]) for space in spaces for name in names if name in space and not name.startswith("__")]


def _class_attributes(kind: type) -> list[Any]:
    """The methods and settings of the user's own classes among this one and its bases."""
    modules = ((base, sys.modules.get(base.__module__)) for base in kind.__mro__)
    own = (base for base, module in modules if module is None or _is_own(getattr(module, "__file__", "")))
    return [item for base in own for item in vars(base).items() if not item[0].startswith("_abc")]


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[bytes | memoryview]:
    """The bytes to hash: tensors, attributes, closures and the globals that the user's code reads, recursively."""
    if isinstance(value, (*_PLAIN, *_TORCH_PLAIN)):
        yield repr(value).encode()
        return
    yield type(value).__qualname__.encode()
    if id(value) in seen:
        return
    seen[id(value)] = value  # holding it keeps its id from being reused
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        yield dense.cpu().contiguous().flatten().view(torch.uint8).numpy().data
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, ModuleType):
        yield value.__name__.encode()
    elif isinstance(value, logging.Logger):  # which leads to every other one
        yield value.name.encode()
    elif isinstance(value, type):
        yield from _parts([value.__name__, _class_attributes(value)], seen)
    elif isinstance(value, property):
        yield from _parts(value.fget, seen)
    elif isinstance(value, FunctionType):
        yield value.__qualname__.encode() + value.__code__.co_code
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        read = _globals_of(value) if _is_own(value.__code__.co_filename) else None
        yield from _parts([value.__defaults__, value.__kwdefaults__, cells, read], seen)
    elif isinstance(value, partial):
        yield from _parts([value.func, value.args, value.keywords], seen)
    elif isinstance(value, MethodType):
        yield from _parts([value.__func__, value.__self__], seen)
    elif isinstance(value, torch.fx.GraphModule):  # its nodes are a chain, too long to follow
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
    """Returns a set that collects the files that are executed from now on, since not all of them become modules."""
    files: set[str] = set()

    def note(event: str, given: tuple[Any, ...]) -> None:
        if event == "exec":
            files.add(getattr(given[0], "co_filename", ""))

    sys.addaudithook(note)
    return files


@cache
def watch_reading() -> set[str]:
    """Returns a set that collects the files that Python or safetensors opens for reading from now on."""
    files: set[str] = set()
    private_api.watch_safetensors(lambda name: files.add(os.path.abspath(name)))  # noqa: PTH100

    def note(event: str, given: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(given[0], str | Path) and not given[2] & (os.O_WRONLY | os.O_RDWR):
            files.add(os.path.abspath(given[0]))  # noqa: PTH100

    sys.addaudithook(note)
    return files


def of_values(value: Any) -> str:
    """A hash of the value and of all that it refers to."""
    hasher = hashlib.sha256()
    for part in _parts(value, {}):
        hasher.update(len(part).to_bytes(8))
        hasher.update(part)
    return hasher.hexdigest()


def of_sources(watched: Iterable[str]) -> str:
    """A hash of the user's modules, the user's files among `watched`, and the built-in models' modules."""
    modules = user_code.user_modules() | {name: one for name, one in sys.modules.items() if name.startswith("suites.")}
    files = {vars(module).get("__file__") or "" for module in modules.values()}
    files |= set(filter(user_code.is_user_code, list(watched)))
    return digest.of_sources(Path(file) for file in files if os.path.isfile(file))  # noqa: PTH113  # never raises


class OpTrace(Mode):
    """Hashes the operators that run within it, with their arguments.

    That catches a change in what a model computes, whether it came from a global, a file or the environment.
    """

    def __init__(self) -> None:
        super().__init__()
        self._hasher, self._count = hashlib.sha256(), 0
        self._names = WeakIdKeyDictionary()

    def _name(self, tensor: Tensor) -> str:
        """An operator's result is named by its number, and any other tensor by the hash of its values."""
        if tensor not in self._names:
            self._names[tensor] = of_values(tensor)
        return str(self._names[tensor])

    def call(self, func: Any, args: Any, kwargs: Arguments) -> Any:
        given = trees.map_tensors(self._name, (args, kwargs))
        self._hasher.update(of_values([str(func), given]).encode())
        result = func(*args, **kwargs)
        for tensor in trees.tensors(result):
            self._count += 1
            self._names[tensor] = f"%{self._count}"
        return result

    call_nested = call

    def digest(self) -> str:
        return self._hasher.hexdigest()
