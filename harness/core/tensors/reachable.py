"""Find the modules that a callable uses. A saved folder has a copy of this file, so it imports none of ours."""

import functools
import site
import sysconfig
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import torch

_MAX_DEPTH = 6  # A module is sought through at most this many attributes, items and variables.


def names_in(code: CodeType) -> list[str]:
    """Return the names of the globals and attributes that this code, or any code nested in it, refers to."""
    nested = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in names_in(constant))
    return [*code.co_names, *nested]


def _is_installed(file: str | None) -> bool:
    folders = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return file is None or "-packages" in file or file.startswith(folders)


def _variables(function: FunctionType) -> Iterable[tuple[str, Any]]:
    """Yield a function's defaults and the variables of its closure. For the user's own code, yield its globals too."""
    code = function.__code__
    yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ()), strict=False)
    yield from (function.__kwdefaults__ or {}).items()
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable may have no value yet.
            yield name, cell.cell_contents
    if not _is_installed(code.co_filename):
        yield from ((name, function.__globals__[name]) for name in names_in(code) if name in function.__globals__)


def _members(value: Any) -> Iterable[tuple[Any, Any]]:
    """Return what the value refers to, each with its name. The name is None if it adds nothing to a path."""
    if isinstance(value, FunctionType):
        return ((None if isinstance(member, FunctionType) else name, member) for name, member in _variables(value))
    if isinstance(value, MethodType):
        return [("self" if isinstance(value.__self__, torch.nn.Module) else None, value.__self__)]
    if isinstance(value, functools.partial):
        return [(None, value.func), *enumerate(value.args), *value.keywords.items()]
    if isinstance(value, dict):
        return value.items()
    if isinstance(value, list | tuple):
        return enumerate(value)
    if isinstance(value, type) or (isinstance(value, ModuleType) and _is_installed(vars(value).get("__file__"))):
        return ()
    attributes = getattr(value, "__dict__", None)
    named = attributes.items() if isinstance(attributes, Mapping) else ()
    return ((name, member) for name, member in named if not str(name).startswith("__"))


def outermost_modules(target: Any) -> dict[str, torch.nn.Module]:
    """Return the modules that the target refers to, by dotted paths such as "stages.0", without their submodules."""
    by_path: dict[str, torch.nn.Module] = {}
    seen = {id(target)}
    queue: deque[tuple[list[str], Any, int]] = deque([([], target, 0)])
    while queue:
        names, value, depth = queue.popleft()
        if isinstance(value, torch.nn.Module):
            path = ".".join(names)
            while path in by_path:
                path += "_"
            by_path[path] = value
        elif depth < _MAX_DEPTH:
            for name, member in _members(value):
                if not isinstance(member, str | int | float | torch.Tensor) and id(member) not in seen:
                    seen.add(id(member))
                    queue.append((names if name is None else [*names, str(name).replace(".", "_")], member, depth + 1))
    return by_path
