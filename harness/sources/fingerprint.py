"""A hash of everything that makes a model what it is."""

import hashlib
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from harness.core import digest, scripts
from harness.sources.snapshot import weights


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[bytes]:
    """Tensors, attributes and closures, all the way down. Code is covered by `of_sources`."""
    if isinstance(value, str | bytes | int | float | complex | np.generic | torch.dtype | Path | None):
        yield repr(value).encode()
        return
    yield type(value).__qualname__.encode()
    if id(value) in seen:
        return
    seen[id(value)] = value  # holding it keeps its id from being reused
    if isinstance(value, torch.Tensor):
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        dense = value.detach().dequantize() if value.is_quantized else value.detach().to_dense()
        yield dense.cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype}{value.shape}".encode() + value.tobytes()
    elif isinstance(value, type | ModuleType):
        yield value.__name__.encode()
    elif isinstance(value, FunctionType):
        yield value.__qualname__.encode() + value.__code__.co_code
        cells = [cell.cell_contents for cell in value.__closure__ or () if "empty" not in repr(cell)]
        yield from _parts([value.__defaults__, cells], seen)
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
    elif isinstance(value, list | tuple | set | frozenset):
        for item in value:
            yield from _parts(item, seen)
    else:
        state = weights(value) if isinstance(value, torch.jit.ScriptModule) else getattr(value, "__dict__", None)
        yield from _parts(state, seen)


@cache
def watch_sources() -> set[str]:
    """A set that gathers the files that are run from now on, since not all of them become modules."""
    files: set[str] = set()
    sys.addaudithook(lambda event, given: files.add(getattr(given[0], "co_filename", "")) if event == "exec" else None)
    return files


@cache
def watch_reading() -> set[str]:
    """A set that gathers the files that Python opens for reading from now on."""
    files: set[str] = set()

    def note(event: str, given: tuple[Any, ...]) -> None:
        if event == "open" and isinstance(given[0], str | Path) and not given[2] & (os.O_WRONLY | os.O_RDWR):
            files.add(os.path.abspath(given[0]))  # noqa: PTH100

    sys.addaudithook(note)
    return files


def of_values(value: Any) -> str:
    hasher = hashlib.sha256()
    for part in _parts(value, {}):
        hasher.update(len(part).to_bytes(8) + part)
    return hasher.hexdigest()


def of_sources(watched: Iterable[str]) -> str:
    """Of the files that were run and that no package's version vouches for, and of the built-in models."""
    modules = scripts.own_modules() | {name: one for name, one in sys.modules.items() if name.startswith("suites.")}
    files = {vars(module).get("__file__") or "" for module in modules.values()}
    files |= set(filter(scripts.is_own, list(watched)))
    return digest.of_sources(Path(file) for file in files if os.path.isfile(file))  # noqa: PTH113  # never raises
